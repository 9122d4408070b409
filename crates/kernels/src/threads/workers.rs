//! The threads of one call, each with its memory.

use std::sync::{Mutex, PoisonError};

use super::Executor;
use crate::scratch::{Spare, first_items};

pub(crate) struct Workers<'a> {
    pub(crate) executor: Executor<'a>,
    /// The caller's memory for each thread. Without it, they keep their own.
    pub(crate) memory: Option<&'a mut Vec<Mutex<Spare>>>,
}

impl Workers<'_> {
    /// One parallel region, which calls `work` on at least one and at most `threads` threads.
    pub(crate) fn run(&mut self, threads: usize, work: &(dyn Fn() + Sync)) {
        let memory = self.memory.as_mut().map(|memory| &*first_items(memory, threads));
        self.executor.run(threads, &|thread| match memory {
            Some(memory) => {
                memory[thread].lock().unwrap_or_else(PoisonError::into_inner).lend(work)
            }
            None => work(),
        });
    }

    /// Shares `tasks` among up to `threads` threads, which take them in order.
    pub(crate) fn for_each<T>(
        &mut self,
        threads: usize,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        if threads == 1 {
            return tasks.for_each(work);
        }
        let queue = Mutex::new(tasks);
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        self.run(threads, &|| std::iter::from_fn(next).for_each(&work));
    }
}
