//! Running the products of a call in parallel regions.
//!
//! A batch is taken in *parts* of up to a few hundred inputs, whose panels stay in the cache. A call has
//! either several products of one batch, or one product of several batches, such as an expert's each.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::destination::Destination;
use super::inputs::{Inputs, Source};
use super::output::{Factors, Output};
use super::packing::{Key, OwnPanels, SharedPanels};
use super::queue::Queue;
use super::task::{Panels, Task};
use crate::scratch::with_spare;
use crate::threads::Workers;

pub(super) struct Driver<'a> {
    pub(super) workers: Workers<'a>,
}

/// Some inputs, and all that is needed to multiply them.
pub(super) struct Batch<'a> {
    pub(super) inputs: Range<usize>,
    pub(super) factors: Factors<'a>,
    pub(super) destination: Destination<'a>,
}

impl Driver<'_> {
    /// Each part is one parallel region for all the outputs, which share its panels.
    pub(super) fn run_one_batch(
        &mut self,
        source: &Source<'_>,
        batch: Range<usize>,
        outputs: &mut [Output<'_>],
    ) {
        let has_rows = |factors: &Factors<'_>| factors.rows() > 0;
        let mut done = 0;
        while done < batch.len() {
            let left = batch.len() - done;
            let all =
                || outputs.iter().map(|output| &output.factors).filter(|factors| has_rows(factors));
            let len = all().map(|factors| factors.part_len(left)).fold(left, usize::min);
            let costs = all().map(|factors| factors.cost(len, 0..factors.rows()));
            let cost = costs.fold(0, usize::saturating_add);
            let threads = self.workers.executor.threads_for(cost);
            let inputs = Inputs { source, range: batch.start + done..batch.start + done + len };
            with_spare(|shared: &mut SharedPanels| {
                let sharers = outputs.iter().map(|output| &output.factors);
                let sharers = sharers.filter(|factors| threads > 1 && len > 1 && has_rows(factors));
                shared.expect(sharers.flat_map(Factors::iter).map(|product| Key::of(product, len)));
                let tasks =
                    outputs.iter_mut().filter(|output| has_rows(&output.factors)).map(|output| {
                        let (_, destination) = output.destination.lend().split_at_input(done);
                        Task::new(inputs.clone(), output.factors, destination.split_at_input(len).0)
                    });
                self.run(tasks, cost, threads, shared);
            });
            done += len;
        }
    }

    /// All parts of all batches are one parallel region, and each is packed by the thread that takes it.
    /// `cost` is that of all of them.
    pub(super) fn run_batches<'a>(
        &mut self,
        source: &'a Source<'a>,
        batches: impl Iterator<Item = Batch<'a>> + Send,
        cost: usize,
    ) {
        let tasks = batches.filter(|batch| batch.factors.rows() > 0).flat_map(|batch| {
            let Batch { mut inputs, factors, destination } = batch;
            let mut rest = Some(destination);
            std::iter::from_fn(move || {
                let destination = rest.take().filter(|_| !inputs.is_empty())?;
                let range = inputs.start..inputs.start + factors.part_len(inputs.len());
                let (own, others) = destination.split_at_input(range.len());
                (inputs.start, rest) = (range.end, Some(others));
                Some(Task::new(Inputs { source, range }, factors, own))
            })
        });
        self.run(tasks, cost, self.workers.executor.threads_for(cost), &SharedPanels::default());
    }

    fn run<'a>(
        &mut self,
        mut tasks: impl Iterator<Item = Task<'a>> + Send,
        cost: usize,
        threads: usize,
        shared: &SharedPanels,
    ) {
        if threads == 1 {
            return work(&mut tasks, shared);
        }
        let queue = Mutex::new(Queue::new(tasks, cost, threads));
        self.workers.run(threads, &|| {
            let mut filled = 0;
            let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next(&mut filled);
            work(&mut std::iter::from_fn(next), shared);
        });
    }
}

/// One thread's part of a parallel region.
fn work(tasks: &mut dyn Iterator<Item = Task<'_>>, shared: &SharedPanels) {
    with_spare(|own: &mut OwnPanels| {
        let mut panels = Panels { shared, own };
        let mut packed = None;
        for task in tasks {
            if !packed.as_ref().is_some_and(|packed| task.inputs().is_same_as(packed)) {
                panels.own.clear();
                packed = Some(task.inputs().clone());
            }
            task.run(&mut panels);
        }
    });
}
