//! Sums and weighted means of tensors, as in federated averaging and model soups.
//!
//! Inputs may be dense, compressed or sparse. After an error the state is as it was, and no result
//! depends on the number of threads.

mod floats;
mod mean;
mod sum;

pub use mean::WeightedMean;
use packmat_tensor::Store;
pub use sum::RunningSum;

use crate::Error;

/// The weighted mean of whole models: [`packmat_tensor::average`], with this crate's errors.
///
/// # Errors
///
/// It fails as that does. A bad weight gives [`Error::Weight`].
pub fn average(models: &[(&Store, f64)]) -> Result<Store, Error> {
    models.iter().try_for_each(|&(_, weight)| check_weight(weight))?;
    check_weight(models.iter().map(|&(_, weight)| weight).sum())?;
    Ok(packmat_tensor::average(models)?)
}

fn check_weight(weight: f64) -> Result<(), Error> {
    if weight > 0.0 && weight.is_finite() { Ok(()) } else { Err(Error::Weight(weight)) }
}
