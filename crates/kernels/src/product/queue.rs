//! Cutting work into tasks as the threads ask for them.
//!
//! Short work is cut into one share for each thread, since every task starts its streams of weights anew.
//! Long work is cut into shrinking tasks, so that all threads end together even if one is slow or late.

use super::task::Task;
use crate::threads::BALANCED_TASK;

pub(super) struct Queue<'a, I> {
    /// Each has all the rows of its product.
    uncut: I,
    /// What is left of the last one that was cut.
    rest: Option<Task<'a>>,
    cost_left: usize,
    least_cost: usize,
    threads: usize,
}

impl<'a, I: Iterator<Item = Task<'a>>> Queue<'a, I> {
    /// `cost` is that of all the tasks.
    pub(super) fn new(uncut: I, cost: usize, threads: usize) -> Self {
        let least_cost = cost.div_ceil(threads).min(BALANCED_TASK);
        Self { uncut, rest: None, cost_left: cost, least_cost, threads }
    }
}

impl<'a, I: Iterator<Item = Task<'a>>> Iterator for Queue<'a, I> {
    type Item = Task<'a>;

    fn next(&mut self) -> Option<Task<'a>> {
        let mut task = self.rest.take().or_else(|| self.uncut.next())?;
        let wanted = (self.cost_left / (2 * self.threads)).max(self.least_cost);
        if task.cost() > wanted {
            (task, self.rest) = task.split(wanted);
        }
        self.cost_left = self.cost_left.saturating_sub(task.cost());
        Some(task)
    }
}
