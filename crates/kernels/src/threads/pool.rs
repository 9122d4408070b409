//! The threads of the caller's rayon pool.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub(super) use rayon::join;

use super::{LEAST_TASK, tasks_for};

/// A caller outside the pool sleeps until the workers have woken and finished, which takes far longer.
const LEAST_TASK_OUTSIDE_POOL: usize = 1 << 22;
/// A ready thread gives up after this long without a task. It may have started waiting in the
/// middle of a task that the work needs, and only so does it get back to that.
const MAX_WAIT: Duration = Duration::from_secs(1);

pub(super) fn with_ready_threads<T: Send>(work: impl FnOnce() -> T + Send) -> T {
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

    let done = AtomicBool::new(false);
    rayon::scope(|scope| {
        let _release = Release(&done);
        let _engaged = Engaged(ENGAGED.replace(true));
        scope.spawn_broadcast(|_, _| {
            let engaged = Engaged(ENGAGED.replace(true));
            let mut idle = 0u32;
            let mut since = None;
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

pub(super) fn task_count(work: usize) -> usize {
    let least = if is_inside() { LEAST_TASK } else { LEAST_TASK_OUTSIDE_POOL };
    tasks_for(work, least, rayon::current_num_threads)
}

pub(super) fn is_inside() -> bool {
    rayon::current_thread_index().is_some()
}
