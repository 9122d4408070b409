//! Reading a whole model to find damage.

use std::ops::Range;

use crate::model::entry::Content;
use crate::pieces::fold_tasks;
use crate::progress::report;
use crate::scratch::with_values;
use crate::types::fp8;
use crate::{DType, Entry, Error, Progress, Store};

/// A tensor with values that are no finite numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NonFinite {
    /// The tensor.
    pub name: String,
    /// How many values are NaN.
    pub nans: u64,
    /// How many are infinite.
    pub infinities: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Counts {
    nans: u64,
    infinities: u64,
}

impl Counts {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let one = |x: f64| Self { nans: x.is_nan().into(), infinities: x.is_infinite().into() };
        values.map(one).fold(Self::default(), Self::add)
    }

    fn add(self, other: Self) -> Self {
        Self { nans: self.nans + other.nans, infinities: self.infinities + other.infinities }
    }
}

impl Store {
    /// Reads everything. It checks the checksums, and that compressed streams hold only bytes
    /// that an encoder may write. It gives the tensors that hold NaN or infinity, which are no error
    /// since a mask may hold them by design.
    ///
    /// # Errors
    ///
    /// It fails at the first damage, or if `progress` asks to stop.
    pub fn verify(&self, progress: &dyn Progress) -> Result<Vec<NonFinite>, Error> {
        let mut found = Vec::new();
        for entry in self.entries() {
            entry.verify_checksum()?;
            let counts @ Counts { nans, infinities } = examine_values(entry, progress)?;
            if counts != Counts::default() {
                found.push(NonFinite { name: entry.name.to_string(), nans, infinities });
            }
        }
        self.files.keys().try_for_each(|name| self.file(name).map(drop))?;
        self.blobs.keys().try_for_each(|key| self.blob(key).map(drop))?;
        Ok(found)
    }
}

fn examine_values(entry: &Entry, progress: &dyn Progress) -> Result<Counts, Error> {
    let counts = match &entry.content {
        _ if entry.expect_readable().is_err() => Counts::default(),
        Content::BlockSparse(matrix) => {
            let weights =
                (0..matrix.rows()).flat_map(|row| matrix.row(row)).map(|(_, weight)| weight);
            let bias = matrix.bias().unwrap_or_default().iter().copied();
            Counts::of(weights.chain(bias).map(f64::from))
        }
        Content::Sparse(tensor) => {
            examine_values(&Entry::new(entry.name(), tensor.values().clone()), &())?
        }
        _ if entry.is_real() || fp8::values(entry.dtype).is_some() => {
            return examine_dense(entry, progress);
        }
        _ => return entry.for_each_piece(progress, |_| Ok(())).map(|()| Counts::default()),
    };
    report(progress, entry.shape.count())?;
    Ok(counts)
}

fn examine_dense(entry: &Entry, progress: &dyn Progress) -> Result<Counts, Error> {
    let unscaled = Entry { scale: 1.0, ..entry.clone() };
    fold_tasks(entry.shape.count(), progress, |range| examine_range(&unscaled, range), Counts::add)
}

fn examine_range(entry: &Entry, range: Range<usize>) -> Result<Counts, Error> {
    if entry.dtype == DType::F64 {
        return Ok(Counts::of(entry.read_exactly(range)?.into_iter().map(|(value, _)| value)));
    }
    with_values(range.len(), |values| {
        entry.read_f32(range.start, values)?;
        let first_invalid = match entry.dtype {
            DType::Trellis(_) => values.iter().position(|value| !value.is_finite()),
            dtype => dtype.codec().and_then(|codec| codec.first_invalid(values)),
        };
        if let Some(index) = first_invalid {
            let index = range.start + index;
            let message =
                format!("value {index} is not valid {}: the file is damaged", entry.dtype);
            return Err(entry.locate(Error::invalid(message)));
        }
        // Without an early exit, the common case is vectorised.
        let all_finite = values.iter().fold(true, |all, x| all & x.is_finite());
        Ok(if all_finite {
            Counts::default()
        } else {
            Counts::of(values.iter().copied().map(f64::from))
        })
    })
}
