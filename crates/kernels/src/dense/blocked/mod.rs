//! Products for large batches, blocked for the caches.
//!
//! The vectors run along the batch. So it is the inputs that get transposed, once per call, while
//! the weights are only decoded, a panel at a time, and then broadcast word by word.
//!
//! ```text
//! for each strip of two vectors of inputs:
//!     find its outliers, round the rest, transpose
//! in each thread, for each band of rows:
//!     for each slab of columns, and each panel of the band:
//!         decode the panel into the first-level cache
//!         for each strip:
//!             totals = each outlier * its column's exact weights
//!             for each segment:
//!                 sums    = each word of each row * that word of the strip
//!                 totals += sums * the row's step * the strip's steps
//!     transpose the band's totals into the output
//! ```
//!
//! ```text
//!             slab                          strips
//!        |-----------|                     |--|--|-|
//!        +---+---+---+-----+               +--+--+-+ -+
//!      / |   panel   |     |               |  |  | |  | segment
//! band   +---+---+---+     |    times      +--+--+-+ -+
//!      \ |           |     |               |  |  | |
//!        +-----------+-----+               +--+--+-+
//!          weights, in place            inputs, transposed
//! ```

mod inputs;
mod multiply;
mod outputs;
mod panel;
mod plan;
mod rounded;
mod source;
mod upcoming;

use std::ops::Range;

use inputs::Strip;
use multiply::PanelProduct;
use outputs::Outputs;
use packmat_simd::Columns;
use panel::Panel;
pub(super) use plan::segment_within_groups;
use plan::{BAND, Plan, ROW_MULTIPLE};
pub(super) use source::Source;
use upcoming::Upcoming;

use super::arithmetic::Arithmetic;
use super::job::{Finiteness, Job, Weights};
use crate::outliers::Unsuited;
use crate::ranges::{parts, within};
use crate::scratch::{Words, first_items, with_spare};
use crate::threads;

/// Laying an input out takes about as long as this many multiply-adds.
const PREPARATION_COST: usize = 8;

#[derive(Default)]
struct Inputs {
    strips: Vec<Strip>,
    /// The columns that any strip has an outlier in, in rising order.
    outliers: Vec<usize>,
}

/// What one thread works in.
#[derive(Default)]
struct Workspace {
    panel: Panel,
    /// For each strip and row of a band, two vectors.
    totals: Words,
    results: Words,
}

pub(super) fn multiply<A: Arithmetic>(
    job: &Job<'_>,
    source: Source,
    x: &[f32],
    y: &mut [f32],
) -> Result<(), Unsuited> {
    let Weights { rows, cols, .. } = job.weights;
    let batch = x.len() / cols;
    let plan = Plan::new::<A>(&job.weights, source.copyable(), batch, job.target);
    let part = plan.part(batch);
    with_spare(|inputs: &mut Inputs| {
        for (x, y) in x.chunks(part * cols).zip(y.chunks_mut(part * rows)) {
            let (strips, outliers) = inputs.prepare::<A>(job, &plan, x)?;
            let product = StripsProduct { job, plan: &plan, source, strips, outliers };
            A::accept(job.in_tasks(y, rows * cols, ROW_MULTIPLE, &|first, out| {
                with_spare(|workspace| product.multiply_rows::<A>(workspace, first, out))
            }))?;
        }
        Ok(())
    })
}

impl Inputs {
    fn prepare<A: Arithmetic>(
        &mut self,
        job: &Job<'_>,
        plan: &Plan,
        x: &[f32],
    ) -> Result<(&[Strip], &[usize]), Unsuited> {
        let strip_len = plan.strip_rows() * job.weights.cols;
        let strips = first_items(&mut self.strips, x.len().div_ceil(strip_len));
        threads::for_each(strips, x.len() * PREPARATION_COST, |index, strip| {
            let x = &x[index * strip_len..x.len().min((index + 1) * strip_len)];
            strip.prepare::<A>(job.target, plan, x)
        })?;

        self.outliers.clear();
        self.outliers.extend(strips.iter().flat_map(Strip::outlier_columns));
        self.outliers.sort_unstable();
        self.outliers.dedup();
        strips.iter_mut().for_each(|strip| strip.find_outliers_among(&self.outliers));
        Ok((strips, &self.outliers))
    }
}

struct StripsProduct<'a> {
    job: &'a Job<'a>,
    plan: &'a Plan,
    source: Source,
    strips: &'a [Strip],
    outliers: &'a [usize],
}

impl StripsProduct<'_> {
    /// Multiplies the rows of the weights from `first` on, as many as `out` is wide.
    fn multiply_rows<A: Arithmetic>(
        &self,
        workspace: &mut Workspace,
        first: usize,
        out: &mut Columns<'_, f32>,
    ) -> Finiteness {
        let Workspace { panel, totals, results } = workspace;
        let totals = totals.resize(self.strips.len() * BAND * self.plan.strip_rows());
        let mut finiteness = Finiteness::AllFinite;
        for band in parts(first..first + out.width(), BAND) {
            self.multiply_band::<A>(panel, band.clone(), totals);
            let outputs = Outputs {
                strips: self.strips,
                totals,
                scale: self.job.weights.scale,
                results: results.resize(self.job.target.lanes() * BAND),
                finish: self.job.finish,
                band: band.clone(),
                first,
                out,
            };
            finiteness = finiteness.and(self.job.target.run(outputs));
            let written = out.part(band.start - first..band.end - first);
            self.job.finish.apply_costly_stage(self.job.target, written);
        }
        finiteness
    }

    fn multiply_band<A: Arithmetic>(
        &self,
        panel: &mut Panel,
        band: Range<usize>,
        totals: &mut [f32],
    ) {
        let Self { job, plan, source, strips, .. } = *self;
        for (place, next) in plan.panels(band.clone()) {
            let outliers = within(self.outliers, &place.slab.cols);
            source.fill::<A>(job, plan, &place, panel);
            source.read_columns(
                &job.weights,
                place.rows.clone(),
                &self.outliers[outliers.clone()],
                panel,
            );
            let product = PanelProduct {
                panel,
                strips,
                slab: &place.slab,
                segment_words: plan.segment_words(),
                has_shifts: plan.copies_integers() && source.has_shifts(),
                outliers,
                row_in_band: place.rows.start - band.start,
                totals,
                upcoming: Upcoming::new(
                    &job.weights,
                    source.geometry(),
                    &next,
                    strips.len() * place.slab.words.len(),
                ),
            };
            job.target.run_for::<A, _>(product);
        }
    }
}
