//! Sharing a product among the threads of the caller's pool.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use packmat_simd::Columns;

/// The multiply-adds that repay a task for a worker that is awake: a few microseconds.
const TASK_INSIDE_POOL: usize = 1 << 16;
/// A caller outside the pool sleeps until the workers have woken and finished, which takes far longer.
const TASK_OUTSIDE_POOL: usize = 1 << 22;
/// Long work is cut finer than the number of threads, so that a slow one does not hold up the rest.
const BALANCED_TASK: usize = 1 << 23;
const MAX_TASKS_PER_THREAD: usize = 8;
/// A ready thread gives up after this long without a task. It may have started waiting in the
/// middle of a task that the work needs, and only so does it get back to that.
const MAX_WAIT: Duration = Duration::from_secs(1);

/// Runs `work` in the current rayon pool while the pool's other threads wait for tasks without
/// sleeping.
///
/// Waking a thread takes longer than a small product does, so a run of those gains from threads
/// only inside this call. The waiting threads keep their cores busy, until a second has passed
/// without any task. Within [`on_this_thread`], it just runs `work`.
pub fn with_ready_threads<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    /// Also when `work` panics.
    struct Release<'a>(&'a AtomicBool);
    impl Drop for Release<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    thread_local! {
        static ENGAGED: Cell<bool> = const { Cell::new(false) };
    }
    /// A thread that is inside one call must not start waiting for another, which may be waiting for it.
    struct Engaged(bool);
    impl Drop for Engaged {
        fn drop(&mut self) {
            ENGAGED.set(self.0);
        }
    }

    if IS_ALONE.get() {
        return work();
    }
    let done = AtomicBool::new(false);
    rayon::scope(|scope| {
        let (_release, _engaged) = (Release(&done), Engaged(ENGAGED.replace(true)));
        scope.spawn_broadcast(|_, _| {
            let engaged = Engaged(ENGAGED.replace(true));
            let (mut idle, mut since) = (0u32, None);
            while !engaged.0 && !done.load(Ordering::Relaxed) {
                if rayon::yield_now() == Some(rayon::Yield::Executed) {
                    (idle, since) = (0, None);
                } else if idle < 1000 {
                    idle += 1;
                    std::hint::spin_loop();
                } else if since.get_or_insert_with(Instant::now).elapsed() < MAX_WAIT {
                    // With more threads than cores, spinning would starve the one that has the work.
                    std::thread::yield_now();
                } else {
                    break;
                }
            }
        });
        work()
    })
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

/// How many tasks to cut `work` multiply-adds into.
pub(crate) fn task_count(work: usize) -> usize {
    let least =
        if rayon::current_thread_index().is_some() { TASK_INSIDE_POOL } else { TASK_OUTSIDE_POOL };
    if work < 2 * least || IS_ALONE.get() {
        return 1;
    }
    match rayon::current_num_threads() {
        1 => 1,
        threads => (work / least)
            .min(threads * (work / (threads * BALANCED_TASK)).clamp(1, MAX_TASKS_PER_THREAD)),
    }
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
        rayon::join(
            || halve(first, left, tasks.start..middle, boundary, task),
            || halve(second, right, middle..tasks.end, boundary, task),
        );
    }
    halve(0, out, 0..tasks, boundary, task);
}
