//! Comparing two models.

use std::ops::Range;

use crate::pieces::fold_tasks;
use crate::scratch::with_values;
use crate::{DType, Distortion, Entry, Error, Progress, Shape, Store, Target};

/// How a tensor differs between two models.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Comparison {
    /// The second model lacks it.
    OnlyInFirst,
    /// The first model lacks it.
    OnlyInSecond,
    /// The shapes differ.
    Shapes(Shape, Shape),
    /// The bytes differ, and f32 cannot show by how much: strings, complex numbers, or the last
    /// digits of wider numbers.
    Bytes,
    /// The error of the second model's values, taking the first's as right.
    Values(Distortion),
    /// The same bytes, of a type that is not read as numbers.
    SameBytes,
}

/// One tensor's result from [`diff`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Difference {
    /// The tensor.
    pub name: String,
    /// How it differs.
    pub comparison: Comparison,
}

/// Compares the tensors of two models by name, piece by piece. The worst come first.
///
/// # Errors
///
/// It fails if a tensor is damaged or cannot be read, or if `progress` asks to stop. A difference
/// is no failure.
pub fn diff(
    first: &Store,
    second: &Store,
    progress: &dyn Progress,
) -> Result<Vec<Difference>, Error> {
    let first = first.unpacked_keeping_transposes(Some(DType::F32))?;
    let second = second.unpacked_keeping_transposes(Some(DType::F32))?;
    let mut differences = Vec::new();
    for a in first.entries() {
        let comparison =
            second.get(&a.name).map_or(Ok(Comparison::OnlyInFirst), |b| compare(a, b, progress))?;
        differences.push(Difference { name: a.name.to_string(), comparison });
    }
    let added = second.entries().iter().filter(|b| first.get(&b.name).is_err());
    differences.extend(
        added
            .map(|b| Difference { name: b.name.to_string(), comparison: Comparison::OnlyInSecond }),
    );

    let closeness = |difference: &Difference| match difference.comparison {
        Comparison::Values(distortion) => distortion.snr_db(),
        Comparison::SameBytes => f64::INFINITY,
        _ => f64::NEG_INFINITY,
    };
    differences.sort_by(|a, b| closeness(a).total_cmp(&closeness(b)));
    Ok(differences)
}

/// One figure for the errors of several tensors: the mean of their relative squared errors, in
/// decibels. It is `None` if no real number changed.
///
/// Each tensor counts once, whatever its size and magnitude. Those that did not change do not count,
/// nor do vectors if a matrix changed. So no counter or large embedding can hide the others' error.
pub fn mean_snr_db<'a>(tensors: impl IntoIterator<Item = (&'a Entry, Distortion)>) -> Option<f64> {
    let (matrices, vectors): (Vec<_>, Vec<_>) = tensors
        .into_iter()
        .filter(|(entry, distortion)| entry.is_real() && !distortion.is_exact())
        .partition(|(entry, _)| !entry.shape.is_vector());
    let counted = if matrices.is_empty() { vectors } else { matrices };
    let relative_error = |(_, distortion): &(_, Distortion)| {
        // An error against zeros, or a NaN, counts as the loss of that one tensor.
        Some(10f64.powf(-distortion.snr_db() / 10.0))
            .filter(|error| error.is_finite())
            .unwrap_or(1.0)
    };
    let sum: f64 = counted.iter().map(relative_error).sum();
    (!counted.is_empty()).then(|| 10.0 * (counted.len() as f64 / sum).log10())
}

fn compare(a: &Entry, b: &Entry, progress: &dyn Progress) -> Result<Comparison, Error> {
    let shape_of_a = a.in_model_orientation()?.shape;
    let shape_of_b = b.in_model_orientation()?.shape;
    if shape_of_a != shape_of_b {
        return Ok(Comparison::Shapes(shape_of_a, shape_of_b));
    }
    // A transposed matrix is usually compressed, and so is slow to read down its columns.
    let is_transposed = (a.is_transposed() || b.is_transposed()) && a.is_real() && b.is_real();
    let a = &a.oriented(is_transposed)?;
    let b = &b.oriented(is_transposed)?;
    if !a.is_numeric() || !b.is_numeric() {
        return Ok(if a.same_bytes(b)? { Comparison::SameBytes } else { Comparison::Bytes });
    }
    let distortion = distortion(a, b, progress)?;
    let wide = [a, b].iter().any(|entry| entry.dtype != DType::F32);
    let hidden = distortion.is_exact() && wide && !a.same_values(b)?;
    Ok(if hidden { Comparison::Bytes } else { Comparison::Values(distortion) })
}

/// The error of `b` against `a`, which has the same shape.
pub(crate) fn distortion(
    a: &Entry,
    b: &Entry,
    progress: &dyn Progress,
) -> Result<Distortion, Error> {
    let task = |range: Range<usize>| {
        with_values(2 * range.len(), |values| {
            let (x, y) = values.split_at_mut(range.len());
            a.read_f32(range.start, x)?;
            b.read_f32(range.start, y)?;
            Ok(Distortion::between(Target::default(), x, y)?)
        })
    };
    fold_tasks(a.shape.count(), progress, task, Distortion::merge)
}
