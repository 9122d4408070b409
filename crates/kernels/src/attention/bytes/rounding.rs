//! Rounding queries, keys and values to bytes.

use std::f32::consts::LN_2;

use bytemuck::cast_slice;
use packmat_simd::{Extras, Kernel, ROUNDER, Simd, Target};

use super::WORD_BYTES;
use super::transform::{transform, width};
use crate::activation::vector::exp_of;
use crate::attention::block::{Block, ROW_LANES};
use crate::attention::cache::PAGE_TOKENS;
use crate::attention::job::Operands;
use crate::families::bytes::LARGEST_BYTE;
use crate::scratch::{Words, with_scratch};
use crate::slices::{largest_magnitude_or_nan, transpose};

/// A query or a key below this is rounded as if it reached it, which keeps its squared step normal.
const LEAST_MAGNITUDE: f32 = 1e-15;
/// The totals of the shares are divided by the values' steps. They stay far from overflowing if the largest
/// magnitude of each token's values is within this factor of 1.
const VALUE_RANGE: f32 = 1e9;
/// Keys are stored with this added to each byte, since x86 takes one operand unsigned.
pub(super) const KEY_BIAS: u8 = 128;

/// `N` queries or keys, each a column of words.
pub(in crate::attention) struct RoundedColumns<const N: usize> {
    words: Words,
    /// A query's times a key's turns their product of bytes into their score.
    pub(super) steps: [f32; N],
    /// That of each column's bytes, without a bias.
    pub(super) sums: [i32; N],
    /// The greatest squared length of a column, or NaN if any number is.
    squared_length: f32,
    /// The greatest variance of a number's error, as if the transform had kept the lengths.
    variance: f32,
}

pub(in crate::attention) type RoundedQueries = RoundedColumns<ROW_LANES>;

impl<const N: usize> Default for RoundedColumns<N> {
    fn default() -> Self {
        Self {
            words: Words::default(),
            steps: [0.0; N],
            sums: [0; N],
            squared_length: 0.0,
            variance: 0.0,
        }
    }
}

impl<const N: usize> RoundedColumns<N> {
    /// A line for each four channels.
    #[inline(always)]
    pub(in crate::attention) fn lines(&self) -> &[[u32; N]] {
        cast_slice(self.words.get()).as_chunks().0
    }

    /// The greatest variance that rounding adds to a product with one of `other`. Each one's errors are multiplied by the other's numbers.
    pub(super) fn variance_of_products<const M: usize>(&self, other: &RoundedColumns<M>) -> f32 {
        self.variance * other.squared_length + other.variance * self.squared_length
    }
}

pub(super) struct RoundedValues {
    words: Words,
    /// Those of each token's values, to the base 2.
    pub(super) log_steps: [f32; PAGE_TOKENS],
    pub(super) inverse_steps: [f32; PAGE_TOKENS],
    /// The least among the largest magnitudes of those tokens whose values are not all zero.
    pub(super) least_magnitude: f32,
}

impl Default for RoundedValues {
    fn default() -> Self {
        Self {
            words: Words::default(),
            log_steps: [0.0; _],
            inverse_steps: [0.0; _],
            least_magnitude: 0.0,
        }
    }
}

impl RoundedValues {
    /// `values` has a padded row for each token. It gives false if they have an extreme size, or NaN.
    pub(super) fn round(&mut self, target: Target, values: &[f32]) -> bool {
        target.run(RoundValues { values, out: self })
    }

    /// For each four tokens, a line with a word for each channel.
    #[inline(always)]
    pub(super) fn lines(&self) -> &[u32] {
        cast_slice(self.words.get())
    }
}

impl Block {
    pub(in crate::attention) fn round_queries(&mut self, operands: &Operands<'_>) {
        let target = operands.attention.target;
        let len = operands.padded_key_len();
        let queries = self.queries.get_mut();
        queries[self.rows.len() * len..].fill(0.0);
        with_scratch(2 * queries.len(), |scratch| {
            let (numbers, scratch) = scratch.split_at_mut(queries.len());
            transpose(target, queries, len, [ROW_LANES, len], numbers);
            target.run(RoundColumns {
                numbers,
                centre: &[],
                scratch,
                bias: 0,
                limits_pairs: target.pairs_bytes(),
                out: &mut self.rounded,
            });
        });
    }
}

