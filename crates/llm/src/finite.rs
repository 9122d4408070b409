//! Stopping at NaN or infinity where it arises, before it spreads over all that follows.

use std::fmt::Display;

use packmat_tensor::{Entry, Error, Store};

use crate::Result;

/// Fails unless `values`, which are the results of `step`, are all finite. The error names the first of
/// the step's `weights` that is not finite itself, if there is one.
pub(crate) fn check<'a>(
    values: &[f32],
    step: impl Display,
    weights: impl IntoIterator<Item = &'a Entry>,
) -> Result<()> {
    // Without an early exit, the common case is vectorised.
    if values.iter().fold(true, |all, value| all & value.is_finite()) {
        return Ok(());
    }
    for tensor in weights {
        if !Store::default().with_entries([tensor.clone()])?.verify(&())?.is_empty() {
            let message = format!("it holds NaN or infinity, which spoils {step}");
            return Err(tensor.locate(Error::invalid(message)).into());
        }
    }
    Err(Error::invalid(format!("NaN or infinity arose in {step}, where the values overflow"))
        .into())
}
