//! Comparing two models.

use std::collections::BTreeSet;
use std::path::PathBuf;

use packmat_formats::{OpenOptions, checkpoint};
use packmat_tensor::{
    Comparison, Difference, Distortion, Entry, Error, Shape, Store, diff, mean_snr_db,
};
use serde::Serialize;

use crate::names::{select, with_notes};
use crate::origin::Origin;
use crate::reading::open_alike;
use crate::{Interface, Job, Staged, serializing};

/// Measures the error of each tensor between two models, and compares their side files.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diff {
    /// The model that is taken as right.
    pub a: PathBuf,
    /// The model to compare with it.
    pub b: PathBuf,
    /// Globs of the tensors to compare. Without any, all are, and so are the side files.
    pub only: Vec<String>,
    /// How both are read.
    pub reading: OpenOptions,
    #[doc(hidden)]
    pub interface: Interface,
}

/// How two models differ.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DiffReport {
    /// Whether all the tensors are equal.
    pub equal: bool,
    /// Whether all the side files are, if they were compared.
    pub files_equal: Option<bool>,
    /// Over the tensors whose values differ, if any do.
    #[serde(serialize_with = "serializing::if_finite")]
    pub mean_snr_db: Option<f64>,
    /// In the order of their names.
    pub files: Vec<FileDifference>,
    /// The worst first.
    pub tensors: Vec<TensorDifference>,
}

/// How the side files of one name compare.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FileDifference {
    /// That name.
    pub name: String,
    /// The verdict.
    pub status: DiffStatus,
}

/// How the tensors of one name compare.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorDifference {
    /// That name.
    pub name: String,
    /// The verdict.
    pub status: DiffStatus,
    /// The error of `b`, if their values were compared as numbers.
    #[serde(serialize_with = "serializing::distortion")]
    pub distortion: Option<Distortion>,
    /// Both shapes, if they differ.
    #[serde(skip)]
    pub shapes: Option<Box<[Shape; 2]>>,
}

/// The verdict on a tensor or a side file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DiffStatus {
    /// Both have the same.
    Equal,
    /// `b` lacks it.
    OnlyInA,
    /// `a` lacks it.
    OnlyInB,
    /// The tensors have different shapes.
    ShapesDiffer,
    /// The tensors have different values.
    ValuesDiffer,
    /// The side files differ.
    BytesDiffer,
}

impl From<Difference> for TensorDifference {
    fn from(Difference { name, comparison, .. }: Difference) -> Self {
        let (status, distortion, shapes) = match comparison {
            Comparison::OnlyInFirst => (DiffStatus::OnlyInA, None, None),
            Comparison::OnlyInSecond => (DiffStatus::OnlyInB, None, None),
            Comparison::Shapes(a, b) => (DiffStatus::ShapesDiffer, None, Some(Box::new([a, b]))),
            Comparison::SameBytes => (DiffStatus::Equal, None, None),
            Comparison::Values(error) if error.is_exact() => (DiffStatus::Equal, Some(error), None),
            Comparison::Values(error) => (DiffStatus::ValuesDiffer, Some(error), None),
            _ => (DiffStatus::ValuesDiffer, None, None),
        };
        Self { name, status, distortion, shapes }
    }
}

impl Diff {
    /// With the default options.
    pub fn new(a: impl Into<PathBuf>, b: impl Into<PathBuf>) -> Self {
        Self {
            a: a.into(),
            b: b.into(),
            only: Vec::new(),
            reading: OpenOptions::default(),
            interface: Interface::Rust,
        }
    }

    /// Opens both models.
    ///
    /// # Errors
    ///
    /// It fails if one cannot be read, and if a glob matches in neither.
    pub fn prepare(self) -> Result<Job<DiffReport>, Error> {
        let Self { a, b, only, reading, interface } = self;
        let (models, mut notes) = open_alike(&[a, b], &reading, interface)?;
        let [a, b] = [&models[0], &models[1]];
        if Origin::GemmaCpp.is_of(a) != Origin::GemmaCpp.is_of(b) {
            notes.push(format!(
                "only one is a gemma.cpp model, which has names and layouts of its own; {} undoes those",
                interface.unpack_to_hugging_face()
            ));
        }
        let files = if only.is_empty() { compare_files(a, b)? } else { Vec::new() };
        let files_equal =
            only.is_empty().then(|| files.iter().all(|file| file.status == DiffStatus::Equal));
        let [a, b] = select([with_real_values(a, b)?, with_real_values(b, a)?], &only, interface)
            .map_err(|error| with_notes(error, &notes))?;
        Ok(Job::new(notes, a.value_count(), move |progress| {
            let tensors =
                Vec::from_iter(diff(&a, &b, progress)?.into_iter().map(TensorDifference::from));
            let measured = tensors
                .iter()
                .filter_map(|tensor| Some((a.get(&tensor.name).ok()?, tensor.distortion?)));
            Ok(Staged::without_output(DiffReport {
                equal: tensors.iter().all(|tensor| tensor.status == DiffStatus::Equal),
                files_equal,
                mean_snr_db: mean_snr_db(measured),
                files,
                tensors,
            }))
        }))
    }
}

fn compare_files(a: &Store, b: &Store) -> Result<Vec<FileDifference>, Error> {
    let names: BTreeSet<&str> = a.files().chain(b.files()).map(|(name, _)| name).collect();
    let compare = |name: &str| {
        let status = match (a.file(name)?, b.file(name)?) {
            (Some(a), Some(b)) if *a == *b => DiffStatus::Equal,
            (Some(_), Some(_)) => DiffStatus::BytesDiffer,
            (Some(_), None) => DiffStatus::OnlyInA,
            (None, _) => DiffStatus::OnlyInB,
        };
        Ok(FileDifference { name: name.into(), status })
    };
    names.into_iter().map(compare).collect()
}

/// FP8 weights mean nothing without their scales, so they are compared by their real values.
/// The scales themselves are compared only if the `other` model has them too.
fn with_real_values(store: &Store, other: &Store) -> Result<Store, Error> {
    let is_stored_alike = |entry: &Entry| {
        entry.is_real() || other.get(entry.name()).is_ok_and(|twin| twin.dtype() == entry.dtype())
    };
    let mut decoded = match checkpoint::with_fp8_decoded(store) {
        Ok(decoded) => decoded,
        // Two models that store their weights in the same way can be compared as they are.
        Err(_) if store.entries().iter().all(is_stored_alike) => return Ok(store.clone()),
        Err(error) => return Err(error),
    };
    for entry in store.entries() {
        if decoded.get(entry.name()).is_err() && other.get(entry.name()).is_ok() {
            decoded.insert(entry.clone())?;
        }
    }
    Ok(decoded)
}
