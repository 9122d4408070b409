//! A checked view of rows of blocks.

use std::fmt;
use std::ops::Range;

use packmat_simd::Target;

use super::{BlockLayout, Ggml};
use crate::Error;

/// A borrowed matrix in a block type whose values can be read.
#[derive(Clone, Copy)]
pub struct GgmlMatrix<'a> {
    codec: Ggml,
    layout: &'static BlockLayout,
    bytes: &'a [u8],
    rows: usize,
    cols: usize,
    scale: f32,
}

impl<'a> GgmlMatrix<'a> {
    /// Views exactly `rows` rows, at any alignment. The real values are the decoded ones times `scale`.
    pub fn new(
        codec: Ggml,
        bytes: &'a [u8],
        [rows, cols]: [usize; 2],
        scale: f32,
    ) -> Result<Self, Error> {
        let layout = codec.layout()?;
        codec.check_cols(cols)?;
        Error::check_length(rows.saturating_mul(codec.bytes_for(cols)), bytes.len())?;
        Ok(Self { codec, layout, bytes, rows, cols, scale })
    }

    /// Some of the rows. Like indexing, it panics if they do not exist.
    #[must_use]
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        let bytes = &self.bytes[rows.start * self.row_bytes()..rows.end * self.row_bytes()];
        Self { bytes, rows: rows.len(), ..self }
    }

    /// The same values in another shape. It fails as [`new`](Self::new) does.
    pub fn reshaped(self, shape: [usize; 2]) -> Result<Self, Error> {
        Self::new(self.codec, self.bytes, shape, self.scale)
    }

    /// Fills `out` with the real values from index `start` of the flattened matrix on.
    pub fn decode(&self, target: Target, start: usize, out: &mut [f32]) -> Result<(), Error> {
        let len = self.rows * self.cols;
        let range = start..start.saturating_add(out.len());
        if range.end > len {
            return Err(Error::Range { range, len });
        }
        super::decode::decode(target, self, start, out)
    }

    /// The type.
    pub fn codec(&self) -> Ggml {
        self.codec
    }

    /// Where the type keeps its parts.
    pub fn layout(&self) -> &'static BlockLayout {
        self.layout
    }

    /// All the rows.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The rows and the columns.
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    /// The size of a row.
    pub fn row_bytes(&self) -> usize {
        self.codec.bytes_for(self.cols)
    }

    /// What the decoded values are multiplied by.
    pub fn scale(&self) -> f32 {
        self.scale
    }
}

impl fmt::Debug for GgmlMatrix<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GgmlMatrix({} rows of {} in {})", self.rows, self.cols, self.codec)
    }
}
