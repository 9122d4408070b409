//! Dimensions whose product is known to fit.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::{Error, MAX_RANK};

/// The dimensions of a tensor, outermost first. With none, it is a scalar: one value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape(Arc<[usize]>);

impl Shape {
    /// So few that no type's size overflows.
    const MAX_VALUES: usize = isize::MAX as usize / 8;

    /// These dimensions.
    ///
    /// # Errors
    ///
    /// It fails with more than [`MAX_RANK`] dimensions, or with more values than memory can
    /// address.
    pub fn new(dims: impl AsRef<[usize]>) -> Result<Self, Error> {
        let dims = dims.as_ref();
        Error::check_limit("the number of dimensions", dims.len() as u64, MAX_RANK)?;
        // Zeros are left out, so that the product of any part fits too.
        let product = dims.iter().try_fold(1usize, |product, &dim| product.checked_mul(dim.max(1)));
        if product.is_none_or(|product| product > Self::MAX_VALUES) {
            return Err(Error::invalid(format!(
                "the shape {dims:?} has more values than memory can address"
            )));
        }
        Ok(Self(dims.into()))
    }

    /// The number of values.
    pub fn count(&self) -> usize {
        self.0.iter().product()
    }

    /// Whether at most one side is other than 1.
    pub(crate) fn is_vector(&self) -> bool {
        self.0.iter().filter(|&&side| side != 1).count() < 2
    }

    /// The shape as a matrix: the last dimension gives the columns, and all others the rows.
    pub fn rows_and_cols(&self) -> [usize; 2] {
        self.0.split_last().map_or([1, 1], |(&cols, outer)| [outer.iter().product(), cols])
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl AsRef<[usize]> for Shape {
    fn as_ref(&self) -> &[usize] {
        &self.0
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:?}", self.0))
    }
}
