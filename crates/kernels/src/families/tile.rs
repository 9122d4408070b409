//! Finished sums, on their way from a family to the epilogue.

use std::ops::Range;

use packmat_simd::MAX_LANES;

use super::Plan;
use crate::ranges::parts;
use crate::scratch::with_scratch;

/// The sums of some inputs with some rows, in the cache. The epilogue may overwrite them.
pub(crate) struct Tile<'a> {
    /// Counted within the batch.
    pub(crate) inputs: Range<usize>,
    pub(crate) rows: Range<usize>,
    /// For each input, a sum for each row.
    pub(crate) sums: &'a mut [f32],
    /// The distance between the sums of two inputs.
    pub(crate) stride: usize,
}

pub(crate) type Epilogue<'a> = &'a mut dyn FnMut(Tile<'_>);

impl Tile<'_> {
    /// Each input, with its sums.
    #[inline(always)]
    pub(crate) fn each_input(&mut self) -> impl Iterator<Item = (usize, &mut [f32])> {
        let width = self.rows.len();
        let sums = self.sums.chunks_mut(self.stride).map(
            #[inline(always)]
            move |sums| &mut sums[..width],
        );
        self.inputs.clone().zip(sums)
    }

    /// All the sums, in as few unbroken runs as may be.
    #[inline(always)]
    pub(crate) fn runs(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let [count, width] = [self.inputs.len(), self.rows.len()];
        let [stride, len] =
            if self.stride == width { [count * width; 2] } else { [self.stride, width] };
        self.sums[..(count - 1) * self.stride + width].chunks_mut(stride).map(
            #[inline(always)]
            move |sums| &mut sums[..len],
        )
    }
}

/// For a kernel that finds its sums a few rows at a time: has `fill` write tiles of the whole
/// batch, and of more rows than the registers hold. Each input's sums are followed by room for a vector.
pub(super) fn in_wide_tiles(
    plan: &Plan,
    rows: Range<usize>,
    epilogue: Epilogue<'_>,
    fill: &mut dyn FnMut(&mut Tile<'_>),
) {
    /// So many sums stay in the second-level cache, and repay starting the streams of weights anew.
    const SUMS: usize = 1 << 14;
    /// From here on, the arithmetic hides those starts. What shows instead is fetching the places of the
    /// results, and the epilogue asks for those of a narrow tile while it is multiplied.
    const LARGE_BATCH: usize = 64;
    const NARROW_ROWS: usize = 32;
    let width = if plan.batch < LARGE_BATCH { SUMS / plan.batch } else { NARROW_ROWS };
    let width = width.next_multiple_of(plan.row_multiple).min(rows.len());
    let stride = (width + MAX_LANES).next_multiple_of(MAX_LANES);
    with_scratch(plan.batch * stride, |sums| {
        for rows in parts(rows, width) {
            let mut tile = Tile { inputs: 0..plan.batch, rows, sums, stride };
            fill(&mut tile);
            epilogue(tile);
        }
    });
}
