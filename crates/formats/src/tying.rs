//! Which tensors a model gets where its config ties several places to one.

use packmat_tensor::Entry;

use crate::Error;

/// `stored` has, for each of the tied places, the checkpoint's tensor of that name if there is one.
/// This gives each place its tensor as Transformers does, or nothing if none is stored.
///
/// A place without a tensor gets the first that is stored, since a tied tensor may be saved under any of
/// its names. Stored tensors are tied only if they are equal: whatever the config says, one that
/// differs was trained on its own.
///
/// # Errors
///
/// It fails if two tensors have to be compared, and one cannot be read.
pub fn tensors_of_places<'a>(
    stored: &[Option<&'a Entry>],
) -> Result<Option<Vec<&'a Entry>>, Error> {
    let Some(&first) = stored.iter().flatten().next() else { return Ok(None) };
    let tensor_of = |own: &Option<&'a Entry>| match *own {
        Some(own) if own.name() != first.name() && !own.same_values(first)? => Ok(own),
        _ => Ok(first),
    };
    stored.iter().map(tensor_of).collect::<Result<_, _>>().map(Some)
}
