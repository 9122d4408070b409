//! A step in f32.
//!
//! Transposed keys and all values go through the same [small product](crate::small_product), whose vectors run
//! along their lines. Keys with a line for each token have [a kernel of their own](super::dots).

use std::ops::Range;

use packmat_simd::{Extras, Kernel, Simd};

use super::block::{BLOCK_ROWS, Block, Scores};
use super::cache::PAGE_TOKENS;
use super::dots::Dots;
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
    pub(super) fn in_f32(&mut self, page: &Page<'_>, route: Route, scores: &mut Scores) {
        let target = self.operands.attention.target;
        let places = &self.places;
        let columns = places.start / COLUMN_MULTIPLE * COLUMN_MULTIPLE
            ..places.end.next_multiple_of(COLUMN_MULTIPLE);
        self.score(page, columns.clone(), scores);
        if let Some(corrections) = page.keys.corrections {
            target.run(CorrectScores { step: self, corrections, scores });
        }
        self.adjust(scores, None);
        target.run(Share { step: self, columns, corrections: page.values.corrections, scores });
        let mut values = page.values;
        let rows = self.block.rows.len();
        if route == Route::Wary {
            for (row, shares) in scores.0[..rows].iter().enumerate() {
                for places in runs(self.places.clone(), |place| shares[place] != 0.0) {
                    self.gather(&mut values, scores, row..row + 1, places);
                }
            }
        } else {
            for places in self.unpadded_places() {
                self.gather(&mut values, scores, 0..rows, places);
            }
        }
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

    fn score(&self, page: &Page<'_>, columns: Range<usize>, scores: &mut Scores) {
        let target = self.operands.attention.target;
        let PageSide { lines, upcoming, .. } = page.keys;
        let queries =
            Grid { values: self.block.queries.get(), stride: self.operands.padded_key_len() };
        let rows = self.block.rows.len();
        if !page.has_transposed_keys {
            let scores = &mut scores.0[..rows];
            let places = self.places.clone();
            return lines
                .number
                .run(target, Dots { queries, keys: lines.bytes, upcoming, places, scores });
        }
        let product = SmallProduct {
            left: queries,
            right: lines.bytes,
            upcoming,
            out: Grid { values: scores.0.as_flattened_mut(), stride: PAGE_TOKENS },
            rows,
            terms: self.operands.shape.key_len,
            columns,
            adds: false,
        };
        lines.number.run(target, product);
    }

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
    step: &'a Step<'a>,
    corrections: Corrections<'a>,
    scores: &'a mut Scores,
}

impl Kernel for CorrectScores<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { step, corrections, scores } = self;
        let queries = step.block.queries.get().chunks_exact(step.operands.padded_key_len());
        for (query, scores) in queries.zip(&mut scores.0).take(step.block.rows.len()) {
            apply_scales(s, corrections, scores);
            corrections.outliers.add_scores(query, scores);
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

/// Turns the scores in some columns into shares, and lets what has been gathered fade.
struct Share<'a, 's> {
    step: &'a mut Step<'s>,
    columns: Range<usize>,
    /// Those of a cache's values. The shares take their scales, and their outliers are gathered here.
    corrections: Option<Corrections<'a>>,
    scores: &'a mut Scores,
}

impl Kernel for Share<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { step, columns, corrections, scores } = self;
        let unpadded_places = step.unpadded_places();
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
            if let Some(corrections) = corrections {
                if !corrections.outliers.is_empty() {
                    unpadded_places
                        .clone()
                        .for_each(|places| corrections.outliers.gather(scores, places, gathered));
                }
                apply_scales(s, corrections, scores);
            }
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
