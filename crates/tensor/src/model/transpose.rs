//! Matrices that are stored the other way round than their model has them.

use crate::scratch::with_bytes;
use crate::{Entry, Error, Shape, Store, TensorLayout};

/// Which way round a tensor's matrices lie.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Orientation {
    /// It is stored as the transpose of the model's matrix.
    pub(crate) is_transposed: bool,
    pub(crate) in_model: Sides,
}

/// The order of a matrix's sides in its model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Sides {
    /// `[out, in]`, as nearly all models have it.
    #[default]
    OutputsFirst,
    InputsFirst,
    /// Models of both kinds have a square matrix of this name, and nothing tells which this is.
    InDoubt,
}

impl Store {
    /// The same, with the float matrices whose names match one of `globs` transposed on demand. That
    /// turns weights of `[in, out]` into the `[out, in]` that the fastest products take. Packing
    /// records it, and [`unpacked`](Self::unpacked) turns them back. What is transposed already stays so.
    ///
    /// Packing does this by itself for the matrices that are [known to need it](Entry::has_inputs_first).
    ///
    /// # Errors
    ///
    /// It fails if a glob matches no float tensor of two dimensions, or one that is compressed or
    /// sparse.
    pub fn transposed(&self, globs: &[impl AsRef<str>]) -> Result<Self, Error> {
        let is_matrix = |entry: &Entry| entry.shape.len() == 2 && entry.is_real();
        for glob in globs.iter().map(AsRef::as_ref) {
            if !self.only(&[glob]).entries().iter().any(is_matrix) {
                return Err(
                    self.locate(Error::invalid(format!("no float matrix matches {glob:?}")))
                );
            }
        }
        let named = self.only(globs);
        let entries = self.entries().iter().map(|entry| {
            if entry.is_transposed() || !is_matrix(entry) || named.get(entry.name()).is_err() {
                return Ok(entry.clone());
            }
            if entry.dtype.is_compressed() || entry.layout() != TensorLayout::Dense {
                let message =
                    "it is compressed or sparse, so transpose the original, or unpack it first";
                return Err(entry.locate(Error::unsupported(message)));
            }
            entry.verify_checksum()?;
            entry.flipped()
        });
        self.with_entries(entries.collect::<Result<Vec<_>, _>>()?)
    }
}

impl Entry {
    /// Whether it is the transpose of the model's matrix, as [`Store::transposed`] makes it. Its
    /// shape and its values are those of the transpose.
    pub fn is_transposed(&self) -> bool {
        self.orientation.is_transposed
    }

    /// For a file that records that this matrix was transposed.
    #[doc(hidden)]
    pub fn marked_as_transposed(mut self) -> Result<Self, Error> {
        if self.shape.len() != 2 || !self.is_real() {
            return Err(Error::invalid("it is marked as transposed, but is no float matrix"));
        }
        self.orientation.is_transposed = true;
        Ok(self)
    }

    /// The same values, which products take as `[out, in]` whichever way round their model has them.
    #[must_use]
    #[doc(hidden)]
    pub fn unoriented(self) -> Self {
        Self { orientation: Orientation::default(), ..self }
    }

    /// For values that were computed from those of `source`, and lie the same way round.
    #[must_use]
    #[doc(hidden)]
    pub fn oriented_like(self, source: &Self) -> Self {
        Self { orientation: source.orientation, ..self }
    }

    /// For a reader that relies on the model's own layout.
    #[doc(hidden)]
    pub fn expect_untransposed(&self) -> Result<(), Error> {
        let message = "it was transposed when it was packed; unpack the model first";
        if self.is_transposed() { Err(self.locate(Error::unsupported(message))) } else { Ok(()) }
    }

    /// This dense, uncompressed tensor as its model has it.
    #[doc(hidden)]
    pub fn in_model_orientation(&self) -> Result<Self, Error> {
        self.oriented(false)
    }

    /// This dense, uncompressed tensor, transposed or not as wanted. Only a real matrix can turn.
    pub(crate) fn oriented(&self, is_transposed: bool) -> Result<Self, Error> {
        let turns =
            self.is_transposed() != is_transposed && self.shape.len() == 2 && self.is_real();
        if turns { self.flipped() } else { Ok(self.clone()) }
    }

    fn flipped(&self) -> Result<Self, Error> {
        let [rows, cols] = self.shape.rows_and_cols();
        let source = self.clone();
        let flipped = Self::computed(
            self.name(),
            self.dtype,
            Shape::new([cols, rows])?,
            move |start, out| match source.dtype.size_of(1) {
                2 => source.read_down_columns::<2>(start, out.as_chunks_mut().0),
                4 => source.read_down_columns::<4>(start, out.as_chunks_mut().0),
                _ => source.read_down_columns::<8>(start, out.as_chunks_mut().0),
            },
        )?;
        Ok(Self {
            source_dtype: self.source_dtype,
            scale: self.scale,
            orientation: Orientation { is_transposed: !self.is_transposed(), ..self.orientation },
            file: self.file.clone(),
            ..flipped
        })
    }

    /// Fills `out` with the values from `start` on, counting down each column in turn. Those columns
    /// are neighbours, so each row is read once.
    fn read_down_columns<const SIZE: usize>(
        &self,
        start: usize,
        out: &mut [[u8; SIZE]],
    ) -> Result<(), Error> {
        if out.is_empty() {
            return Ok(());
        }
        let [rows, cols] = self.shape.rows_and_cols();
        with_bytes(out.len().div_ceil(rows) * SIZE, |bytes| {
            // A row's values lie `rows` apart in `out`, so its first place tells the row and the column.
            for first in 0..rows.min(out.len()) {
                let row = (start + first) % rows;
                let col = (start + first) / rows;
                let bytes = &mut bytes[..(out.len() - first).div_ceil(rows) * SIZE];
                self.read_bytes(row * cols + col, bytes)?;
                for (to, value) in out[first..].iter_mut().step_by(rows).zip(bytes.as_chunks().0) {
                    *to = *value;
                }
            }
            Ok(())
        })
    }
}
