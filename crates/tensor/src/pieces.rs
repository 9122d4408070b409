//! Working through a tensor of any size in bounded memory.

use std::ops::Range;

/// The values that are held in memory at a time.
pub(crate) const PIECE: usize = 1 << 22;
/// The values that one thread works on at a time: whole groups of every codec, and few enough to
/// stay in its cache between steps.
pub(crate) const TASK: usize = 1 << 15;

/// `0..count` in ranges of `len`.
pub(crate) fn ranges(count: usize, len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(len).map(move |start| start..count.min(start + len))
}

/// Up to `most` numbers from all over `0..count`, in order.
pub(crate) fn spread(count: usize, most: usize) -> impl Iterator<Item = usize> {
    let taken = count.min(most);
    let start = move |index: usize| (index as u128 * count as u128 / taken as u128) as usize;
    // The places within the strides vary, so that no period of the data is met in step.
    (0..taken).map(move |index| start(index) + index % (count / taken))
}

/// Runs `task` on all threads for each [`TASK`] of `count` values, and merges the results in order. So
/// neither the total nor the choice among several errors depends on the threads.
#[cfg(feature = "files")]
pub(crate) fn fold_tasks<T: Default + Send>(
    count: usize,
    progress: &dyn crate::Progress,
    task: impl Fn(Range<usize>) -> Result<T, crate::Error> + Sync,
    merge: impl Fn(T, T) -> T,
) -> Result<T, crate::Error> {
    use rayon::prelude::*;

    let mut total = T::default();
    for piece in ranges(count, PIECE) {
        let starts = piece.clone().into_par_iter().step_by(TASK);
        let results: Vec<_> =
            starts.map(|start| task(start..piece.end.min(start + TASK))).collect();
        for result in results {
            total = merge(total, result?);
        }
        crate::progress::report(progress, piece.len())?;
    }
    Ok(total)
}
