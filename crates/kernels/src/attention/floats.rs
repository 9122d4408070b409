//! A step in f32.
//!
//! Transposed keys and all values go through the same [small product](crate::small_product), whose vectors run
//! along their lines. Keys with a line for each token are read in place only by a few rows, because each score
//! must then be added up across the lanes.

use std::ops::Range;

use packmat_simd::{Extras, Kernel, KernelFor, Simd, unroll};

use super::block::{BLOCK_ROWS, Block, Scores};
use super::cache::PAGE_TOKENS;
use super::page::{Page, PageSide};
use super::plan::Route;
use super::slab::Corrections;
use super::softmax::{fold_rows, largest_in_each_lane};
use super::task::Step;
use crate::activation::vector::exp2_of_negative;
use crate::ranges::runs;
use crate::slices::{combine, map, map_several};
use crate::small_product::{COLUMN_MULTIPLE, Grid, Number, SmallProduct};
use crate::upcoming::{Upcoming, prefetch_later_line};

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

/// The scores of keys that have a line for each token.
struct Dots<'a> {
    queries: Grid<&'a [f32]>,
    /// A line is as long as a row of queries.
    keys: Grid<&'a [u8]>,
    upcoming: Option<Upcoming<'a>>,
    places: Range<usize>,
    scores: &'a mut [[f32; PAGE_TOKENS]],
}

impl<E: Number> KernelFor<E> for Dots<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run_for<S: Simd>(mut self, s: S) {
        let mut row = 0;
        while row < self.scores.len() {
            row += match self.scores.len() - row {
                4.. if const { S::REGISTERS >= 32 } => self.some_rows::<S, E, 4>(s, row),
                3 if const { S::REGISTERS >= 32 } => self.some_rows::<S, E, 3>(s, row),
                1 => self.some_rows::<S, E, 1>(s, row),
                _ => self.some_rows::<S, E, 2>(s, row),
            };
            self.upcoming = None;
        }
    }
}

impl Dots<'_> {
    #[inline(always)]
    fn some_rows<S: Simd, E: Number, const ROWS: usize>(&mut self, s: S, row: usize) -> usize {
        /// As many as are added up across their lanes at once.
        const TOKENS: usize = 4;
        let Self { queries: Grid { values: all_queries, stride: len }, keys, upcoming, .. } = *self;
        let chunks = len / COLUMN_MULTIPLE;
        let chunk_bytes = COLUMN_MULTIPLE * size_of::<E>();
        let prefetcher = upcoming
            .map(|upcoming| upcoming.during(PAGE_TOKENS, keys.stride, 0..chunks * chunk_bytes));
        let mut queries: [&[[f32; COLUMN_MULTIPLE]]; ROWS] = [&[]; ROWS];
        for r in 0..ROWS {
            queries[r] = &all_queries[(row + r) * len..].as_chunks().0[..chunks];
        }
        let last = self.places.end - 1;
        for first in (self.places.start / TOKENS * TOKENS..=last).step_by(TOKENS) {
            let mut lines: [&[[u8; COLUMN_MULTIPLE]]; TOKENS] = [&[]; TOKENS];
            for t in 0..TOKENS {
                // The caller's memory may end with the last token.
                lines[t] = &keys.values[(first + t).min(last) * keys.stride..].as_chunks().0
                    [..chunks * size_of::<E>()];
            }
            let mut sums = [[s.splat(0.0); TOKENS]; ROWS];
            for chunk in 0..chunks {
                unroll!(for t in 0..TOKENS {
                    let bytes = lines[t][chunk * size_of::<E>()..][..size_of::<E>()].as_flattened();
                    prefetch_later_line(s, bytes, keys.stride, chunk_bytes);
                    if let Some(prefetcher) = prefetcher {
                        prefetcher.within(s, first + t, chunk * chunk_bytes, chunk_bytes);
                    }
                    for column in (0..COLUMN_MULTIPLE).step_by(S::LANES) {
                        let numbers = E::load(s, &bytes[column * size_of::<E>()..]);
                        for r in 0..ROWS {
                            sums[r][t] = s.mul_add(
                                s.load(&queries[r][chunk][column..]),
                                numbers,
                                sums[r][t],
                            );
                        }
                    }
                });
            }
            for r in 0..ROWS {
                self.scores[row + r][first..][..TOKENS].copy_from_slice(&s.sum4(sums[r]));
            }
        }
        ROWS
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
        let mut vectors = [s.splat(f32::MIN); BLOCK_ROWS];
        for (scores, largest) in scores.0[..rows].iter().zip(&mut vectors) {
            *largest = largest_in_each_lane(s, &scores[columns.clone()]);
        }
        let largest = fold_rows(
            s,
            rows,
            &vectors,
            #[inline(always)]
            |a, b| s.max(a, b),
        );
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
            vectors[row] = total;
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
        let totals = fold_rows(
            s,
            rows,
            &vectors,
            #[inline(always)]
            |a, b| s.add(a, b),
        );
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
