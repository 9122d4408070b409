//! Threads that belong to another runtime, such as torch's OpenMP.
//!
//! Those spin for a while after their own work, so a second pool beside them would fight them for
//! the cores. Instead, all of them are asked to take tasks from one queue until it is empty.

use std::sync::{Mutex, PoisonError};

use super::{LEAST_TASK, on_this_thread, tasks_for, with_team};

/// A way to borrow threads for the products and the attention.
#[derive(Clone, Copy, Debug)]
pub struct Team {
    /// How many threads it has, the calling one included.
    pub size: usize,
    /// Calls a function on at least one and at most so many threads, and returns when all have.
    pub on_each_thread: fn(usize, &(dyn Fn() + Sync)),
}

impl Team {
    pub(super) const ALONE: Self = Self { size: 1, on_each_thread: |_, work| work() };

    /// Runs `work`, whose kernels take this team in place of rayon's pool.
    pub fn install<T>(self, work: impl FnOnce() -> T) -> T {
        with_team(self, work)
    }

    pub(super) fn task_count(self, work: usize) -> usize {
        tasks_for(work, LEAST_TASK, || self.size)
    }

    pub(super) fn for_each<T>(self, tasks: impl Iterator<Item = T> + Send, run: impl Fn(T) + Sync) {
        let queue = Mutex::new(tasks);
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        // The whole team stays in every call, since resizing one is slow in some runtimes.
        (self.on_each_thread)(self.size, &|| {
            on_this_thread(|| std::iter::from_fn(next).for_each(&run));
        });
    }
}
