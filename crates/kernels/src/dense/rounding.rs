//! Rounding operands to 16 bits for the fast mode, so that no sum of products can overflow.

use packmat_simd::{ROUNDER, Simd};

/// A little below `i16::MAX`, which leaves room for rounding.
const LIMIT: f32 = 32_700.0;

#[derive(Clone, Copy, Default)]
pub(super) struct Scale {
    /// What to multiply values by.
    pub(super) gain: f32,
    /// What to multiply their sums by afterwards. It is NaN if a value is not finite.
    pub(super) unit: f32,
}

/// Rounds two vectors of `values * gain` to i16, and pairs them lane by lane.
#[inline(always)]
pub(super) fn pack_pairs<S: Simd>(s: S, values: &[f32], gain: f32) -> S::F32 {
    let low = s.as_int(s.mul_add(s.load(values), s.splat(gain), s.splat(ROUNDER)));
    let high = s.as_int(s.mul_add(s.load(&values[S::LANES..]), s.splat(gain), s.splat(ROUNDER)));
    s.as_f32(s.or(s.and(low, s.splat_u32(0xFFFF)), s.shl_u32(high, 16)))
}

/// Folds `values` into four vectors, to hide the latency of `step`. Zeros pad the end.
#[inline(always)]
fn fold<S: Simd>(s: S, values: &[f32], step: impl Fn(S::F32, S::F32) -> S::F32) -> [S::F32; 4] {
    let mut folded = [s.splat(0.0); 4];
    let blocks = values.chunks_exact(4 * S::LANES);
    for rest in blocks.remainder().chunks(S::LANES) {
        folded[0] = step(folded[0], s.load_padded(rest, 0.0));
    }
    for block in blocks {
        for v in 0..4 {
            folded[v] = step(folded[v], s.load(&block[v * S::LANES..]));
        }
    }
    folded
}

#[inline(always)]
fn sum<S: Simd>(s: S, [a, b, c, d]: [S::F32; 4]) -> f32 {
    s.sum(s.add(s.add(a, b), s.add(c, d)))
}

#[inline(always)]
fn with_unit(unit: f32) -> Scale {
    let unit = if unit.is_finite() { unit.max(f32::MIN_POSITIVE) } else { f32::NAN };
    Scale { gain: unit.recip(), unit }
}

/// A scale under which any `terms` of the values, times weights up to `weight`, add up in an i32.
#[inline(always)]
pub(super) fn scale_by_sums<S: Simd>(s: S, values: &[f32], terms: usize, weight: u32) -> Scale {
    let [a, b, c, d] = fold(
        s,
        values,
        #[inline(always)]
        |largest, x| s.max(s.abs(x), largest),
    );
    let largest = s.extremes(a, s.max(s.max(a, b), s.max(c, d)))[1];
    let Scale { gain, unit } = with_unit(largest / LIMIT);
    let total = sum(
        s,
        fold(
            s,
            values,
            #[inline(always)]
            |sum, x| s.mul_add(s.abs(x), s.splat(gain), sum),
        ),
    );
    // For any level, a sum of some magnitudes is at most that level for each, plus all that
    // exceeds it anywhere.
    let level = 3.0 * total / values.len() as f32;
    let above = fold(
        s,
        values,
        #[inline(always)]
        |sum, x| {
            s.add(sum, s.max(s.splat(0.0), s.mul_add(s.abs(x), s.splat(gain), s.splat(-level))))
        },
    );
    let bound = (terms as f32 * level + sum(s, above)).min(terms as f32 * LIMIT).min(total);
    let budget = (i32::MAX as u32 / weight) as f32 * 0.99 - terms as f32;
    with_unit(if total.is_nan() { total } else { unit * (bound / budget).max(1.0) })
}

/// A scale that gives the values a Euclidean norm of 15 bits. Then a dot product of two such runs
/// fits in 30, and the relative error is the same whatever their distribution.
#[inline(always)]
pub(super) fn scale_by_norm<S: Simd>(s: S, values: &[f32]) -> Scale {
    let squares = sum(
        s,
        fold(
            s,
            values,
            #[inline(always)]
            |sum, x| s.mul_add(x, x, sum),
        ),
    );
    with_unit(if (1e-30..1e30).contains(&squares) {
        squares.sqrt() / LIMIT
    } else {
        extreme_unit(values)
    })
}

#[cold]
fn extreme_unit(values: &[f32]) -> f32 {
    (values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt() / f64::from(LIMIT)) as f32
}
