//! Sharing the columns of an output among the pool's threads.

use packmat_simd::Columns;

use super::{Executor, Workers, share_count};

/// Gets the first of some columns, and those columns.
type Task<'a, T> = &'a (dyn Fn(usize, Columns<'_, T>) + Sync);

/// Calls `task` for each of as many parts of `out` as `work` multiply-adds repay. `boundary(part, parts)`
/// is the column at which a part starts.
pub(crate) fn split<T: Send>(
    out: Columns<'_, T>,
    work: usize,
    boundary: &(dyn Fn(usize, usize) -> usize + Sync),
    task: Task<'_, T>,
) {
    let threads = Executor::Pool.threads_for(work);
    if threads == 1 {
        return task(0, out);
    }
    let parts = share_count(work, threads);
    let ends = (1..parts).map(|part| boundary(part, parts)).chain([out.width()]);
    let queue = ends.scan(Some((0, out)), |rest, end| {
        let (first, columns) = rest.take()?;
        let (part, others) = columns.split_at(end - first);
        *rest = Some((end, others));
        Some((first, part))
    });
    let queue = queue.filter(|(_, part)| part.width() > 0);
    let mut workers = Workers { executor: Executor::Pool, memory: None };
    workers.for_each(threads, queue, |(first, part)| task(first, part));
}
