//! A step in f32.
//!
//! Transposed keys and all values go through the same [small product](crate::small_product), whose vectors run
//! along their lines.

use std::ops::Range;

use packmat_simd::{Extras, Kernel, Simd};

use super::block::{BLOCK_ROWS, Block, Scores};
use super::cache::PAGE_TOKENS;
use super::page::{Page, PageSide};
use super::plan::Route;
use super::slab::Corrections;
use super::softmax::{largest_of_rows, sums_of_rows};
use super::task::Step;
use crate::activation::vector::exp2_of_negative;
use crate::ranges::runs;
use crate::slices::{combine, map, map_several};
use crate::small_product::{COLUMN_MULTIPLE, Grid, SmallProduct};

impl<'a> Step<'a> {
    /// The page has transposed keys.
    pub(super) fn in_f32(&mut self, page: &Page<'_>, route: Route, scores: &mut Scores) {
        let rows = 0..self.block.rows.len();
        self.score_in_f32(page.keys, rows.clone(), scores);
        self.adjust(scores, None);
        self.share_in_f32(scores);
        if route != Route::Wary {
            return self.gather_in_f32(page.values, rows, scores);
        }
        let mut values = page.values;
        for row in rows {
            for places in runs(self.places.clone(), |place| scores.0[row][place] != 0.0) {
                self.gather(&mut values, scores, row..row + 1, places);
            }
        }
    }

    #[inline(always)]
    pub(super) fn score_in_f32(&self, keys: PageSide<'_>, rows: Range<usize>, scores: &mut Scores) {
        let target = self.operands.attention.target;
        let len = self.operands.padded_key_len();
        let queries = Grid { values: &self.block.queries.get()[rows.start * len..], stride: len };
        let scores = &mut scores.0[rows];
        let product = SmallProduct {
            left: queries,
            right: keys.lines.bytes,
            upcoming: keys.upcoming,
            rows: scores.len(),
            out: Grid { values: scores.as_flattened_mut(), stride: PAGE_TOKENS },
            terms: self.operands.shape.key_len,
            columns: self.columns(),
            adds: false,
        };
        keys.lines.number.run(target, product);
        if let Some(corrections) = keys.corrections {
            target.run(CorrectScores { queries, corrections, scores });
        }
    }

    pub(super) fn share_in_f32(&mut self, scores: &mut Scores) {
        self.operands.attention.target.run(Share { step: self, scores });
    }

    #[inline(always)]
    pub(super) fn gather_in_f32(
        &mut self,
        mut values: PageSide<'_>,
        rows: Range<usize>,
        shares: &mut Scores,
    ) {
        if let Some(corrections) = values.corrections {
            let target = self.operands.attention.target;
            target.run(CorrectShares { step: self, rows: rows.clone(), corrections, shares });
        }
        for places in self.unpadded_places() {
            self.gather(&mut values, shares, rows.clone(), places);
        }
    }

    /// Its places, in whole pairs of vectors.
    #[inline(always)]
    fn columns(&self) -> Range<usize> {
        let Range { start, end } = self.places;
        start / COLUMN_MULTIPLE * COLUMN_MULTIPLE..end.next_multiple_of(COLUMN_MULTIPLE)
    }

    /// Its places, in unbroken runs without padding.
    #[inline(always)]
    fn unpadded_places(&self) -> impl Iterator<Item = Range<usize>> + Clone + use<'a> {
        let Self { operands, first, places, .. } = self;
        let first = *first;
        operands
            .attention
            .mask
            .runs(first + places.start..first + places.end)
            .map(move |run| run.start - first..run.end - first)
    }

    #[inline(always)]
    fn gather(
        &mut self,
        values: &mut PageSide<'_>,
        shares: &Scores,
        rows: Range<usize>,
        places: Range<usize>,
    ) {
        let len = self.operands.padded_value_len();
        let product = SmallProduct {
            left: Grid {
                values: &shares.0[rows.start..].as_flattened()[places.start..],
                stride: PAGE_TOKENS,
            },
            right: values.lines.from(places.start).bytes,
            upcoming: values.upcoming.take(),
            out: Grid {
                values: &mut self.block.gathered.get_mut()[rows.start * len..],
                stride: len,
            },
            rows: rows.len(),
            terms: places.len(),
            columns: 0..len,
            adds: true,
        };
        values.lines.number.run(self.operands.attention.target, product);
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

/// Turns the scores into shares, and lets what has been gathered fade.
struct Share<'a, 's> {
    step: &'a mut Step<'s>,
    scores: &'a mut Scores,
}

impl Kernel for Share<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { step, scores } = self;
        let columns = step.columns();
        let Block { rows, softmax, gathered, .. } = &mut *step.block;
        let rows = rows.len();
        let largest = largest_of_rows(s, &scores.0[..rows], columns.clone());
        let mut totals = [s.splat(0.0); BLOCK_ROWS];
        let [fadings, _] = softmax.raise(s, rows, &largest);

        let all_gathered = gathered.get_mut().chunks_exact_mut(step.operands.padded_value_len());
        for (row, (scores, gathered)) in scores.0[..rows].iter_mut().zip(all_gathered).enumerate() {
            let largest = softmax.largest[row];
            let mut total = s.splat(0.0);
            let rest = map_several::<S, 4>(
                s,
                &mut scores[columns.clone()],
                #[inline(always)]
                |scores| shares(s, scores, largest, &mut total),
            );
            map_several::<S, 2>(
                s,
                rest,
                #[inline(always)]
                |scores| shares(s, scores, largest, &mut total),
            );
            totals[row] = total;
            map(
                s,
                gathered,
                #[inline(always)]
                |sum| s.mul(sum, s.splat(fadings[row])),
            );
        }
        let totals = sums_of_rows(s, rows, &totals);
        softmax.total.iter_mut().zip(totals).for_each(|(total, more)| *total += more);
    }
}

/// The shares of some scores. They are also added to `total`, in order.
#[inline(always)]
fn shares<S: Simd, const N: usize>(
    s: S,
    mut scores: [S::F32; N],
    largest: f32,
    total: &mut S::F32,
) -> [S::F32; N] {
    for score in &mut scores {
        *score = s.sub(*score, s.splat(largest));
    }
    let shares = exp2_of_negative(s, scores);
    for share in shares {
        *total = s.add(*total, share);
    }
    shares
}
