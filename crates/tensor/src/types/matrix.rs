//! Two-dimensional views of a stream.

use std::ops::Range;

use crate::{Codec, Error, Stream, counted};

/// A borrowed row-major matrix in any codec. Its rows may start anywhere, inside a group too.
///
/// ```
/// use packmat_tensor::{Matrix, Target};
///
/// // The first two columns of a matrix of three.
/// let matrix = Matrix::strided(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0][..], 2, 2, 3)?;
/// assert_eq!(matrix.row(1)?.to_vec(Target::default()), [4.0, 5.0]);
/// # Ok::<(), packmat_tensor::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    stream: Stream<'a>,
    rows: usize,
    cols: usize,
    stride: usize,
}

impl<'a> Matrix<'a> {
    /// Views exactly `rows * cols` values: a [`Stream`], or a slice of f32, f16 or bf16.
    ///
    /// # Errors
    ///
    /// It fails if there are more or fewer.
    pub fn new(values: impl Into<Stream<'a>>, rows: usize, cols: usize) -> Result<Self, Error> {
        let stream = values.into();
        if rows.checked_mul(cols) != Some(stream.len()) {
            return Err(Error::invalid(format!(
                "{} cannot be {} of {cols}",
                counted(stream.len(), "value"),
                counted(rows, "row")
            )));
        }
        Ok(Self { stream, rows, cols, stride: cols })
    }

    /// Views rows that start `stride` values apart. Values after the last row are ignored.
    ///
    /// # Errors
    ///
    /// It fails if the rows overlap, or if `values` ends before the last does.
    pub fn strided(
        values: impl Into<Stream<'a>>,
        rows: usize,
        cols: usize,
        stride: usize,
    ) -> Result<Self, Error> {
        let stream = values.into();
        if stride < cols {
            let message = format!("rows of {cols} overlap if they start {stride} apart");
            return Err(Error::invalid(message));
        }
        let span =
            rows.checked_sub(1).map_or(Some(0), |last| last.checked_mul(stride)?.checked_add(cols));
        let Some(span) = span.filter(|&span| span <= stream.len()) else {
            let values = counted(stream.len(), "value");
            let rows = counted(rows, "row");
            return Err(Error::invalid(format!(
                "{values} cannot hold {rows} of {cols}, {stride} apart"
            )));
        };
        // With no second row the stride is arbitrary, and arithmetic on it could overflow.
        let stride = if rows > 1 { stride } else { cols };
        Ok(Self { stream: stream.slice(0..span)?, rows, cols, stride })
    }

    /// Some of the rows.
    ///
    /// # Errors
    ///
    /// It fails if there are no such rows.
    pub fn slice_rows(self, rows: Range<usize>) -> Result<Self, Error> {
        if rows.start > rows.end || rows.end > self.rows {
            return Err(Error::invalid(format!(
                "the rows {rows:?} are not among the matrix's {}",
                self.rows
            )));
        }
        let start = if rows.is_empty() { 0 } else { rows.start * self.stride };
        Self::strided(
            self.stream.slice(start..self.stream.len())?,
            rows.len(),
            self.cols,
            self.stride,
        )
    }

    /// One row.
    ///
    /// # Errors
    ///
    /// It fails if there is no such row.
    pub fn row(self, row: usize) -> Result<Stream<'a>, Error> {
        if row >= self.rows {
            return Err(Error::invalid(format!(
                "row {row} is not among the matrix's {}",
                self.rows
            )));
        }
        Ok(self.stream.slice(row * self.stride..row * self.stride + self.cols)?)
    }

    /// The same matrix times `factor`.
    #[must_use]
    pub fn scaled(self, factor: f32) -> Self {
        Self { stream: self.stream.with_scale(self.stream.scale() * factor), ..self }
    }

    /// The number of rows.
    pub fn rows(self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn cols(self) -> usize {
        self.cols
    }

    /// The values from the start of one row to the start of the next.
    pub fn stride(self) -> usize {
        self.stride
    }

    /// The codec.
    pub fn codec(self) -> Codec {
        self.stream.codec()
    }

    /// Everything from the first value to the last, with what lies between rows.
    pub fn stream(self) -> Stream<'a> {
        self.stream
    }
}
