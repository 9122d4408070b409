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
    bytes: &'a [u8],
    rows: usize,
    cols: usize,
    stride: usize,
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
        codec.check_readable()?;
        codec.check_cols(cols)?;
        let stride = codec.bytes_for(cols);
        Error::check_length(rows.saturating_mul(stride), bytes.len())?;
        Ok(Self { codec, bytes, rows, cols, stride, scale })
    }

    /// Views rows that start `stride` bytes apart, which is at least the size of one. `bytes` ends with
    /// the last.
    pub fn strided(
        codec: Ggml,
        bytes: &'a [u8],
        [rows, cols]: [usize; 2],
        stride: usize,
    ) -> Result<Self, Error> {
        let empty = Self::new(codec, &[], [0, cols], 1.0)?;
        let matrix = Self { bytes, stride: stride.max(empty.stride), ..empty };
        Error::check_length(matrix.span_of(rows), bytes.len())?;
        Ok(Self { rows, stride: if rows > 1 { matrix.stride } else { empty.stride }, ..matrix })
    }

    /// The bytes from the start of a row to the end of so many.
    fn span_of(&self, rows: usize) -> usize {
        let up_to = |last: usize| last.saturating_mul(self.stride).saturating_add(self.row_bytes());
        rows.checked_sub(1).map_or(0, up_to)
    }

    /// Some of the rows. Like indexing, it panics if they do not exist.
    #[must_use]
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        let start = if rows.is_empty() { 0 } else { rows.start * self.stride };
        Self { bytes: &self.bytes[start..][..self.span_of(rows.len())], rows: rows.len(), ..self }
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
        if self.stride == self.row_bytes() {
            return super::decode::decode(target, self, start, out);
        }
        for row in start / self.cols.max(1)..range.end.div_ceil(self.cols.max(1)) {
            let own = range.start.max(row * self.cols)..range.end.min((row + 1) * self.cols);
            let out = &mut out[own.start - start..own.end - start];
            super::decode::decode(
                target,
                &self.slice_rows(row..row + 1),
                own.start % self.cols,
                out,
            )?;
        }
        Ok(())
    }

    /// The type.
    pub fn codec(&self) -> Ggml {
        self.codec
    }

    /// Where the type keeps its parts. It panics for plain floats, which have none.
    pub fn layout(&self) -> &'static BlockLayout {
        self.codec.layout().expect("the type has blocks of levels")
    }

    /// All the rows, with what lies between them.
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

    /// The bytes from the start of one row to the start of the next.
    pub fn stride(&self) -> usize {
        self.stride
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
