//! Results, as text and as JSON.

use packmat_console::output::StagedFile;
use packmat_console::text::{self, visible};
use packmat_tensor::Distortion;
use serde::{Serialize, Serializer};
use serde_json::Value;

/// What a command has done.
pub(crate) struct Report {
    pub(crate) text: String,
    /// What `--json` prints.
    pub(crate) json: String,
    /// It is put in place after the command has closed its inputs, since Windows cannot replace a file that is mapped.
    pub(crate) output: Option<StagedFile>,
}

impl Report {
    pub(crate) fn new(text: String, json: &impl Serialize) -> anyhow::Result<Self> {
        Ok(Self { text, json: text::json(json)?, output: None })
    }

    /// Adds the key `tensors` to the object `json`. They are made one at a time, since each takes
    /// far more memory than its text.
    pub(crate) fn with_tensors(
        text: String,
        json: &Value,
        tensors: impl Iterator<Item = Value> + Clone,
    ) -> anyhow::Result<Self> {
        #[derive(Serialize)]
        struct Whole<'a, I: Iterator<Item = Value> + Clone> {
            #[serde(flatten)]
            json: &'a Value,
            #[serde(serialize_with = "one_at_a_time")]
            tensors: I,
        }
        fn one_at_a_time<S: Serializer>(
            values: &(impl Iterator<Item = Value> + Clone),
            out: S,
        ) -> Result<S::Ok, S::Error> {
            out.collect_seq(values.clone())
        }
        Self::new(text, &Whole { json, tensors })
    }

    pub(crate) fn with_output(self, output: StagedFile) -> Self {
        Self { output: Some(output), ..self }
    }
}

/// Those of `parts` that are not empty, with a blank line between them.
pub(crate) fn sections<const N: usize>(parts: [String; N]) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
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
    if distortion.is_exact() { "exact".into() } else { format!("{:.2} dB", distortion.snr_db()) }
}