/// Rounds `numbers[i] * factors[i]`, and gives it with `bias` added as byte `i` of each lane.
#[inline(always)]
fn round_to_words<S: Simd>(
    s: S,
    numbers: [S::F32; WORD_BYTES],
    factors: [S::F32; WORD_BYTES],
    bias: u8,
) -> S::Int {
    // With 128 added, no borrow reaches the bits between the byte and the rounder's own, which are known.
    let rounders = ROUNDER.to_bits() ^ (ROUNDER.to_bits() << 8);
    let mut words = s.splat_u32(rounders ^ u32::from_ne_bytes([bias ^ 128; WORD_BYTES]));
    for i in 0..WORD_BYTES {
        let rounded = s.mul_add(numbers[i], factors[i], s.splat(ROUNDER + 128.0));
        words = s.xor(words, s.shl_u32(s.as_int(rounded), 8 * i as u8));
    }
    words
}

/// Transforms and rounds queries or keys.
pub(super) struct RoundColumns<'a, const N: usize> {
    /// A line of `N` for each channel.
    pub(super) numbers: &'a [f32],
    pub(super) centre: &'a [f32],
    pub(super) scratch: &'a mut [f32],
    pub(super) bias: u8,
    /// Whether each even byte and the next must also add up to a byte, as [`Simd::dot_i8`] may demand.
    pub(super) limits_pairs: bool,
    pub(super) out: &'a mut RoundedColumns<N>,
}

impl<const N: usize> Kernel for RoundColumns<'_, N> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { numbers, centre, scratch, bias, limits_pairs, out } = self;
        let lines = scratch.as_chunks_mut::<N>().0;
        transform(s, numbers.as_chunks().0, centre, lines);
        let lengthening = (width(lines.len()) as f32).sqrt();
        let groups = lines.as_chunks::<WORD_BYTES>().0;
        let words = out.words.resize(groups.len() * N).as_chunks_mut::<N>().0;
        let mut squared_lengths = [0.0; N];
        for column in (0..N).step_by(S::LANES) {
            let mut largest = s.splat(LEAST_MAGNITUDE);
            let mut squares = s.splat(0.0);
            for group in groups {
                let [a, b, c, d] = load_column(s, group, column);
                let mut own = s.max(s.max(s.abs(a), s.abs(b)), s.max(s.abs(c), s.abs(d)));
                if limits_pairs {
                    own = s.max(own, s.max(s.abs(s.add(a, b)), s.abs(s.add(c, d))));
                }
                largest = s.max(own, largest);
                squares =
                    s.add(squares, s.mul_add(a, a, s.mul_add(b, b, s.mul_add(c, c, s.mul(d, d)))));
            }
            s.store(s.mul(squares, s.splat(lengthening.powi(-2))), &mut squared_lengths[column..]);
            s.store(
                s.mul(largest, s.splat((LARGEST_BYTE * lengthening).recip())),
                &mut out.steps[column..],
            );

            let factor = s.div(s.splat(LARGEST_BYTE), largest);
            let mut sums = s.splat_u32(0);
            for (group, words) in groups.iter().zip(&mut *words) {
                let rounded = round_to_words(s, load_column(s, group, column), [factor; _], bias);
                s.store_int(rounded, &mut words[column..]);
                if bias == 0 {
                    sums = s.dot_i8(s.splat_u8(1), rounded, sums);
                }
            }
            s.store_int(sums, &mut out.sums[column..]);
        }
        out.squared_length = largest_magnitude_or_nan(&squared_lengths);
        out.variance = largest_magnitude_or_nan(&out.steps).powi(2) / 12.0;
    }
}

#[inline(always)]
fn load_column<S: Simd, const N: usize>(
    s: S,
    lines: &[[f32; N]; WORD_BYTES],
    column: usize,
) -> [S::F32; WORD_BYTES] {
    let [a, b, c, d] = lines;
    [s.load(&a[column..]), s.load(&b[column..]), s.load(&c[column..]), s.load(&d[column..])]
}

