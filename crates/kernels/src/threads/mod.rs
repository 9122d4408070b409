//! Sharing a product among the threads of the caller's pool.

#[cfg_attr(not(feature = "threads"), path = "no_pool.rs")]
mod pool;

use std::cell::Cell;
use std::ops::Range;

use packmat_simd::Columns;
use packmat_tensor::threads::for_each_chunk;

/// Runs `work` in the current rayon pool while the pool's other threads wait for tasks without
/// sleeping.
///
/// Waking a thread takes longer than a small product does, so a run of those gains from threads
/// only inside this call. The waiting threads keep their cores busy, until a second has passed
/// without any task. Within [`on_this_thread`], it just runs `work`.
pub fn with_ready_threads<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    if IS_ALONE.get() { work() } else { pool::with_ready_threads(work) }
}

thread_local! {
    static IS_ALONE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, and keeps the products and the attention in it on the calling thread, however large
/// they are. They then never start rayon's pool, which suits a program with threads of its own.
///
/// ```
/// use packmat_kernels::tensor::Matrix;
/// use packmat_kernels::{Product, on_this_thread, with_ready_threads};
///
/// let ones = vec![1.0; 512 * 512];
/// let mut y = vec![0.0; 512 * 512];
/// let product = Product::new(Matrix::new(&ones[..], 512, 512)?);
/// on_this_thread(|| with_ready_threads(|| product.apply(&ones, &mut y)))?;
/// assert_eq!(y[0], 512.0);
/// // This would fail if the pool had started.
/// rayon::ThreadPoolBuilder::new().build_global()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn on_this_thread<T>(work: impl FnOnce() -> T) -> T {
    /// Also when `work` panics.
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_ALONE.set(self.0);
        }
    }
    let _restore = Restore(IS_ALONE.replace(true));
    work()
}

/// Runs two steps that do not depend on each other, such as the gate and the up projection.
///
/// Inside a rayon pool, another thread may take one of them. For small products that is faster than
/// sharing each in turn, because the threads meet less often. Outside a pool, and within
/// [`on_this_thread`], they run one after the other.
pub fn side_by_side<A: Send, B: Send>(
    first: impl FnOnce() -> A + Send,
    second: impl FnOnce() -> B + Send,
) -> (A, B) {
    if IS_ALONE.get() || !pool::is_inside() {
        (first(), second())
    } else {
        pool::join(first, second)
    }
}

/// How many tasks to cut `work` multiply-adds into.
pub(crate) fn task_count(work: usize) -> usize {
    if IS_ALONE.get() { 1 } else { pool::task_count(work) }
}

/// Calls `task` with each item and its index, on several threads if `work` multiply-adds repay that.
pub(crate) fn for_each<T: Send, E: Send>(
    items: &mut [T],
    work: usize,
    task: impl Fn(usize, &mut T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let per_task = if task_count(work) > 1 { 1 } else { items.len().max(1) };
    for_each_chunk(items, per_task, |first, items| {
        (first..).zip(items).try_for_each(|(index, item)| task(index, item))
    })
}

/// Calls `task` with the first column and the columns of each of `tasks` parts of `out`.
/// `boundary` gives the column at which each part but the first starts.
pub(crate) fn split<T: Send>(
    out: Columns<'_, T>,
    tasks: usize,
    boundary: &(dyn Fn(usize) -> usize + Sync),
    task: &(dyn Fn(usize, Columns<'_, T>) + Sync),
) {
    fn halve<T: Send>(
        first: usize,
        out: Columns<'_, T>,
        tasks: Range<usize>,
        boundary: &(dyn Fn(usize) -> usize + Sync),
        task: &(dyn Fn(usize, Columns<'_, T>) + Sync),
    ) {
        if out.width() == 0 {
            return;
        }
        if tasks.len() <= 1 {
            return task(first, out);
        }
        let middle = tasks.start.midpoint(tasks.end);
        let (left, right) = out.split_at(boundary(middle) - first);
        let second = first + left.width();
        pool::join(
            || halve(first, left, tasks.start..middle, boundary, task),
            || halve(second, right, middle..tasks.end, boundary, task),
        );
    }
    halve(0, out, 0..tasks, boundary, task);
}
