//! Lending threads that all enter one function to an engine, which wants to call them.
//!
//! Thread 0 leads: it runs the engine, and posts each parallel region as a job. The others spin, do each
//! job as it is posted, and leave when the leader does.

use std::panic::{self, AssertUnwindSafe};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::{hint, ptr, thread};

use packmat_kernels::Threads;

/// After these, a waiting thread offers its core to others.
const MOST_SPINS: u32 = 2000;
/// What [`Team::posted`] holds once there will be no more jobs.
const DISMISSED: usize = usize::MAX;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Serves one meeting of its threads. It has its cache lines to itself, since they spin on it.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Team {
    /// Points to the latest [`Job`], on the leader's stack.
    job: AtomicPtr<()>,
    posted: AtomicUsize,
    /// One for each job and each follower that has done it.
    finished: AtomicUsize,
    has_panicked: AtomicBool,
}

impl Team {
    /// Takes part as one of `size` threads, and returns when `lead` has. Only thread 0 calls that, and
    /// gets its result. A panic on any thread goes on in thread 0 alone, after the others are done.
    ///
    /// # Safety
    ///
    /// Each number below `size` must be passed exactly once in the team's life, with the same `size`.
    pub(crate) unsafe fn join<R>(
        &self,
        thread: usize,
        size: usize,
        lead: impl FnOnce(&dyn Threads) -> R,
    ) -> Option<R> {
        if thread == 0 {
            return Some(lead(&Leader { team: self, size }));
        }
        for done in 0.. {
            let mut posted = done;
            wait_until(size, || {
                posted = self.posted.load(Ordering::Acquire);
                posted != done
            });
            if posted == DISMISSED {
                break;
            }
            // SAFETY: the leader stored the job before it posted it, and keeps it until every follower
            // has counted itself as finished.
            self.work(unsafe { *self.job.load(Ordering::Relaxed).cast::<Job<'_>>() }, thread);
            self.finished.fetch_add(1, Ordering::Release);
        }
        None
    }

    fn work(&self, job: Job<'_>, thread: usize) {
        if panic::catch_unwind(AssertUnwindSafe(|| job(thread))).is_err() {
            self.has_panicked.store(true, Ordering::Relaxed);
        }
    }
}

struct Leader<'a> {
    team: &'a Team,
    size: usize,
}

impl Threads for Leader<'_> {
    fn count(&self) -> usize {
        self.size
    }

    fn run(&self, job: Job<'_>) {
        let Self { team, size } = *self;
        team.job.store(ptr::from_ref(&job).cast_mut().cast(), Ordering::Relaxed);
        let posted = team.posted.fetch_add(1, Ordering::Release) + 1;
        team.work(job, 0);
        wait_until(size, || team.finished.load(Ordering::Acquire) == posted * (size - 1));
        assert!(!team.has_panicked.load(Ordering::Relaxed), "a task panicked");
    }
}

impl Drop for Leader<'_> {
    fn drop(&mut self) {
        self.team.posted.store(DISMISSED, Ordering::Release);
    }
}

/// The cores that the process may use. The first call should come before any thread is pinned to one.
pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(usize::MAX, usize::from));
    *CORES
}

fn wait_until(threads: usize, mut is_ready: impl FnMut() -> bool) {
    // With more threads than cores, spinning would starve the one that this one waits for.
    let mut spins_left = if threads > cores() { 0 } else { MOST_SPINS };
    while !is_ready() {
        if spins_left == 0 {
            thread::yield_now()
        } else {
            hint::spin_loop()
        }
        spins_left = spins_left.saturating_sub(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each thread came back without a panic.
    fn meet(size: usize, lead: impl Fn(&dyn Threads) + Sync) -> Vec<bool> {
        let (team, lead) = (&Team::default(), &lead);
        thread::scope(|scope| {
            // SAFETY: the team is new, and each number is passed once.
            let join = |thread| scope.spawn(move || unsafe { team.join(thread, size, lead) });
            let threads = Vec::from_iter((0..size).map(join));
            threads.into_iter().map(|thread| thread.join().is_ok()).collect()
        })
    }

    #[test]
    fn every_thread_has_done_a_job_before_the_next_is_posted() {
        for size in [1, 2, 5] {
            let counts = Vec::from_iter((0..size).map(|_| AtomicUsize::new(0)));
            let came_back = meet(size, |threads| {
                for jobs in 1..=50 {
                    threads.run(&|thread| _ = counts[thread].fetch_add(1, Ordering::Relaxed));
                    assert!(counts.iter().all(|count| count.load(Ordering::Relaxed) == jobs));
                }
            });
            assert_eq!(came_back, vec![true; size]);
        }
    }

    #[test]
    fn a_panic_reaches_the_leader_alone_and_leaves_nobody_waiting() {
        for panicking in [0, 2] {
            let came_back = meet(3, |threads| threads.run(&|thread| assert_ne!(thread, panicking)));
            assert_eq!(came_back, [false, true, true]);
        }
        assert_eq!(meet(2, |_| panic!("before any job")), [false, true]);
    }
}
