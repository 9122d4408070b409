//! Cutting work into tasks as the threads ask for them.
//!
//! The work is divided into equal shares, and a thread gets what fills its current one. A share may span
//! several products, so threads end together whatever the sizes of those. One that is slow or late simply
//! gets fewer shares. While many are left, a thread takes several at once, since the first weights of a task
//! have not been prefetched. That is known as guided scheduling.

use super::task::Task;
use crate::threads::share_count;

pub(super) struct Queue<'a, I> {
    /// Each has all the rows of its product.
    uncut: I,
    /// What is left of the last one that was cut.
    rest: Option<Task<'a>>,
    share: usize,
    /// The cost of all that no thread has taken.
    left: usize,
    threads: usize,
}

impl<'a, I: Iterator<Item = Task<'a>>> Queue<'a, I> {
    /// `cost` is that of all the tasks.
    pub(super) fn new(uncut: I, cost: usize, threads: usize) -> Self {
        let share = cost.div_ceil(share_count(cost, threads));
        Self { uncut, rest: None, share, left: cost, threads }
    }

    /// `filled` is how much of its current share the asking thread has had, and this adds to it.
    pub(super) fn next(&mut self, filled: &mut usize) -> Option<Task<'a>> {
        let mut task = self.rest.take().or_else(|| self.uncut.next())?;
        // Every task starts its streams of weights anew, and may pack its inputs again.
        let not_worth_a_task = self.share / 16;
        let to_fill = self.share - (*filled + not_worth_a_task) % self.share + not_worth_a_task;
        // Half of a thread's part of what is left, so that others can make up for one of half their speed.
        let shares = (self.left / self.share).div_ceil(2 * self.threads);
        let wanted = to_fill + shares.saturating_sub(1) * self.share;
        if task.cost() > wanted + not_worth_a_task && task.cost() > self.share / 4 {
            (task, self.rest) = task.split(wanted);
        }
        *filled = (*filled + task.cost() % self.share) % self.share;
        self.left = self.left.saturating_sub(task.cost());
        Some(task)
    }
}
