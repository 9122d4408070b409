//! Conversions to and from `ndarray`.

use ndarray::{Array, ArrayView, ArrayViewD, Dimension};

use crate::{Element, Error, Storage, Tensor};

impl<S: Storage> Tensor<S> {
    /// The values as an array, without a copy.
    ///
    /// # Errors
    ///
    /// It fails as [`values`](Self::values) does.
    pub fn array<T: Element>(&self) -> Result<ArrayViewD<'_, T>, Error> {
        ArrayViewD::from_shape(&self.shape()[..], self.values()?).map_err(Error::invalid)
    }
}

fn not_row_major() -> Error {
    Error::unsupported(
        "the array is not contiguous in row-major order; call `as_standard_layout` first",
    )
}

/// Borrows the array's values.
impl<'a, T: Element, D: Dimension> TryFrom<ArrayView<'a, T, D>> for Tensor<&'a [T]> {
    type Error = Error;

    fn try_from(array: ArrayView<'a, T, D>) -> Result<Self, Error> {
        Self::from_values(array.shape(), array.to_slice().ok_or_else(not_row_major)?)
    }
}

/// Takes over the array's allocation.
impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Tensor<Vec<T>> {
    type Error = Error;

    fn try_from(array: Array<T, D>) -> Result<Self, Error> {
        let shape = array.shape().to_vec();
        let count = array.as_slice().ok_or_else(not_row_major)?.len();
        // An array that was sliced in place still owns the values around it.
        let (mut values, start) = array.into_raw_vec_and_offset();
        values.drain(..start.unwrap_or(0));
        values.truncate(count);
        Self::from_values(shape, values)
    }
}
