//! Activations as rows that may lie apart.

use std::ops::Range;

use packmat_simd::Columns;
use packmat_tensor::Matrix;

use crate::Error;

/// Rows of f32 in a borrowed buffer, usually one for each token.
///
/// ```
/// use packmat_kernels::Rows;
///
/// // Two tokens, each with a query, a key and a value of 64.
/// let projected = [0.0; 2 * 192];
/// let keys = Rows::new(&projected, 192)?.columns(64..128)?;
/// assert_eq!(keys.shape(), [2, 64]);
/// # Ok::<(), packmat_kernels::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    values: &'a [f32],
    spacing: Spacing,
}

/// The same as [`Rows`], to write to.
#[derive(Debug)]
pub struct RowsMut<'a> {
    values: &'a mut [f32],
    spacing: Spacing,
}

/// Where the rows lie in a buffer that starts with the first, and ends with the last.
#[derive(Clone, Copy, Debug)]
struct Spacing {
    count: usize,
    width: usize,
    stride: usize,
}

impl Spacing {
    fn whole_rows(len: usize, width: usize) -> Result<[usize; 2], Error> {
        if !len.is_multiple_of(width) {
            return Err(Error::Invalid(format!("a length of {len} is not whole rows of {width}")));
        }
        Ok([len.checked_div(width).unwrap_or(0), width])
    }

    /// Checks that the rows fit into `values`, and also tells how many of those they span.
    fn new(
        values: &[f32],
        [count, width]: [usize; 2],
        stride: usize,
    ) -> Result<(Self, usize), Error> {
        // Without any values the stride is arbitrary, and could overflow.
        let matrix = Matrix::strided(values, count, width, if width == 0 { 0 } else { stride })?;
        Ok((Self { count, width, stride: matrix.stride() }, matrix.stream().len()))
    }

    /// The start and the shape of some columns.
    fn columns(self, columns: Range<usize>) -> Result<(usize, [usize; 2]), Error> {
        if columns.start > columns.end || columns.end > self.width {
            let message = format!("the columns {columns:?} are not among the {}", self.width);
            return Err(Error::Invalid(message));
        }
        Ok((if self.count == 0 { 0 } else { columns.start }, [self.count, columns.len()]))
    }

    #[inline(always)]
    fn row(self, row: usize) -> Range<usize> {
        row * self.stride..row * self.stride + self.width
    }

    /// Where some rows lie, if nothing is between them.
    fn unbroken(self, rows: Range<usize>) -> Option<Range<usize>> {
        (self.stride == self.width).then(|| rows.start * self.width..rows.end * self.width)
    }

    fn check(self, operand: &str, expected: [usize; 2]) -> Result<(), Error> {
        let Self { count, width, .. } = self;
        if [count, width] == expected {
            return Ok(());
        }
        let [rows, cols] = expected;
        Err(Error::Invalid(format!(
            "the shape of {operand} is [{count}, {width}], but must be [{rows}, {cols}]"
        )))
    }
}

impl<'a> Rows<'a> {
    /// All of `values`, as rows of `width`.
    ///
    /// # Errors
    ///
    /// It fails unless they are whole rows.
    pub fn new(values: &'a [f32], width: usize) -> Result<Self, Error> {
        Self::strided(values, Spacing::whole_rows(values.len(), width)?, width)
    }

    /// `[rows, width]` values, in rows that start `stride` apart.
    ///
    /// # Errors
    ///
    /// It fails if those overlap, or if `values` ends before the last does.
    pub fn strided(values: &'a [f32], shape: [usize; 2], stride: usize) -> Result<Self, Error> {
        let (spacing, span) = Spacing::new(values, shape, stride)?;
        Ok(Self { values: &values[..span], spacing })
    }

    /// The same part of each row.
    ///
    /// # Errors
    ///
    /// It fails if there are no such columns.
    pub fn columns(self, columns: Range<usize>) -> Result<Self, Error> {
        let (start, shape) = self.spacing.columns(columns)?;
        Self::strided(&self.values[start..], shape, self.spacing.stride)
    }

    /// The number of rows, and their width.
    pub fn shape(&self) -> [usize; 2] {
        [self.spacing.count, self.spacing.width]
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &'a [f32] {
        &self.values[self.spacing.row(row)]
    }

    /// Some rows as one slice, if nothing lies between them.
    pub(crate) fn unbroken(&self, rows: Range<usize>) -> Option<&'a [f32]> {
        self.spacing.unbroken(rows).map(|range| &self.values[range])
    }

    pub(crate) fn check_shape(&self, operand: &str, expected: [usize; 2]) -> Result<(), Error> {
        self.spacing.check(operand, expected)
    }
}

impl<'a> RowsMut<'a> {
    /// As [`Rows::new`].
    ///
    /// # Errors
    ///
    /// It fails as that does.
    pub fn new(values: &'a mut [f32], width: usize) -> Result<Self, Error> {
        Self::strided(values, Spacing::whole_rows(values.len(), width)?, width)
    }

    /// As [`Rows::strided`].
    ///
    /// # Errors
    ///
    /// It fails as that does.
    pub fn strided(values: &'a mut [f32], shape: [usize; 2], stride: usize) -> Result<Self, Error> {
        let (spacing, span) = Spacing::new(values, shape, stride)?;
        Ok(Self { values: &mut values[..span], spacing })
    }

    /// As [`Rows::columns`].
    ///
    /// # Errors
    ///
    /// It fails as that does.
    pub fn columns(self, columns: Range<usize>) -> Result<Self, Error> {
        let (start, shape) = self.spacing.columns(columns)?;
        Self::strided(&mut self.values[start..], shape, self.spacing.stride)
    }

    /// The number of rows, and their width.
    pub fn shape(&self) -> [usize; 2] {
        [self.spacing.count, self.spacing.width]
    }

    #[inline(always)]
    pub(crate) fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[self.spacing.row(row)]
    }

    pub(crate) fn unbroken(&mut self, rows: Range<usize>) -> Option<&mut [f32]> {
        self.spacing.unbroken(rows).map(|range| &mut self.values[range])
    }

    pub(crate) fn check_shape(&self, operand: &str, expected: [usize; 2]) -> Result<(), Error> {
        self.spacing.check(operand, expected)
    }

    pub(crate) fn into_columns(self) -> Columns<'a, f32> {
        let Spacing { count, width, stride } = self.spacing;
        Columns::strided(self.values, count, width, stride)
    }
}
