//! Both products on a cache of bytes, with the queries and the shares rounded to 16-bit integers.
//!
//! In f32, the arithmetic takes twice as long as reading such a cache. Here two of its lines are widened to 16 bits and
//! interleaved, so that one multiply-add takes two terms. The even columns end up in one vector and the odd ones in another.

use std::ops::Range;

use bytemuck::cast_slice;
use packmat_simd::{Extras, Kernel, ROUNDER, Simd, unroll};

use crate::attention::block::{BLOCK_ROWS, Block, Scores};
use crate::attention::cache::PAGE_TOKENS;
use crate::attention::job::Operands;
use crate::attention::page::PageSide;
use crate::attention::slab::Corrections;
use crate::attention::step::Step;
use crate::families::bytes::LARGEST_BYTE;
use crate::scratch::Words;
use crate::slices::largest_magnitude_or_nan;
use crate::small_product::Grid;
use crate::upcoming::Upcoming;

/// The products of so large a number with the bytes of the longest head add up to less than 2^31.
const LARGEST: f32 = 16_383.0;
/// The standard deviation that rounding a query may add to a score, as the exponent of e.
const MOST_SCORE_ERROR: f32 = 0.01;
/// A row below this is rounded as if it reached it, which keeps its step normal.
const LEAST_MAGNITUDE: f32 = 1e-33;

impl Block {
    pub(in crate::attention) fn round_queries_to_shorts(&mut self, operands: &Operands<'_>) {
        let len = operands.padded_key_len();
        let from = Grid { values: self.queries.get(), stride: len };
        operands.attention.target.run(RoundRows {
            from,
            rows: self.rows.len(),
            len,
            to: &mut self.shorts.queries,
        });
    }
}

impl Step<'_> {
    #[inline(always)]
    pub(super) fn score_in_shorts(
        &self,
        keys: PageSide<'_>,
        rows: Range<usize>,
        scores: &mut Scores,
    ) {
        self.operands.attention.target.run(ShortProduct {
            left: &self.block.shorts.queries,
            rows: rows.clone(),
            right: keys.lines.bytes,
            upcoming: keys.upcoming,
            // With an odd head length, the extra line is the scales' bytes, which meet the query's padding of zeros.
            terms: self.operands.shape.key_len.next_multiple_of(2),
            columns: self.columns(),
            out: Grid { values: scores.0[rows.clone()].as_flattened_mut(), stride: PAGE_TOKENS },
            adds: false,
        });
        // Asking this first would wait for the scales, which come from memory last.
        if self.are_shorts_fine_enough(&keys, rows.clone()) {
            self.correct_scores(&keys, rows, scores);
        } else {
            self.score_in_f32(keys, rows, scores);
        }
    }

    /// A query with a huge channel has a coarse step for the others.
    #[inline(always)]
    fn are_shorts_fine_enough(&self, keys: &PageSide<'_>, rows: Range<usize>) -> bool {
        let Self { operands, block, first, .. } = self;
        let Some(Corrections { scales, .. }) = keys.corrections else { return false };
        let scales = &scales[..operands.tokens_of_page(*first).len()];
        let largest_number = LARGEST_BYTE * operands.attention.target.run(LargestMagnitude(scales));
        let longest_key = largest_number * (operands.shape.key_len as f32).sqrt();
        let most_step = MOST_SCORE_ERROR * 12f32.sqrt() / (longest_key * operands.score_unit());
        block.shorts.queries.steps[rows].iter().all(|&step| step <= most_step)
    }

    #[inline(always)]
    pub(super) fn gather_in_shorts(
        &mut self,
        values: PageSide<'_>,
        rows: Range<usize>,
        shares: &mut Scores,
    ) {
        self.correct_shares(&values, rows.clone(), shares);
        let (target, len) = (self.operands.attention.target, self.operands.padded_value_len());
        let places = self.columns();
        // The scales after the last token may be NaN.
        if self.places.end < places.end {
            shares.0[rows.clone()]
                .iter_mut()
                .for_each(|shares| shares[self.places.end..places.end].fill(0.0));
        }
        let Block { shorts, gathered, .. } = self.block;
        let from = Grid {
            values: &shares.0[rows.clone()].as_flattened()[places.start..],
            stride: PAGE_TOKENS,
        };
        target.run(RoundRows { from, rows: rows.len(), len: places.len(), to: &mut shorts.shares });
        target.run(ShortProduct {
            left: &shorts.shares,
            rows: 0..rows.len(),
            right: values.lines.from(places.start).bytes,
            upcoming: values.upcoming,
            terms: places.len(),
            columns: 0..len,
            out: Grid { values: &mut gathered.get_mut()[rows.start * len..], stride: len },
            adds: true,
        });
    }
}

#[derive(Default)]
pub(in crate::attention) struct Shorts {
    queries: ShortRows,
    /// Those of the head at hand.
    shares: ShortRows,
}

/// Some rows in 16-bit integers, two to a word.
#[derive(Default)]
struct ShortRows {
    words: Words,
    row_words: usize,
    steps: [f32; BLOCK_ROWS],
}

struct LargestMagnitude<'a>(&'a [f32]);

impl Kernel for LargestMagnitude<'_> {
    type Output = f32;
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> f32 {
        largest_magnitude_or_nan(self.0)
    }
}

