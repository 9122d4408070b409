//! The tables and the JSON that sum a packed file up.

use std::collections::BTreeMap;
use std::path::Path;

use packmat_console::text::visible;
use packmat_tensor::{PackReport, Packed, mean_snr_db};
use serde_json::{Value, json};

use crate::report::{Report, decibels, distortion_json, sections, size, table};

const WORST: usize = 5;

struct Totals {
    tensors: usize,
    values: u64,
    bytes: u64,
    is_copied: bool,
    mean_snr_db: Option<f64>,
}

impl Totals {
    fn of(tensors: &[&Packed]) -> Self {
        let encoded =
            || tensors.iter().filter_map(|tensor| Some((&tensor.source, tensor.distortion?)));
        let counts = tensors.iter().map(|tensor| tensor.source.shape().count() as u64);
        Self {
            tensors: tensors.len(),
            values: counts.fold(0, u64::saturating_add),
            bytes: tensors.iter().map(|tensor| tensor.bytes as u64).sum(),
            is_copied: encoded().next().is_none(),
            mean_snr_db: mean_snr_db(encoded()),
        }
    }

    fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes as f64 / self.values.max(1) as f64
    }

    fn mean_snr(&self) -> String {
        match self.mean_snr_db {
            Some(mean) => format!("{mean:.2} dB"),
            None if self.is_copied => "copied".into(),
            None => "exact".into(),
        }
    }
}

fn by_codec(tensors: &[Packed]) -> Vec<(String, Totals)> {
    let mut groups = BTreeMap::<String, Vec<&Packed>>::new();
    for tensor in tensors {
        groups.entry(tensor.dtype.to_string()).or_default().push(tensor);
    }
    groups.into_iter().map(|(codec, tensors)| (codec, Totals::of(&tensors))).collect()
}

fn codec_table(codecs: &[(String, Totals)]) -> String {
    let row = |(codec, totals): &(String, Totals)| {
        let bits = format!("{:.2}", totals.bits_per_weight());
        [codec.clone(), totals.tensors.to_string(), size(totals.bytes), bits, totals.mean_snr()]
    };
    table(["codec", "tensors", "size", "bits", "mean SNR"], codecs.iter().map(row))
}

fn worst_table(tensors: &[Packed]) -> String {
    let mut lossy: Vec<_> =
        tensors.iter().filter_map(|tensor| Some((tensor, tensor.distortion?))).collect();
    lossy.retain(|(_, distortion)| !distortion.is_exact());
    lossy.sort_by(|a, b| a.1.snr_db().total_cmp(&b.1.snr_db()));
    let row = |&(tensor, distortion): &(&Packed, _)| {
        [tensor.source.name().into(), tensor.dtype.to_string(), decibels(distortion)]
    };
    table(["worst tensors", "codec", "SNR"], lossy.iter().take(WORST).map(row))
}

fn codec_json((codec, totals): &(String, Totals)) -> Value {
    json!({
        "codec": codec,
        "tensor_count": totals.tensors,
        "bytes": totals.bytes,
        "mean_snr_db": totals.mean_snr_db,
    })
}

fn tensor_json(tensor: &Packed) -> Value {
    json!({
        "name": tensor.source.name(),
        "codec": tensor.dtype.to_string(),
        "bytes": tensor.bytes,
        "distortion": tensor.distortion.map(distortion_json),
        "widened_from": tensor.widened.map(|widened| widened.from.to_string()),
        "kept_as": tensor.spared.map(|kind| kind.to_string()),
    })
}

pub(super) fn describe(
    packed: &PackReport,
    output: Option<&Path>,
    notes: &[String],
) -> anyhow::Result<Report> {
    let all = Totals::of(&Vec::from_iter(&packed.tensors));
    let codecs = by_codec(&packed.tensors);
    let source_bytes: u64 =
        packed.tensors.iter().map(|tensor| tensor.source.stored_bytes() as u64).sum();
    let ratio = if all.bytes == 0 { 1.0 } else { source_bytes as f64 / all.bytes as f64 };
    let output = output.map(Path::to_string_lossy);

    let last_line = format!(
        "{}: {}; its tensors have ratio {ratio:.2}, {:.2} bits per weight, mean SNR {}\n",
        visible(output.as_deref().unwrap_or("dry run")),
        size(packed.file_bytes),
        all.bits_per_weight(),
        all.mean_snr()
    );
    let json = json!({
        "output": output,
        "file_bytes": packed.file_bytes,
        "tensor_bytes": all.bytes,
        "source_tensor_bytes": source_bytes,
        "ratio": ratio,
        "bits_per_weight": all.bits_per_weight(),
        "mean_snr_db": all.mean_snr_db,
        "codecs": codecs.iter().map(codec_json).collect::<Vec<_>>(),
        "notes": notes,
    });
    let text = sections([codec_table(&codecs), worst_table(&packed.tensors), last_line]);
    Report::with_tensors(text, &json, packed.tensors.iter().map(tensor_json))
}
