use std::collections::BTreeSet;
use std::path::PathBuf;

use packmat_formats::checkpoint;
use packmat_tensor::{
    Comparison, Difference, Distortion, Entry, Store, counted, diff, mean_snr_db,
};
use serde_json::json;

use crate::Host;
use crate::names::Only;
use crate::origin::Origin;
use crate::report::{Report, decibels, distortion_json, sections, table};
use crate::source::ReadingFlags;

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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Equal,
    OnlyInA,
    OnlyInB,
    ShapesDiffer,
    ValuesDiffer,
    BytesDiffer,
}

impl Status {
    fn of(difference: &Difference) -> Self {
        match difference.comparison {
            Comparison::OnlyInFirst => Self::OnlyInA,
            Comparison::OnlyInSecond => Self::OnlyInB,
            Comparison::Shapes(..) => Self::ShapesDiffer,
            Comparison::SameBytes => Self::Equal,
            Comparison::Values(error) if error.is_exact() => Self::Equal,
            _ => Self::ValuesDiffer,
        }
    }

    fn identifier(self) -> &'static str {
        match self {
            Self::Equal => "equal",
            Self::OnlyInA => "only_in_a",
            Self::OnlyInB => "only_in_b",
            Self::ShapesDiffer => "shapes_differ",
            Self::ValuesDiffer => "values_differ",
            Self::BytesDiffer => "bytes_differ",
        }
    }

    fn words(self) -> String {
        self.identifier().replace('_', " ")
    }
}

fn error(difference: &Difference) -> Option<Distortion> {
    if let Comparison::Values(error) = difference.comparison { Some(error) } else { None }
}

fn row(difference: &Difference) -> [String; 4] {
    let name = difference.name.clone();
    match &difference.comparison {
        Comparison::Values(error) => [
            name,
            decibels(*error),
            format!("{:.3e}", error.max_error()),
            error.sign_flips().to_string(),
        ],
        Comparison::Shapes(a, b) => {
            [name, format!("shapes differ: {a} and {b}"), String::new(), String::new()]
        }
        _ => [name, Status::of(difference).words(), String::new(), String::new()],
    }
}

fn how_many_differ(unequal: usize, all: usize, noun: &str) -> String {
    let verb = if unequal == 1 { "differs" } else { "differ" };
    format!("{unequal} of {} {verb}", counted(all, noun))
}

fn compare_files<'a>(a: &'a Store, b: &'a Store) -> anyhow::Result<Vec<(&'a str, Status)>> {
    let names: BTreeSet<&str> = a.files().chain(b.files()).map(|(name, _)| name).collect();
    let compare = |name| {
        let status = match (a.file(name)?, b.file(name)?) {
            (Some(a), Some(b)) if *a == *b => Status::Equal,
            (Some(_), Some(_)) => Status::BytesDiffer,
            (Some(_), None) => Status::OnlyInA,
            (None, _) => Status::OnlyInB,
        };
        Ok((name, status))
    };
    names.into_iter().map(compare).collect()
}

/// FP8 weights mean nothing without their scales, so they are compared by their real values.
/// The scales themselves are compared only if the `other` model has them too.
fn with_real_values(store: &Store, other: &Store) -> anyhow::Result<Store> {
    let is_stored_alike = |entry: &Entry| {
        entry.is_real() || other.get(entry.name()).is_ok_and(|twin| twin.dtype() == entry.dtype())
    };
    let mut decoded = match checkpoint::with_fp8_decoded(store) {
        Ok(decoded) => decoded,
        // Two models that store their weights in the same way can be compared as they are.
        Err(_) if store.entries().iter().all(is_stored_alike) => return Ok(store.clone()),
        Err(error) => return Err(error.into()),
    };
    for entry in store.entries() {
        if decoded.get(entry.name()).is_err() && other.get(entry.name()).is_ok() {
            decoded.insert(entry.clone())?;
        }
    }
    Ok(decoded)
}

impl Diff {
    pub(crate) fn run(self, host: &dyn Host) -> anyhow::Result<Report> {
        let (models, notes) = self.reading.open_alike(&[self.a, self.b])?;
        host.note_all(&notes);
        if Origin::GemmaCpp.is_of(&models[0]) != Origin::GemmaCpp.is_of(&models[1]) {
            host.note(
                "only one is a gemma.cpp model, which has names and layouts of its own; `unpack --hf` undoes those",
            );
        }
        let files =
            if self.only.is_given() { Vec::new() } else { compare_files(&models[0], &models[1])? };
        let [a, b] = self.only.select([
            with_real_values(&models[0], &models[1])?,
            with_real_values(&models[1], &models[0])?,
        ])?;
        let differences = diff(&a, &b, &*host.watch(a.value_count()))?;
        let measured = differences
            .iter()
            .filter_map(|difference| Some((a.get(&difference.name).ok()?, error(difference)?)));
        let mean = mean_snr_db(measured);

        let unequal: Vec<_> = differences
            .iter()
            .filter(|difference| Status::of(difference) != Status::Equal)
            .collect();
        let unequal_files: Vec<_> =
            files.iter().filter(|(_, status)| *status != Status::Equal).collect();
        let equal_count = differences.len() - unequal.len();
        let equal_row = [
            format!("({})", counted(equal_count, "tensor")),
            Status::Equal.words(),
            String::new(),
            String::new(),
        ];
        let rows = unequal.iter().copied().map(row).chain((equal_count > 0).then_some(equal_row));
        let mut last_line = how_many_differ(unequal.len(), differences.len(), "tensor");
        last_line.extend(mean.map(|mean| format!(", with a mean SNR of {mean:.2} dB")));
        if !files.is_empty() {
            last_line += "; ";
            last_line += &how_many_differ(unequal_files.len(), files.len(), "side file");
        }
        let text = sections([
            table(["tensor", "SNR", "largest error", "sign flips"], rows),
            table(
                ["side file", ""],
                unequal_files.iter().map(|&&(name, status)| [name.into(), status.words()]),
            ),
            last_line + "\n",
        ]);

        let file_json = |(name, status): &(&str, Status)| json!({ "name": name, "status": status.identifier() });
        let json = json!({
            "equal": unequal.is_empty(),
            "files_equal": (!self.only.is_given()).then_some(unequal_files.is_empty()),
            "mean_snr_db": mean,
            "files": files.iter().map(file_json).collect::<Vec<_>>(),
        });
        let tensor_json = |difference: &Difference| {
            json!({
                "name": difference.name,
                "status": Status::of(difference).identifier(),
                "distortion": error(difference).map(distortion_json),
            })
        };
        Report::with_tensors(text, &json, differences.iter().map(tensor_json))
    }
}
