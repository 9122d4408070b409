use std::path::PathBuf;

use packmat_files::{DiffReport, DiffStatus, Interface, TensorDifference};
use packmat_tensor::counted;

use crate::reading::{Only, ReadingFlags};
use crate::report::{Report, decibels, sections, table};
use crate::terminal::follow;

/// Show the error of each tensor between two models, worst first, and the side files that differ
#[derive(clap::Args)]
#[command(after_help = "Example:\n  packmat diff my-model/ model.sbs")]
pub(crate) struct Diff {
    /// The model that is taken as right
    a: PathBuf,
    /// The model to compare with it
    b: PathBuf,
    #[command(flatten)]
    only: Only,
    #[command(flatten)]
    reading: ReadingFlags,
}

impl Diff {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let mut diff = packmat_files::Diff::new(self.a, self.b);
        diff.only = self.only.globs;
        diff.reading = self.reading.options();
        diff.interface = Interface::Command;
        let report = follow(diff.prepare()?)?;
        Report::new(describe(&report), &report)
    }
}

fn describe(DiffReport { tensors, files, mean_snr_db, .. }: &DiffReport) -> String {
    let unequal =
        Vec::from_iter(tensors.iter().filter(|tensor| tensor.status != DiffStatus::Equal));
    let unequal_files =
        Vec::from_iter(files.iter().filter(|file| file.status != DiffStatus::Equal));
    let equal_count = tensors.len() - unequal.len();
    let equal_row =
        short_row(format!("({})", counted(equal_count, "tensor")), words(DiffStatus::Equal));
    let rows = unequal.iter().copied().map(row).chain((equal_count > 0).then_some(equal_row));
    let mut last_line = how_many_differ(unequal.len(), tensors.len(), "tensor");
    last_line.extend(mean_snr_db.map(|mean| format!(", with a mean SNR of {mean:.2} dB")));
    if !files.is_empty() {
        last_line += "; ";
        last_line += &how_many_differ(unequal_files.len(), files.len(), "side file");
    }
    sections([
        table(["tensor", "SNR", "largest error", "sign flips"], rows),
        table(
            ["side file", ""],
            unequal_files.iter().map(|file| [file.name.clone(), words(file.status)]),
        ),
        last_line + "\n",
    ])
}

fn words(status: DiffStatus) -> String {
    let words = match status {
        DiffStatus::Equal => "equal",
        DiffStatus::OnlyInA => "only in a",
        DiffStatus::OnlyInB => "only in b",
        DiffStatus::ShapesDiffer => "shapes differ",
        DiffStatus::ValuesDiffer => "values differ",
        DiffStatus::BytesDiffer => "bytes differ",
    };
    words.into()
}

fn row(tensor: &TensorDifference) -> [String; 4] {
    let name = tensor.name.clone();
    match (tensor.distortion, tensor.shapes.as_deref()) {
        (Some(error), _) => [
            name,
            decibels(error),
            format!("{:.3e}", error.max_error()),
            error.sign_flips().to_string(),
        ],
        (_, Some([a, b])) => short_row(name, format!("shapes differ: {a} and {b}")),
        _ => short_row(name, words(tensor.status)),
    }
}

fn short_row(name: String, verdict: String) -> [String; 4] {
    [name, verdict, String::new(), String::new()]
}

fn how_many_differ(unequal: usize, all: usize, noun: &str) -> String {
    let verb = if unequal == 1 { "differs" } else { "differ" };
    format!("{unequal} of {} {verb}", counted(all, noun))
}
