//! The threads that a kernel's work is shared among: rayon's, the caller's own, or none.

#[cfg_attr(not(feature = "threads"), path = "no_pool.rs")]
mod pool;
mod split;
mod workers;

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use split::split;
pub(crate) use workers::Workers;

/// The multiply-adds that repay a task for a thread that is awake: a few microseconds.
const LEAST_TASK: usize = 1 << 16;

thread_local! {
    /// Whether this thread is inside [`on_this_thread`].
    static IS_ALONE: Cell<bool> = const { Cell::new(false) };
}

/// Threads that the caller lends to an [`Engine`](crate::Engine), such as those of an OpenMP runtime.
///
/// All of them take tasks from one queue until it is empty. So they need not start together, and no
/// result depends on how many take part. Work of a few microseconds is shared too, which suits threads
/// that spin while they wait; an engine with sleeping threads lends none for small products.
///
/// ```
/// use packmat_kernels::Threads;
///
/// struct Spawned(usize);
///
/// impl Threads for Spawned {
///     fn count(&self) -> usize {
///         self.0
///     }
///
///     fn run(&self, work: &(dyn Fn(usize) + Sync)) {
///         std::thread::scope(|scope| {
///             (1..self.0).for_each(|thread| drop(scope.spawn(move || work(thread))));
///             work(0);
///         });
///     }
/// }
/// ```
pub trait Threads {
    /// How many there are, the calling one included if it takes part.
    fn count(&self) -> usize;

    /// Calls `work` on each thread with its number, which is below [`count`](Self::count), and returns
    /// when all have returned.
    fn run(&self, work: &(dyn Fn(usize) + Sync));
}

/// Whose threads do the work.
#[derive(Clone, Copy, Default)]
pub(crate) enum Executor<'a> {
    /// Those of the current rayon pool, except within [`on_this_thread`].
    #[default]
    Pool,
    Lent(&'a dyn Threads),
}

impl Executor<'_> {
    /// How many threads `work` multiply-adds repay.
    pub(crate) fn threads_for(self, work: usize) -> usize {
        match self {
            _ if work < 2 * LEAST_TASK => 1,
            Self::Lent(threads) => threads.count().clamp(1, work / LEAST_TASK),
            Self::Pool if IS_ALONE.get() => 1,
            Self::Pool => pool::threads_for(work),
        }
    }

    /// One parallel region, which calls `work` on at least one and at most `threads` threads, each time
    /// with another number below that.
    pub(crate) fn run(self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        match self {
            _ if threads <= 1 => work(0),
            Self::Pool => pool::run(0..threads, work),
            // All of them are called, since some runtimes are slow to change their number.
            Self::Lent(lent) => {
                let has_run = AtomicBool::new(false);
                lent.run(&|thread| {
                    if thread < threads {
                        work(thread);
                        has_run.store(true, Ordering::Relaxed);
                    }
                });
                if !has_run.into_inner() {
                    work(0);
                }
            }
        }
    }
}

/// How many equal shares to divide `work` multiply-adds into. Long work is cut finer than the number of
/// threads, so that a slow one does not hold up the rest.
pub(crate) fn share_count(work: usize, threads: usize) -> usize {
    const LEAST_EXTRA_SHARE: usize = 1 << 23;
    const MOST_PER_THREAD: usize = 8;
    threads * (work / (threads * LEAST_EXTRA_SHARE)).clamp(1, MOST_PER_THREAD)
}

/// Runs `work` in the current rayon pool while the pool's other threads wait for tasks without
/// sleeping.
///
/// Waking a thread takes longer than a small product does, so a run of those gains from threads
/// only inside this call. The waiting threads keep their cores busy, until a second has passed
/// without any task. Within [`on_this_thread`], it just runs `work`.
pub fn with_ready_threads<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    if IS_ALONE.get() { work() } else { pool::with_ready_threads(work) }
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

/// Runs two steps that do not depend on each other.
///
/// Inside a rayon pool, another thread may take one of them. Outside a pool, and within
/// [`on_this_thread`], they run one after the other. Products of the same inputs are faster in one call
/// of an [`Engine`](crate::Engine).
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
