//! The threads of the caller's rayon pool.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub(super) use rayon::join;

use super::LEAST_TASK;

/// A caller outside the pool sleeps until the workers have woken and finished, which takes far longer.
const LEAST_TASK_OUTSIDE_POOL: usize = 1 << 22;
/// A ready thread gives up after this long without a task. It may have started waiting in the
/// middle of a task that the work needs, and only so does it get back to that.
const MAX_WAIT: Duration = Duration::from_secs(1);
/// After these, a ready thread offers its core to others. With more threads than cores, spinning would
/// starve the one that has the work.
const MOST_SPINS: u32 = 1000;

pub(super) fn with_ready_threads<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    /// Also when `work` panics.
    struct Release<'a>(&'a AtomicBool);
    impl Drop for Release<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let done = AtomicBool::new(false);
    rayon::scope(|scope| {
        let _release = Release(&done);
        let _engagement = Engagement::begin();
        scope.spawn_broadcast(|_, _| {
            let engagement = Engagement::begin();
            if !engagement.was_engaged {
                take_tasks_until(&done);
            }
        });
        work()
    })
}

/// Marks this thread as inside a call of [`with_ready_threads`]. It must then not start waiting for
/// another call, which may be waiting for it.
struct Engagement {
    was_engaged: bool,
}

thread_local! {
    static IS_ENGAGED: Cell<bool> = const { Cell::new(false) };
}

impl Engagement {
    fn begin() -> Self {
        Self { was_engaged: IS_ENGAGED.replace(true) }
    }
}

impl Drop for Engagement {
    fn drop(&mut self) {
        IS_ENGAGED.set(self.was_engaged);
    }
}

fn take_tasks_until(done: &AtomicBool) {
    let mut spins = 0;
    let mut idle_since = None;
    while !done.load(Ordering::Relaxed) {
        if rayon::yield_now() == Some(rayon::Yield::Executed) {
            spins = 0;
            idle_since = None;
        } else if spins < MOST_SPINS {
            spins += 1;
            std::hint::spin_loop();
        } else if idle_since.get_or_insert_with(Instant::now).elapsed() < MAX_WAIT {
            std::thread::yield_now();
        } else {
            break;
        }
    }
}

pub(super) fn threads_for(work: usize) -> usize {
    match work / if is_inside() { LEAST_TASK } else { LEAST_TASK_OUTSIDE_POOL } {
        // Asking rayon would start its pool.
        0 | 1 => 1,
        tasks => tasks.min(rayon::current_num_threads()),
    }
}

/// Calls `work` with each number, on whichever threads are free.
pub(super) fn run(numbers: Range<usize>, work: &(dyn Fn(usize) + Sync)) {
    if numbers.len() == 1 {
        return work(numbers.start);
    }
    let middle = numbers.start.midpoint(numbers.end);
    join(|| run(numbers.start..middle, work), || run(middle..numbers.end, work));
}

pub(super) fn is_inside() -> bool {
    rayon::current_thread_index().is_some()
}