struct RoundRows<'a> {
    from: Grid<&'a [f32]>,
    rows: usize,
    /// Whole pairs of vectors.
    len: usize,
    to: &'a mut ShortRows,
}

impl Kernel for RoundRows<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { from, rows, len, to } = self;
        to.row_words = len / 2;
        let words = to.words.resize(rows * len / 2);
        for row in 0..rows {
            let numbers = &from.values[row * from.stride..][..len];
            let largest = largest_magnitude_or_nan(numbers).clamp(LEAST_MAGNITUDE, f32::INFINITY);
            to.steps[row] = largest * LARGEST.recip();
            let factor = s.splat(LARGEST / largest);
            for (index, pair) in numbers.chunks_exact(2 * S::LANES).enumerate() {
                let low = s.as_int(s.mul_add(s.load(pair), factor, s.splat(ROUNDER)));
                let high = s.as_int(s.mul_add(s.load(&pair[S::LANES..]), factor, s.splat(ROUNDER)));
                s.store_int(
                    s.halve_u32([low, high]),
                    &mut words[row * len / 2 + index * S::LANES..],
                );
            }
        }
    }
}

/// `out = left · right`, or that added to it.
struct ShortProduct<'a> {
    left: &'a ShortRows,
    /// Those of `left`.
    rows: Range<usize>,
    /// A line of bytes for each term.
    right: Grid<&'a [u8]>,
    upcoming: Option<Upcoming<'a>>,
    /// An even number.
    terms: usize,
    columns: Range<usize>,
    out: Grid<&'a mut [f32]>,
    adds: bool,
}

impl Kernel for ShortProduct<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::DOT_PRODUCTS;

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let mut row = 0;
        while row < self.rows.len() {
            row += match self.rows.len() - row {
                1 => self.some_rows::<S, 1>(s, row),
                2 => self.some_rows::<S, 2>(s, row),
                3 | 5 | 6 => self.some_rows::<S, 3>(s, row),
                _ => self.some_rows::<S, 4>(s, row),
            };
            if let Some(upcoming) = self.upcoming.take() {
                upcoming.finish(s, self.terms * self.columns.end);
            }
        }
    }
}

impl ShortProduct<'_> {
    #[inline(always)]
    fn some_rows<S: Simd, const ROWS: usize>(&mut self, s: S, row: usize) -> usize {
        let mut column = self.columns.start;
        while const { S::REGISTERS >= 32 || ROWS <= 2 } && column + 4 * S::LANES <= self.columns.end
        {
            self.in_registers::<S, ROWS, 2>(s, row, column);
            column += 4 * S::LANES;
        }
        while column < self.columns.end {
            self.in_registers::<S, ROWS, 1>(s, row, column);
            column += 2 * S::LANES;
        }
        ROWS
    }

    /// For so many `PAIRS` of vectors of columns.
    #[inline(always)]
    fn in_registers<S: Simd, const ROWS: usize, const PAIRS: usize>(
        &mut self,
        s: S,
        row: usize,
        column: usize,
    ) {
        let Self { left, right, upcoming, terms, adds, .. } = *self;
        let width = PAIRS * 2 * S::LANES;
        let first_row = self.rows.start + row;
        let prefetcher = upcoming
            .map(|upcoming| upcoming.during(terms / 2, 0, 2 * column..2 * (column + width)));
        let mut lefts: [&[u32]; ROWS] = [&[]; ROWS];
        for r in 0..ROWS {
            lefts[r] =
                &cast_slice(left.words.get())[(first_row + r) * left.row_words..][..terms / 2];
        }
        let low_halves = s.splat_u32(0xFFFF);
        let mut sums = [[[s.splat_u32(0); 2]; PAIRS]; ROWS];
        for (word, lines) in (0..terms / 2).zip(right.values.chunks_exact(2 * right.stride)) {
            if let Some(prefetcher) = prefetcher {
                prefetcher.at(s, word);
            }
            let [first, second] =
                [&lines[column..][..width], &lines[right.stride + column..][..width]];
            unroll!(for pair in 0..PAIRS {
                let a = s.load_i8_as_i16(&first[pair * 2 * S::LANES..]);
                let b = s.load_i8_as_i16(&second[pair * 2 * S::LANES..]);
                let even = s.or(s.and(a, low_halves), s.shl_u32(b, 16));
                let odd = s.or(s.shr_u32(a, 16), s.and(b, s.splat_u32(0xFFFF_0000)));
                for r in 0..ROWS {
                    let factors = s.splat_u32(lefts[r][word]);
                    let [even_sum, odd_sum] = sums[r][pair];
                    sums[r][pair] =
                        [s.dot_i16(even, factors, even_sum), s.dot_i16(odd, factors, odd_sum)];
                }
            });
        }
        for r in 0..ROWS {
            let step = s.splat(left.steps[first_row + r]);
            let out = &mut self.out.values[(row + r) * self.out.stride + column..][..width];
            for pair in 0..PAIRS {
                let [even, odd] = sums[r][pair];
                let in_order = s.zip(s.i32_to_f32(even), s.i32_to_f32(odd));
                for half in 0..2 {
                    let out = &mut out[(2 * pair + half) * S::LANES..];
                    let earlier = if adds { s.load(out) } else { s.splat(0.0) };
                    s.store(s.mul_add(in_order[half], step, earlier), out);
                }
            }
        }
    }
}
