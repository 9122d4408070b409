//! The GEMM, for large batches, blocked for the caches as BLIS is.
//!
//! The vectors run along the batch. So it is the inputs that get transposed, once for each part of
//! the batch, while the weights are only decoded, a panel at a time, and then broadcast word by word.
//!
//! ```text
//! for each input panel, of two vectors of inputs:
//!     find its outliers, round the rest, transpose
//! in each task, for 192 rows at a time:
//!     for each depth range of columns, and each weight panel:
//!         decode the weight panel into the first-level cache
//!         for each input panel:
//!             totals = each outlier * its column's exact weights
//!             for each segment:
//!                 sums    = each word of each row * that word of the inputs
//!                 totals += sums * the row's step * the inputs' steps
//!     transpose the totals into tiles
//! ```
//!
//! ```text
//!              depth range                 input panels
//!             |-----------|                 |--|--|-|
//!             +---+---+---+-----+           +--+--+-+ -+
//! rows at   / |   panel   |     |           |  |  | |  | segment
//! a time      +---+---+---+     |   times   +--+--+-+ -+
//!           \ |           |     |           |  |  | |
//!             +-----------+-----+           +--+--+-+
//!               weights, in place        inputs, transposed
//! ```

mod blocking;
mod inputs;
mod microkernel;
mod panel;
mod rounded;
mod source;
mod tiles;
mod upcoming;

use std::ops::Range;

use blocking::{Blocking, ROWS_AT_A_TIME};
pub(super) use blocking::{ROW_MULTIPLE, panel_inputs, part_len, segment_within_groups};
pub(in crate::families) use inputs::GemmInputs;
use microkernel::{FilledPanel, PanelProduct};
use packmat_simd::Target;
use panel::WeightPanel;
pub(super) use source::Source;
use tiles::Transpose;
use upcoming::Upcoming;

use super::arithmetic::Arithmetic;
use super::operand::Operand;
use crate::Rows;
use crate::families::{Epilogue, InputPanel, Plan, Unsuited};
use crate::ranges::{parts, within};
use crate::scratch::{Words, first_items, with_spare};

/// What one thread works in.
#[derive(Default)]
struct Memory {
    panel: WeightPanel,
    /// For each input panel and row, two vectors.
    totals: Words,
    tile: Words,
    outliers: AllOutliers,
}

/// The columns that any input panel has an outlier in.
#[derive(Default)]
struct AllOutliers {
    /// In rising order.
    columns: Vec<usize>,
    /// At each of those columns, its index among them.
    indices: Vec<usize>,
}

impl AllOutliers {
    fn collect(&mut self, panels: &[InputPanel]) {
        self.columns.clear();
        self.columns.extend(panels.iter().flat_map(|panel| panel.stream_gemm.outliers.columns()));
        self.columns.sort_unstable();
        self.columns.dedup();
        let indices =
            first_items(&mut self.indices, self.columns.last().map_or(0, |last| last + 1));
        self.columns.iter().enumerate().for_each(|(index, &column)| indices[column] = index);
    }
}

pub(super) fn pack<A: Arithmetic>(
    weights: &Operand<'_>,
    source: Source,
    plan: &Plan,
    x: Rows<'_>,
    panel: &mut GemmInputs,
) -> Result<(), Unsuited> {
    let blocking = Blocking::new::<A>(weights, source.copyable(), plan.batch, plan.target);
    panel.pack::<A>(plan.target, &blocking, x)
}

pub(super) fn multiply<A: Arithmetic>(
    weights: &Operand<'_>,
    source: Source,
    plan: &Plan,
    inputs: &[InputPanel],
    rows: Range<usize>,
    epilogue: Epilogue<'_>,
) {
    let target = plan.target;
    let blocking = &Blocking::new::<A>(weights, source.copyable(), plan.batch, target);
    with_spare(|Memory { panel, totals, tile, outliers }| {
        outliers.collect(inputs);
        let gemm = Gemm { target, weights, blocking, source, inputs, outliers };
        let totals = totals.resize(inputs.len() * ROWS_AT_A_TIME * plan.panel_inputs);
        let tile = tile.resize(target.lanes() * ROWS_AT_A_TIME);
        for rows in parts(rows, ROWS_AT_A_TIME) {
            gemm.add_up::<A>(panel, rows.clone(), totals);
            target.run(Transpose { inputs, totals, scale: weights.scale, rows, tile, epilogue });
        }
    });
}

struct Gemm<'a> {
    target: Target,
    weights: &'a Operand<'a>,
    blocking: &'a Blocking,
    source: Source,
    inputs: &'a [InputPanel],
    outliers: &'a AllOutliers,
}

impl Gemm<'_> {
    fn add_up<A: Arithmetic>(
        &self,
        panel: &mut WeightPanel,
        rows: Range<usize>,
        totals: &mut [f32],
    ) {
        let Self { target, weights, blocking, source, inputs, outliers } = *self;
        for (place, next) in blocking.panels(rows.clone()) {
            let in_panel = within(&outliers.columns, &place.depth.cols);
            source.fill::<A>(target, weights, blocking, &place, panel);
            source.read_columns(
                weights,
                place.rows.clone(),
                &outliers.columns[in_panel.clone()],
                panel,
            );
            let words = inputs.len() * place.depth.words.len();
            let filled = FilledPanel {
                panel,
                depth: &place.depth,
                segment_words: blocking.segment_words(),
                has_shifts: blocking.copies_integers() && source.has_shifts(),
                outlier_indices: &outliers.indices,
                first_outlier: in_panel.start,
            };
            let product = PanelProduct {
                weights: filled,
                inputs,
                first_row: place.rows.start - rows.start,
                totals,
                upcoming: Upcoming::new(weights, source.geometry(), &next, words),
            };
            target.run_for::<A, _>(product);
        }
    }
}
