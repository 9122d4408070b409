//! Activations as rows that may lie apart.

use std::ops::Range;

use packmat_simd::Columns;
use packmat_tensor::Matrix;

use crate::float::FloatType;
use crate::{Error, Float};

/// Rows of [floats](Float) in a borrowed buffer, usually one for each token.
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
pub struct Rows<'a, T = f32> {
    values: &'a [T],
    spacing: Spacing,
}

/// The same as [`Rows`], to write to.
#[derive(Debug)]
pub struct RowsMut<'a, T = f32> {
    values: &'a mut [T],
    spacing: Spacing,
}

/// Where the rows lie in a buffer that starts with the first, and ends with the last.
#[derive(Clone, Copy, Debug)]
struct Spacing {
    count: usize,
    width: usize,
    stride: usize,
}

/// Where there are no rows, no buffer bounds their width, and its size in bytes could overflow.
pub(crate) fn check_width(width: usize) -> Result<(), Error> {
    const MOST: usize = usize::MAX / size_of::<f32>();
    Ok(packmat_tensor::Error::check_limit("the length of a row", width as u64, MOST)?)
}

impl Spacing {
    fn whole_rows(len: usize, width: usize) -> Result<[usize; 2], Error> {
        if !len.is_multiple_of(width) {
            return Err(Error::Invalid(format!("a length of {len} is not whole rows of {width}")));
        }
        Ok([len.checked_div(width).unwrap_or(0), width])
    }

    /// Checks that the rows fit into `values`, and also tells how many of those they span.
    fn new<T: Float>(
        values: &[T],
        [count, width]: [usize; 2],
        stride: usize,
    ) -> Result<(Self, usize), Error> {
        check_width(width)?;
        let values = T::TYPE.stream(bytemuck::cast_slice(values));
        // Without any values, or without a second row, the stride is arbitrary and could overflow.
        let matrix = Matrix::strided(values, count, width, if width == 0 { 0 } else { stride })?;
        let stride = if count > 1 { matrix.stride() } else { width };
        Ok((Self { count, width, stride }, matrix.stream().len()))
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

    fn in_bytes_of<T>(self) -> Self {
        Self { width: self.width * size_of::<T>(), stride: self.stride * size_of::<T>(), ..self }
    }

    fn check(self, operand: &str, expected: [usize; 2]) -> Result<(), Error> {
        Error::check_shape(operand, expected, [self.count, self.width])
    }
}

impl<'a, T: Float> Rows<'a, T> {
    /// All of `values`, as rows of `width`.
    ///
    /// # Errors
    ///
    /// It fails unless they are whole rows.
    pub fn new(values: &'a [T], width: usize) -> Result<Self, Error> {
        Self::strided(values, Spacing::whole_rows(values.len(), width)?, width)
    }

    /// `[rows, width]` values, in rows that start `stride` apart.
    ///
    /// # Errors
    ///
    /// It fails if those overlap, or if `values` ends before the last does.
    pub fn strided(values: &'a [T], shape: [usize; 2], stride: usize) -> Result<Self, Error> {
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

    pub(crate) fn check_shape(&self, operand: &str, expected: [usize; 2]) -> Result<(), Error> {
        self.spacing.check(operand, expected)
    }

    pub(crate) fn of_any_type(self) -> AnyRows<'a> {
        let values = bytemuck::cast_slice(self.values);
        AnyRows { bytes: Rows { values, spacing: self.spacing.in_bytes_of::<T>() }, float: T::TYPE }
    }
}

impl<'a, T> Rows<'a, T> {
    /// For a shape that is known to fit. Reading a row that does not fit panics.
    #[inline(always)]
    pub(crate) fn fitting(values: &'a [T], [count, width]: [usize; 2], stride: usize) -> Self {
        Self { values, spacing: Spacing { count, width, stride } }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.spacing.count
    }

    #[inline(always)]
    pub(crate) fn width(&self) -> usize {
        self.spacing.width
    }

    #[inline(always)]
    pub(crate) fn stride(&self) -> usize {
        self.spacing.stride
    }

    /// All rows, with what lies between them.
    #[inline(always)]
    pub(crate) fn values(&self) -> &'a [T] {
        self.values
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &'a [T] {
        &self.values[self.spacing.row(row)]
    }

    #[inline(always)]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &'a [T]> {
        (0..self.len()).map(
            #[inline(always)]
            |row| self.row(row),
        )
    }

    /// Some rows, of which there is at least one.
    #[inline(always)]
    pub(crate) fn slice(&self, rows: Range<usize>) -> Self {
        let values = &self.values[rows.start * self.spacing.stride..];
        Self { values, spacing: Spacing { count: rows.len(), ..self.spacing } }
    }
}

/// [`Rows`] whose type is known only at run time.
#[derive(Clone, Copy)]
pub(crate) struct AnyRows<'a> {
    pub(crate) bytes: Rows<'a, u8>,
    pub(crate) float: FloatType,
}

impl<'a> AnyRows<'a> {
    pub(crate) fn shape(&self) -> [usize; 2] {
        [self.bytes.len(), self.bytes.width() / self.float.size()]
    }

    /// `T` is their type.
    pub(crate) fn typed<T: Float>(&self) -> Rows<'a, T> {
        let stride = self.bytes.stride() / size_of::<T>();
        Rows::fitting(bytemuck::cast_slice(self.bytes.values), self.shape(), stride)
    }
}

impl<'a, T: Float> RowsMut<'a, T> {
    /// As [`Rows::new`].
    ///
    /// # Errors
    ///
    /// It fails as that does.
    pub fn new(values: &'a mut [T], width: usize) -> Result<Self, Error> {
        Self::strided(values, Spacing::whole_rows(values.len(), width)?, width)
    }

    /// As [`Rows::strided`].
    ///
    /// # Errors
    ///
    /// It fails as that does.
    pub fn strided(values: &'a mut [T], shape: [usize; 2], stride: usize) -> Result<Self, Error> {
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
    pub(crate) fn row(&mut self, row: usize) -> &mut [T] {
        &mut self.values[self.spacing.row(row)]
    }

    /// As [`Rows::fitting`].
    pub(crate) fn fitting(values: &'a mut [T], [count, width]: [usize; 2], stride: usize) -> Self {
        Self { values, spacing: Spacing { count, width, stride } }
    }

    pub(crate) fn check_shape(&self, operand: &str, expected: [usize; 2]) -> Result<(), Error> {
        self.spacing.check(operand, expected)
    }

    pub(crate) fn into_columns(self) -> Columns<'a, T> {
        let Spacing { count, width, stride } = self.spacing;
        Columns::strided(self.values, count, width, stride)
    }

    pub(crate) fn into_bytes(self) -> Columns<'a, u8> {
        let Spacing { count, width, stride } = self.spacing.in_bytes_of::<T>();
        Columns::strided(bytemuck::cast_slice_mut(self.values), count, width, stride)
    }
}
