//! Loops that run in the caller's rayon pool, or on the calling thread without the feature `threads`.
//!
//! If several tasks fail, the error is that of the first, whichever thread was faster.

#[cfg(feature = "threads")]
use rayon::prelude::*;

/// Calls `task` with the start and the values of each chunk of `len` values.
pub fn for_each_chunk<T: Send, E: Send>(
    values: &mut [T],
    len: usize,
    task: impl Fn(usize, &mut [T]) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let failure = |(index, chunk)| task(index * len, chunk).err();
    #[cfg(feature = "threads")]
    if values.len() > len {
        return values.par_chunks_mut(len).enumerate().find_map_first(failure).map_or(Ok(()), Err);
    }
    values.chunks_mut(len).enumerate().find_map(failure).map_or(Ok(()), Err)
}

pub(crate) fn for_each<T: Sync, E: Send>(
    items: &[T],
    task: impl Fn(&T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    #[cfg(feature = "threads")]
    if items.len() > 1 {
        return items.par_iter().find_map_first(|item| task(item).err()).map_or(Ok(()), Err);
    }
    items.iter().try_for_each(task)
}
