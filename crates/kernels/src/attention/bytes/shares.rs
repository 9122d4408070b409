//! From scores to shares in bytes.

use std::num::NonZero;

use packmat_simd::{Extras, Kernel, ROUNDER, Simd};

use super::keys::RoundedKeys;
use super::rounding::RoundedValues;
use crate::attention::block::{BLOCK_ROWS, Block, PerRow, ROW_LANES, Scores};
use crate::attention::cache::PAGE_TOKENS;
use crate::attention::softmax::{largest_of_rows, sums_of_rows};
use crate::families::bytes::LARGEST_BYTE;

/// What a step gathers with: `gathered = gathered * fading + step * bytes · the values' bytes`.
#[repr(C, align(64))]
pub(super) struct Shares {
    pub(super) bytes: [[u8; PAGE_TOKENS]; BLOCK_ROWS],
    /// What the bytes of a refined row leave over, in [`FRACTION`]s of a step.
    pub(super) fractions: [[u8; PAGE_TOKENS]; BLOCK_ROWS],
    pub(super) steps: PerRow,
    pub(super) fadings: PerRow,
    /// Bit `row` is set if that row's bytes are rounded down, and it has `fractions` too.
    pub(super) refined_rows: u32,
}

/// Its inverse is a byte on any target.
pub(super) const FRACTION: f32 = 1.0 / 127.0;
/// A row is refined if the rounding of one page's shares could move its results by this much of a token's largest value.
/// The smallest token of the page counts, since the row may not see the others.
const MOST_PAGE_ERROR: f32 = 1.0 / 25.0;

impl Default for Shares {
    fn default() -> Self {
        Self {
            bytes: [[0; _]; _],
            steps: [0.0; _],
            fadings: [0.0; _],
            refined_rows: 0,
            fractions: [[0; _]; _],
        }
    }
}

/// The first operand of [`Simd::dot_i8`] has 8 bits only where it is unsigned and nothing can saturate.
const fn largest_share<S: Simd>() -> f32 {
    if S::BYTE_BIAS == 0 || S::PAIRS_BYTES { 127.0 } else { 255.0 }
}

pub(super) struct Share<'a> {
    pub(super) block: &'a mut Block,
    pub(super) keys: &'a RoundedKeys,
    pub(super) values: &'a RoundedValues,
    pub(super) scores: &'a Scores,
    pub(super) shares: &'a mut Shares,
}

impl Kernel for Share<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::BYTE_TABLES.and(Extras::DOT_PRODUCTS);

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let mut whole_largest = self.keys.scores_of_mean(s, self.block);
        let Self { block: Block { rows, softmax, .. }, values, scores, shares, .. } = self;
        let rows = rows.len();
        let largest = largest_of_rows(s, &scores.0[..rows], 0..PAGE_TOKENS);
        let mut totals = [s.splat(0.0); BLOCK_ROWS];

        let inverse_steps = values.inverse_steps;
        for (row, (scores, bytes)) in scores.0[..rows].iter().zip(&mut shares.bytes).enumerate() {
            let mut total = s.splat(0.0);
            for first in (0..PAGE_TOKENS).step_by(4 * S::LANES) {
                let mut rounded = [s.splat_u32(0); 4];
                for v in 0..4 {
                    let column = first + v * S::LANES;
                    let share =
                        share_of(s, s.sub(s.load(&scores[column..]), s.splat(largest[row])));
                    total = s.mul_add(share, s.load(&inverse_steps[column..]), total);
                    rounded[v] = s.as_int(s.add(share, s.splat(ROUNDER)));
                }
                s.store_int(s.narrow_u32(rounded), &mut bytes[first..]);
            }
            totals[row] = total;
        }
        let totals = sums_of_rows(s, rows, &totals);

        whole_largest.iter_mut().zip(largest).for_each(|(whole, largest)| *whole += largest);
        let [fadings, largest_shares] = softmax.raise(s, rows, &whole_largest);
        shares.fadings = fadings;
        for (row, step) in shares.steps.iter_mut().enumerate() {
            *step = largest_shares[row] * largest_share::<S>().recip();
            softmax.total[row] += totals[row] * *step;
        }

        // Each share is off by up to half a step, and meets a value of up to the largest byte.
        let worst_error = 0.5 * PAGE_TOKENS as f32 * LARGEST_BYTE;
        let allowed_error = MOST_PAGE_ERROR * values.least_magnitude;
        let mut refined_rows = 0;
        for row in 0..ROW_LANES {
            let is_coarse = worst_error * shares.steps[row] > allowed_error * softmax.total[row];
            refined_rows |= if is_coarse { 1 << row } else { 0 };
        }
        shares.refined_rows = refined_rows & ((1 << rows) - 1);
        for row in shares.refined() {
            shares.refine(s, row, &scores.0[row], largest[row]);
        }
    }
}

impl Shares {
    #[inline(always)]
    pub(super) fn refined(&self) -> impl Iterator<Item = usize> + use<> {
        let mut rows = self.refined_rows;
        std::iter::from_fn(move || {
            let row = NonZero::new(rows)?.trailing_zeros();
            rows &= rows - 1;
            Some(row as usize)
        })
    }

    #[inline(always)]
    fn refine<S: Simd>(&mut self, s: S, row: usize, scores: &[f32; PAGE_TOKENS], largest: f32) {
        for first in (0..PAGE_TOKENS).step_by(4 * S::LANES) {
            let [mut wholes, mut fractions] = [[s.splat_u32(0); 4]; 2];
            for v in 0..4 {
                let score = s.load(&scores[first + v * S::LANES..]);
                let share = share_of(s, s.sub(score, s.splat(largest)));
                let whole = s.add(s.sub(share, s.splat(0.5)), s.splat(ROUNDER));
                let fraction = s.sub(share, s.sub(whole, s.splat(ROUNDER)));
                wholes[v] = s.as_int(whole);
                fractions[v] =
                    s.as_int(s.mul_add(fraction, s.splat(FRACTION.recip()), s.splat(ROUNDER)));
            }
            s.store_int(s.narrow_u32(wholes), &mut self.bytes[row][first..]);
            s.store_int(s.narrow_u32(fractions), &mut self.fractions[row][first..]);
        }
    }
}

/// [`largest_share`] times 2^x, for an `x` of at most 0. Its relative error of 0.002 is far below a score's.
#[inline(always)]
fn share_of<S: Simd>(s: S, x: S::F32) -> S::F32 {
    /// The parabola that is closest to 2^x from -1/2 to 1/2, from the constant on.
    const PARABOLA: [f32; 3] = [1.000_443, 0.703_448, 0.238_429];
    /// Such a share is nothing beside the largest, even after its division by the least step of values.
    const LEAST_EXPONENT: f32 = -100.0;
    let coefficient = |power: usize| PARABOLA[power] * largest_share::<S>();
    let x = s.max(s.splat(LEAST_EXPONENT), x);
    let exponent = s.add(x, s.splat(ROUNDER));
    let rest = s.sub(x, s.sub(exponent, s.splat(ROUNDER)));
    let slope = s.mul_add(rest, s.splat(coefficient(2)), s.splat(coefficient(1)));
    let factor = s.mul_add(rest, slope, s.splat(coefficient(0)));
    s.as_f32(s.add_i32(s.as_int(factor), s.shl_u32(s.as_int(exponent), 23)))
}
