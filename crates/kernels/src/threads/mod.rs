//! Sharing a product among the caller's threads.

#[cfg_attr(not(feature = "threads"), path = "no_pool.rs")]
mod pool;
mod team;

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use packmat_simd::Columns;
use packmat_tensor::threads::for_each_chunk;
pub use team::Team;

/// The multiply-adds that repay a task for a thread that is awake: a few microseconds.
const LEAST_TASK: usize = 1 << 16;
/// Long work is cut finer than the number of threads, so that a slow one does not hold up the rest.
const BALANCED_TASK: usize = 1 << 23;
const MAX_TASKS_PER_THREAD: usize = 8;

thread_local! {
    /// Without one, the work goes to rayon's pool.
    static TEAM: Cell<Option<Team>> = const { Cell::new(None) };
}

/// Runs `work` in the current rayon pool while the pool's other threads wait for tasks without
/// sleeping.
///
/// Waking a thread takes longer than a small product does, so a run of those gains from threads
/// only inside this call. The waiting threads keep their cores busy, until a second has passed
/// without any task. Within [`on_this_thread`], it just runs `work`.
pub fn with_ready_threads<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    if TEAM.get().is_some() { work() } else { pool::with_ready_threads(work) }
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
    with_team(Team::ALONE, work)
}

fn with_team<T>(team: Team, work: impl FnOnce() -> T) -> T {
    /// Also when `work` panics.
    struct Restore(Option<Team>);
    impl Drop for Restore {
        fn drop(&mut self) {
            TEAM.set(self.0);
        }
    }
    let _restore = Restore(TEAM.replace(Some(team)));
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
    if TEAM.get().is_some() || !pool::is_inside() {
        (first(), second())
    } else {
        pool::join(first, second)
    }
}

/// How many tasks to cut `work` multiply-adds into.
pub(crate) fn task_count(work: usize) -> usize {
    TEAM.get().map_or_else(|| pool::task_count(work), |team| team.task_count(work))
}

/// `threads` is asked only if there is work to share, because asking rayon starts its pool.
fn tasks_for(work: usize, least_task: usize, threads: impl FnOnce() -> usize) -> usize {
    if work < 2 * least_task {
        return 1;
    }
    match threads() {
        0 | 1 => 1,
        threads => {
            let per_thread = (work / (threads * BALANCED_TASK)).clamp(1, MAX_TASKS_PER_THREAD);
            (work / least_task).min(threads * per_thread)
        }
    }
}

/// Calls `task` with each item and its index, on several threads if `work` multiply-adds repay that.
/// If several fail, the error is that of any of them.
pub(crate) fn for_each<T: Send, E: Send>(
    items: &mut [T],
    work: usize,
    task: impl Fn(usize, &mut T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    if task_count(work) == 1 {
        return items.iter_mut().enumerate().try_for_each(|(index, item)| task(index, item));
    }
    let Some(team) = TEAM.get() else {
        return for_each_chunk(items, 1, |index, item| task(index, &mut item[0]));
    };
    let failure = Mutex::new(None);
    team.for_each(items.iter_mut().enumerate(), |(index, item)| {
        if let Err(error) = task(index, item) {
            *failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
        }
    });
    failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
}

/// [`split`] into as many even parts as `work` multiply-adds repay, cut at multiples of `multiple`.
pub(crate) fn split_evenly<T: Send>(
    out: Columns<'_, T>,
    work: usize,
    multiple: usize,
    task: &(dyn Fn(usize, Columns<'_, T>) + Sync),
) {
    let units = out.width().div_ceil(multiple);
    let tasks = task_count(work).min(units);
    split(out, tasks, &|part| units * part / tasks * multiple, task);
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
    match TEAM.get().filter(|_| tasks > 1) {
        Some(team) => team.for_each(parts(out, tasks, boundary), |(first, out)| task(first, out)),
        None => halve(0, out, 0..tasks, boundary, task),
    }
}

/// The parts that [`split`] hands out, one after another.
fn parts<'a, T>(
    out: Columns<'a, T>,
    tasks: usize,
    boundary: &(dyn Fn(usize) -> usize + Sync),
) -> impl Iterator<Item = (usize, Columns<'a, T>)> {
    let ends = (1..tasks).map(boundary).chain([out.width()]);
    let parts = ends.scan(Some((0, out)), |rest, end| {
        let (first, columns) = rest.take()?;
        let (part, others) = columns.split_at(end - first);
        *rest = Some((end, others));
        Some((first, part))
    });
    parts.filter(|(_, part)| part.width() > 0)
}