struct RoundValues<'a> {
    /// A padded row for each token.
    values: &'a [f32],
    out: &'a mut RoundedValues,
}

impl Kernel for RoundValues<'_> {
    type Output = bool;
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> bool {
        let Self { values, out } = self;
        let len = values.len() / PAGE_TOKENS;
        let groups = values.chunks_exact(WORD_BYTES * len);
        let mut magnitudes = [0.0; PAGE_TOKENS];
        for (group, magnitudes) in groups.clone().zip(magnitudes.as_chunks_mut().0) {
            *magnitudes = largest_magnitudes_or_nan(s, group);
        }
        let is_in_range =
            |&own: &f32| (own == 0.0) | (VALUE_RANGE.recip()..=VALUE_RANGE).contains(&own);
        if !magnitudes.iter().fold(true, |all, own| all & is_in_range(own)) {
            return false;
        }
        // As integers, magnitudes keep their order, and zero less one is the greatest.
        let least =
            magnitudes.iter().fold(u32::MAX, |least, own| least.min(own.to_bits().wrapping_sub(1)));
        out.least_magnitude = f32::from_bits(least.min(VALUE_RANGE.to_bits()));

        for token in (0..PAGE_TOKENS).step_by(S::LANES) {
            let magnitude = s.max(s.load(&magnitudes[token..]), s.splat(VALUE_RANGE.recip()));
            let log_step = just_above_log2(s, s.mul(magnitude, s.splat(LARGEST_BYTE.recip())));
            s.store(log_step, &mut out.log_steps[token..]);
            s.store(exp_of(s, s.mul(log_step, s.splat(-LN_2))), &mut out.inverse_steps[token..]);
        }
        let lines = out.words.resize(values.len() / WORD_BYTES).chunks_exact_mut(len);
        for ((group, line), inverse_steps) in
            groups.zip(lines).zip(out.inverse_steps.as_chunks::<WORD_BYTES>().0)
        {
            for column in (0..len).step_by(S::LANES) {
                let [mut numbers, mut factors] = [[s.splat(0.0); WORD_BYTES]; 2];
                for token in 0..WORD_BYTES {
                    numbers[token] = s.load(&group[token * len + column..]);
                    factors[token] = s.splat(inverse_steps[token]);
                }
                s.store_int(round_to_words(s, numbers, factors, 0), &mut line[column..]);
            }
        }
        true
    }
}

/// Those of the four rows of `rows`.
#[inline(always)]
fn largest_magnitudes_or_nan<S: Simd>(s: S, rows: &[f32]) -> [f32; 4] {
    // As integers, magnitudes keep their order and NaN is the greatest.
    #[inline(always)]
    fn greater<S: Simd>(s: S, a: S::F32, b: S::F32) -> S::F32 {
        s.as_f32(s.max_i32(s.as_int(a), s.as_int(b)))
    }
    let len = rows.len() / 4;
    let mut largest = [s.splat(0.0); 4];
    for column in (0..len).step_by(S::LANES) {
        for row in 0..4 {
            largest[row] = greater(s, largest[row], s.abs(s.load(&rows[row * len + column..])));
        }
    }
    s.fold4(
        largest,
        #[inline(always)]
        |a, b| greater(s, a, b),
    )
}

/// The logarithm of a normal number, plus up to 0.02.
#[inline(always)]
fn just_above_log2<S: Simd>(s: S, x: S::F32) -> S::F32 {
    // The bits are the exponent plus the fraction `f`, and log2(1 + f) is within 0.008 of f + 0.3466 f (1 - f).
    const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
    let unit = s.splat(((1 << FRACTION_BITS) as f32).recip());
    let linear = s.mul_add(s.i32_to_f32(s.as_int(x)), unit, s.splat(0.008 - 127.0));
    let fraction =
        s.mul(s.i32_to_f32(s.and(s.as_int(x), s.splat_u32((1 << FRACTION_BITS) - 1))), unit);
    s.mul_add(s.mul(fraction, s.splat(0.3466)), s.sub(s.splat(1.0), fraction), linear)
}
