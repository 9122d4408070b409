//! The codecs' results, as a Markdown table and as a chart.

use std::path::PathBuf;

use crate::charts::scatter::{self, Panel, Point, Style};
use crate::markdown;

/// Whose weights they are, and how the chart shows them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Trellis,
    Streams,
    /// Ours, and only in the table.
    Uncharted,
    Llama,
    Ik,
}

const OURS: &str = "#1f6feb";

const STYLES: [(Family, Style); 4] = [
    (Family::Trellis, Style { legend: Some("packmat"), colour: OURS, joined: true }),
    (Family::Streams, Style { legend: None, colour: OURS, joined: false }),
    (Family::Llama, Style { legend: Some("llama.cpp"), colour: "#57606a", joined: false }),
    (Family::Ik, Style { legend: Some("ik_llama.cpp"), colour: "#bc4c00", joined: false }),
];

pub(super) struct Row {
    pub(super) label: String,
    pub(super) family: Family,
    pub(super) bits: f64,
    /// One for each text.
    pub(super) divergences: Vec<f64>,
    /// Tokens per second of the products alone.
    pub(super) products: f64,
    /// Tokens per second of a whole engine, on one thread and on two.
    pub(super) generation: Option<[f64; 2]>,
}

pub(super) fn table(rows: &[Row], texts: &[PathBuf]) -> String {
    let mut titles = vec!["Weights".to_owned(), "Bits".to_owned()];
    let names = texts.iter().map(|text| text.file_stem().unwrap_or_default().display());
    titles.extend(names.map(|name| format!("KL, {name}")));
    titles.extend(["Products, tokens/s", "Generation", "Two threads"].map(String::from));

    let mut table = markdown::header(&titles);
    for row in rows {
        let library = match row.family {
            Family::Llama => "llama.cpp ",
            Family::Ik => "ik_llama.cpp ",
            Family::Trellis | Family::Streams | Family::Uncharted => "",
        };
        let mut cells = vec![format!("{library}{}", row.label), format!("{:.2}", row.bits)];
        cells.extend(row.divergences.iter().map(|kl| format!("{kl:.4}")));
        cells.push(format!("{:.0}", row.products));
        let speeds = row.generation.map(|speeds| speeds.map(|speed| format!("{speed:.0}")));
        cells.extend(speeds.unwrap_or_default());
        table += &markdown::row(&cells);
    }
    table
}

pub(super) fn chart(rows: &[Row]) -> String {
    let panel = |axis: &'static str, x: fn(&Row) -> f64| {
        let point = |row: &Row| Point {
            label: row.label.clone(),
            x: x(row),
            y: row.divergences.iter().sum::<f64>() / row.divergences.len() as f64,
        };
        let series = STYLES.map(|(family, style)| {
            (style, rows.iter().filter(|row| row.family == family).map(point).collect())
        });
        Panel { axis, series: series.into() }
    };
    let panels = [
        panel("Bits per weight", |row| row.bits),
        panel("Tokens per second of the products, on one thread", |row| row.products),
    ];
    scatter::draw("KL divergence from the original model: lower is better", &panels)
}
