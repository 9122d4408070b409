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
use super::softmax::{largest_of_rows, sums_of_rows};
use super::step::Step;
use crate::activation::vector::exp2_of_negative;
use crate::ranges::runs;
use crate::slices::{map, map_several};
use crate::small_product::{Grid, SmallProduct};

impl Step<'_> {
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
        let product = SmallProduct {
            left: self.queries_from(rows.start),
            right: keys.lines.bytes,
            upcoming: keys.upcoming,
            rows: rows.len(),
            out: Grid { values: scores.0[rows.clone()].as_flattened_mut(), stride: PAGE_TOKENS },
            terms: self.operands.shape.key_len,
            columns: self.columns(),
            adds: false,
        };
        keys.lines.number.run(target, product);
        self.correct_scores(&keys, rows, scores);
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
        self.correct_shares(&values, rows.clone(), shares);
        for places in self.unpadded_places() {
            self.gather(&mut values, shares, rows.clone(), places);
        }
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
