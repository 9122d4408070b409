//! The scales and the outliers of a cache, for products that take its numbers as they lie.

use std::ops::Range;

use packmat_simd::{Extras, Kernel, Simd};

use super::block::Scores;
use super::cache::PAGE_TOKENS;
use super::page::PageSide;
use super::slab::Corrections;
use super::step::Step;
use crate::slices::combine;
use crate::small_product::Grid;

impl Step<'_> {
    /// After the product with the keys.
    #[inline(always)]
    pub(super) fn correct_scores(
        &self,
        keys: &PageSide<'_>,
        rows: Range<usize>,
        scores: &mut Scores,
    ) {
        let Some(corrections) = keys.corrections else { return };
        let (queries, scores) = (self.queries_from(rows.start), &mut scores.0[rows]);
        self.operands.attention.target.run(CorrectScores { queries, corrections, scores });
    }

    /// Before the product with the values.
    #[inline(always)]
    pub(super) fn correct_shares(
        &mut self,
        values: &PageSide<'_>,
        rows: Range<usize>,
        shares: &mut Scores,
    ) {
        let Some(corrections) = values.corrections else { return };
        self.operands.attention.target.run(CorrectShares { step: self, rows, corrections, shares });
    }
}

/// Applies the scales and the outliers of a cache's keys.
struct CorrectScores<'a> {
    queries: Grid<&'a [f32]>,
    corrections: Corrections<'a>,
    scores: &'a mut [[f32; PAGE_TOKENS]],
}

impl Kernel for CorrectScores<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { queries, corrections, scores } = self;
        corrections.upcoming_outliers.prefetch(s);
        for (query, scores) in queries.values.chunks(queries.stride).zip(scores) {
            apply_scales(s, corrections, scores);
            corrections.outliers.add_scores(s, query, scores);
        }
    }
}

/// Gathers the outliers of a cache's values, and gives their scales to the shares.
struct CorrectShares<'a, 's> {
    step: &'a mut Step<'s>,
    rows: Range<usize>,
    corrections: Corrections<'a>,
    shares: &'a mut Scores,
}

impl Kernel for CorrectShares<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { step, rows, corrections, shares } = self;
        corrections.upcoming_outliers.prefetch(s);
        let len = step.operands.padded_value_len();
        for row in rows {
            let shares = &mut shares.0[row];
            if !corrections.outliers.is_empty() {
                for places in step.unpadded_places() {
                    let gathered = &mut step.block.gathered.get_mut()[row * len..];
                    corrections.outliers.gather(shares, places, gathered);
                }
            }
            apply_scales(s, corrections, shares);
        }
    }
}

#[inline(always)]
fn apply_scales<S: Simd>(s: S, corrections: Corrections<'_>, numbers: &mut [f32; PAGE_TOKENS]) {
    combine(
        s,
        numbers,
        corrections.scales,
        #[inline(always)]
        |number, scale| s.mul(number, scale),
    );
}
