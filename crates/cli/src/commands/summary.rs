//! The tables that sum a packed file up, for `pack` and `average`.

use packmat_console::text::visible;
use packmat_files::{CodecTotals, Divergence, PackSummary, PackedTensor};

use crate::report::{Report, decibels, sections, size, table};

const WORST: usize = 5;

pub(super) fn describe(summary: &PackSummary) -> anyhow::Result<Report> {
    let output = summary.output.as_ref().map(|path| path.to_string_lossy());
    let mut last_lines = format!(
        "{}: {}; its tensors have ratio {:.2}, {:.2} bits per weight, mean SNR {}\n",
        visible(output.as_deref().unwrap_or("dry run")),
        size(summary.file_bytes),
        summary.ratio,
        summary.bits_per_weight,
        mean_snr(summary.mean_snr_db, summary.tensors.iter())
    );
    if let Some(Divergence { kl, top1, predictions, .. }) = summary.divergence {
        last_lines += &format!(
            "KL {kl:.4} and top-1 agreement {top1:.4}, over {predictions} predictions in samples that it was not fitted to\n"
        );
    }
    Report::new(
        sections([codec_table(summary), worst_table(&summary.tensors), last_lines]),
        summary,
    )
}

fn mean_snr<'a>(mean: Option<f64>, mut tensors: impl Iterator<Item = &'a PackedTensor>) -> String {
    match mean {
        Some(mean) => format!("{mean:.2} dB"),
        None if tensors.all(|tensor| tensor.distortion.is_none()) => "copied".into(),
        None => "exact".into(),
    }
}

fn codec_table(summary: &PackSummary) -> String {
    let row = |totals: &CodecTotals| {
        let tensors = summary.tensors.iter().filter(|tensor| tensor.codec == totals.codec);
        [
            totals.codec.to_string(),
            totals.tensor_count.to_string(),
            size(totals.bytes),
            format!("{:.2}", totals.bits_per_weight),
            mean_snr(totals.mean_snr_db, tensors),
        ]
    };
    table(["codec", "tensors", "size", "bits", "mean SNR"], summary.codecs.iter().map(row))
}

fn worst_table(tensors: &[PackedTensor]) -> String {
    let mut lossy: Vec<_> =
        tensors.iter().filter_map(|tensor| Some((tensor, tensor.distortion?))).collect();
    lossy.retain(|(_, distortion)| !distortion.is_exact());
    lossy.sort_by(|a, b| a.1.snr_db().total_cmp(&b.1.snr_db()));
    let row = |&(tensor, distortion): &(&PackedTensor, _)| {
        [tensor.name.clone(), tensor.codec.to_string(), decibels(distortion)]
    };
    table(["worst tensors", "codec", "SNR"], lossy.iter().take(WORST).map(row))
}
