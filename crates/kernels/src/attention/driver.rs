//! Running the jobs of a call in one parallel region.

use std::ops::Range;

use packmat_simd::Columns;

use super::job::{Job, Operands};
use super::mask::Extent;
use super::plan::Plan;
use super::results::{MergePartials, partial_len};
use super::task::Task;
use crate::Engine;
use crate::ranges::parts;
use crate::scratch::{Words, first_items, with_spare};
use crate::threads::Workers;

/// The rows of an additive mask that a thread takes at a time.
const MASK_ROWS: usize = 16;

/// What a job needs beside its operands.
#[derive(Default)]
struct Preparation {
    plan: Plan,
    /// One for each row of the additive mask.
    extents: Vec<Extent>,
    /// If there are several segments: for each, the partial results of each query.
    partials: Words,
}

impl Engine<'_> {
    /// Computes the attention of several sequences, which may differ in all their lengths and settings.
    /// Their work is shared out together.
    ///
    /// ```
    /// use packmat_kernels::attention::{Attention, Heads, KeysAndValues};
    /// use packmat_kernels::{Engine, Rows, RowsMut};
    ///
    /// // One head of 1 number. The first sequence has two tokens, and the second has one.
    /// let heads = |numbers: &'static [f32]| Heads::side_by_side(Rows::new(numbers, 1)?, 1);
    /// let first = KeysAndValues::new(heads(&[0.5, 0.5])?, heads(&[1.0, 3.0])?)?;
    /// let second = KeysAndValues::new(heads(&[0.5])?, heads(&[7.0])?)?;
    /// let (mut first_out, mut second_out) = ([0.0; 2], [0.0]);
    /// Engine::new().attend(&mut [
    ///     Attention::causal().job(heads(&[1.0, 1.0])?, first, RowsMut::new(&mut first_out, 1)?)?,
    ///     Attention::causal().job(heads(&[1.0])?, second, RowsMut::new(&mut second_out, 1)?)?,
    /// ]);
    /// assert_eq!((first_out, second_out), ([1.0, 2.0], [7.0]));
    /// # Ok::<(), packmat_kernels::Error>(())
    /// ```
    pub fn attend(&mut self, jobs: &mut [Job<'_>]) {
        self.with_workers(|mut workers| {
            with_spare(|preparations: &mut Vec<Preparation>| {
                let preparations = first_items(preparations, jobs.len());
                run(&mut workers, jobs, preparations);
            });
        });
    }
}

fn run(workers: &mut Workers<'_>, jobs: &mut [Job<'_>], preparations: &mut [Preparation]) {
    for (Job { operands, .. }, preparation) in jobs.iter().zip(&mut *preparations) {
        find_extents(workers, operands, &mut preparation.extents);
        preparation.plan = Plan::new(operands, &preparation.extents);
    }
    let cost = preparations.iter().map(|own| own.plan.cost).fold(0, usize::saturating_add);
    let threads = workers.executor.threads_for(cost);
    let cost_per_thread = cost.div_ceil(threads);

    let tasks = jobs.iter_mut().zip(&mut *preparations);
    let tasks = tasks.filter(|(job, _)| job.operands.query_count() > 0);
    let tasks = tasks.flat_map(|(job, preparation)| tasks_of(job, preparation, cost_per_thread));
    workers.for_each(threads, tasks, Task::run);

    for (Job { operands, out }, Preparation { plan, partials, .. }) in
        jobs.iter_mut().zip(preparations)
    {
        if plan.segments > 1 && operands.query_count() > 0 {
            operands.attention.target.run(MergePartials {
                operands,
                partials: partials.get(),
                out,
            });
        }
    }
}

fn find_extents(workers: &mut Workers<'_>, operands: &Operands<'_>, extents: &mut Vec<Extent>) {
    extents.clear();
    let Some(mask) = operands.attention.mask.additive else { return };
    let tokens = operands.shape.tokens;
    extents.resize(mask.rows(), Extent::default());
    let threads = workers.executor.threads_for(mask.rows().saturating_mul(tokens));
    workers.for_each(threads, extents.chunks_mut(MASK_ROWS).enumerate(), |(chunk, extents)| {
        for (row, extent) in (chunk * MASK_ROWS..).zip(extents) {
            *extent = mask.extent(row, 0..tokens);
        }
    });
}

fn tasks_of<'a>(
    Job { operands, out }: &'a mut Job<'_>,
    Preparation { plan, extents, partials }: &'a mut Preparation,
    cost_per_thread: usize,
) -> impl Iterator<Item = Task<'a>> {
    let (operands, extents, plan): (&Operands<'a>, &[Extent], &Plan) = (operands, extents, plan);
    let cuts = plan.cuts(operands, plan.cost.div_ceil(cost_per_thread));
    let [queries, query_heads, _] = operands.queries.shape();
    let (out, rows_per_task) = if plan.segments == 1 {
        (out.whole(), cuts.queries)
    } else {
        let width = query_heads * partial_len(operands);
        let partials = partials.resize(plan.segments * queries * width);
        (Columns::new(partials, width), cuts.segments * queries)
    };
    by_rows(out, rows_per_task).flat_map(move |(rows, out)| {
        by_heads(out, operands.shape.heads, cuts.heads).map(move |(heads, out)| {
            let segments = rows.start / queries..rows.end.div_ceil(queries);
            let queries = if plan.segments == 1 { rows.clone() } else { 0..queries };
            Task { operands, extents, plan, heads, queries, segments, out }
        })
    })
}

/// The last come first, since causal queries take the longer the later they are.
fn by_rows(
    out: Columns<'_, f32>,
    len: usize,
) -> impl Iterator<Item = (Range<usize>, Columns<'_, f32>)> {
    (0..out.rows()).step_by(len).rev().scan(Some(out), |rest, first| {
        let (earlier, own) = rest.take()?.split_at_row(first);
        *rest = Some(earlier);
        Some((first..first + own.rows(), own))
    })
}

fn by_heads(
    out: Columns<'_, f32>,
    heads: usize,
    len: usize,
) -> impl Iterator<Item = (Range<usize>, Columns<'_, f32>)> {
    let head_width = out.width() / heads;
    parts(0..heads, len).scan(Some(out), move |rest, heads| {
        let (own, later) = rest.take()?.split_at(heads.len() * head_width);
        *rest = Some(later);
        Some((heads, own))
    })
}
