//! Results, as text and as JSON.

use packmat_tensor::Distortion;
use serde_json::{Value, json};

pub(crate) struct Report {
    pub(crate) text: String,
    pub(crate) json: Value,
}

/// Text from a file, with whatever would steer a terminal spelled out.
pub(crate) fn visible(text: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if steers(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

/// Aligned columns under a heading. Nothing if there are no rows.
pub(crate) fn table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    /// One long name should not push every row apart.
    const WIDEST: usize = 72;
    let rows: Vec<_> = [heading.map(String::from)]
        .into_iter()
        .chain(rows)
        .map(|row| row.map(|cell| visible(&cell)))
        .collect();
    let width = |col: usize| {
        rows.iter()
            .map(|row| row[col].chars().count())
            .filter(|&len| len <= WIDEST)
            .max()
            .unwrap_or(0)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: Vec<String> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    if rows.len() > 1 { rows.iter().map(line).collect() } else { String::new() }
}

pub(crate) fn size(bytes: u64) -> String {
    indicatif::DecimalBytes(bytes).to_string()
}

pub(crate) fn decibels(distortion: Distortion) -> String {
    if distortion.exact() == distortion.count() {
        "exact".into()
    } else {
        format!("{:.2} dB", distortion.snr_db())
    }
}

/// JSON has no infinity, so `snr_db` is null where nothing was lost.
pub(crate) fn distortion_json(distortion: Distortion) -> Value {
    json!({
        "snr_db": distortion.snr_db(),
        "max_error": distortion.max_error(),
        "values": distortion.count(),
        "exact": distortion.exact(),
        "sign_flips": distortion.sign_flips(),
    })
}

/// Tells the user something beside the result.
pub(crate) fn note(text: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "note: {}", visible(text));
}
