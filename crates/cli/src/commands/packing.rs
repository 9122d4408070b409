//! Writing an `.sbs` file and reporting on it, for `pack` and `average`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use packmat_formats::gemma::ModelConfig;
use packmat_tensor::{
    DType, Distortion, Error, ErrorKind, PackOptions, PackReport, Packed, Store, pack,
};
use serde_json::json;

use crate::output::write_file;
use crate::progress::Bar;
use crate::report::{Report, decibels, distortion_json, note, size, table};

const WORST: usize = 5;

/// Without an `output` it is a dry run. `gemma_notes` are those of a conversion for gemma.cpp.
pub(super) fn pack_to(
    output: Option<&Path>,
    store: &Store,
    options: &PackOptions,
    gemma_notes: Option<Vec<String>>,
) -> anyhow::Result<Report> {
    if let Some(other @ ("safetensors" | "npy" | "fcv1")) =
        output.and_then(|path| path.extension()?.to_str())
    {
        anyhow::bail!(
            "the result is an .sbs file, so it cannot be named .{other}; `unpack` writes those"
        );
    }
    let bar = Bar::new(store.value_count())?;
    let packed = match output {
        Some(path) => write_file(path, |file| pack(store, file, options, &bar)),
        None => pack(store, std::io::sink(), options, &bar).map_err(Into::into),
    };
    drop(bar);
    let packed = packed.map_err(with_advice)?;
    let changed = packed.tensors.iter().any(|tensor| tensor.distortion.is_some());
    let mut notes = gemma_notes.unwrap_or_else(|| {
        let stale = changed && matches!(ModelConfig::of(store), Ok(Some(_)));
        Vec::from_iter(
            stale
                .then(|| "gemma.cpp will load the result only if it is packed with --gemma".into()),
        )
    });
    if !packed.uncalibrated.is_empty() {
        notes.push(format!(
            "the calibration lacks {} nuq tensors, such as {:?}",
            packed.uncalibrated.len(),
            packed.uncalibrated[0]
        ));
    }
    let wide = |tensor: &&Packed| tensor.dtype == DType::F64 && tensor.source.shape().len() >= 2;
    if let Some(name) = packed.tensors.iter().find(wide).map(|tensor| tensor.source.name()) {
        notes.push(format!(
            "f64 matrices are kept exactly; to compress one, pack with --tensor '{name}=i8'"
        ));
    }
    for tensor in packed.tensors.iter().filter(|tensor| tensor.clipped > 0) {
        notes.push(format!(
            "{} weights of {:?} lie outside {} and were clipped; give it more exponent bits",
            tensor.clipped,
            tensor.source.name(),
            tensor.dtype
        ));
    }
    notes.iter().for_each(|text| note(text));
    describe(&packed, output, &notes)
}

fn with_advice(error: anyhow::Error) -> anyhow::Error {
    let refused =
        error.downcast_ref::<Error>().filter(|error| matches!(error.kind(), ErrorKind::Codec(_)));
    match refused.and_then(Error::tensor) {
        Some(name) => {
            anyhow::anyhow!("{error}; to store this tensor as it is, add --tensor '{name}=keep'")
        }
        None => error,
    }
}

#[derive(Default)]
struct Totals {
    tensors: usize,
    values: u64,
    bytes: u64,
    distortion: Option<Distortion>,
}

impl Totals {
    fn add(&mut self, tensor: &Packed) {
        self.tensors += 1;
        self.values = self.values.saturating_add(tensor.source.shape().count() as u64);
        self.bytes += tensor.bytes as u64;
        self.distortion =
            self.distortion.into_iter().chain(tensor.distortion).reduce(Distortion::merge);
    }

    fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes as f64 / self.values.max(1) as f64
    }

    fn snr(&self) -> String {
        self.distortion.map_or("copied".into(), decibels)
    }
}

fn describe(
    packed: &PackReport,
    output: Option<&Path>,
    notes: &[String],
) -> anyhow::Result<Report> {
    let (mut all, mut by_codec) = (Totals::default(), BTreeMap::<String, Totals>::new());
    for tensor in &packed.tensors {
        all.add(tensor);
        by_codec.entry(tensor.dtype.to_string()).or_default().add(tensor);
    }
    let source_bytes: u64 =
        packed.tensors.iter().map(|tensor| tensor.source.stored_bytes() as u64).sum();
    let ratio = if all.bytes == 0 { 1.0 } else { source_bytes as f64 / all.bytes as f64 };
    let mut lossy: Vec<_> =
        packed.tensors.iter().filter_map(|tensor| Some((tensor, tensor.distortion?))).collect();
    lossy.retain(|(_, distortion)| distortion.exact() < distortion.count());
    lossy.sort_by(|a, b| a.1.snr_db().total_cmp(&b.1.snr_db()));

    let row = |(codec, totals): (&String, &Totals)| {
        [
            codec.clone(),
            totals.tensors.to_string(),
            size(totals.bytes),
            format!("{:.2}", totals.bits_per_weight()),
            totals.snr(),
        ]
    };
    let mut text = table(["codec", "tensors", "size", "bits", "SNR"], by_codec.iter().map(row));
    if !lossy.is_empty() {
        let row = |&(tensor, distortion): &(&Packed, _)| {
            [tensor.source.name().into(), tensor.dtype.to_string(), decibels(distortion)]
        };
        write!(
            text,
            "\n{}",
            table(["worst tensors", "codec", "SNR"], lossy.iter().take(WORST).map(row))
        )?;
    }
    let name =
        output.map_or("dry run".into(), |path| crate::report::visible(&path.display().to_string()));
    let (file, bits) = (size(packed.file_bytes), all.bits_per_weight());
    writeln!(
        text,
        "\n{name}: {file}; its tensors have ratio {ratio:.2}, {bits:.2} bits per weight, SNR {}",
        all.snr()
    )?;

    let codec = |(codec, totals): (&String, &Totals)| json!({ "codec": codec, "tensor_count": totals.tensors, "bytes": totals.bytes, "snr_db": totals.distortion.map(Distortion::snr_db) });
    let tensor = |tensor: &Packed| {
        let error = tensor.distortion.map(distortion_json);
        json!({ "name": tensor.source.name(), "codec": tensor.dtype.to_string(), "bytes": tensor.bytes, "distortion": error })
    };
    let json = json!({
        "output": output.map(Path::to_string_lossy),
        "file_bytes": packed.file_bytes,
        "tensor_bytes": all.bytes,
        "source_tensor_bytes": source_bytes,
        "ratio": ratio,
        "bits_per_weight": bits,
        "snr_db": all.distortion.map(Distortion::snr_db),
        "codecs": by_codec.iter().map(codec).collect::<Vec<_>>(),
        "tensors": packed.tensors.iter().map(tensor).collect::<Vec<_>>(),
        "notes": notes,
    });
    Ok(Report { text, json })
}
