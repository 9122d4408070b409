//! The exponential and its relatives, on vectors.
//!
//! Each step of a polynomial waits for the one before. Where that sets the pace, a function takes
//! several vectors, and makes each step for all of them.

use std::f32::consts::{LN_2, LOG2_E};

use packmat_simd::{ROUNDER, Simd};

/// Splits e^x into a power `n` of two and `e^r - 1` for the rest. `|x|` is at most 104.
#[inline(always)]
fn split_exp<S: Simd>(s: S, x: S::F32) -> (S::F32, S::F32) {
    // ln 2 in two parts. The first has so few bits that its product with `n` is exact.
    const PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let n = s.sub(s.mul_add(x, s.splat(LOG2_E), s.splat(ROUNDER)), s.splat(ROUNDER));
    let r = s.mul_add(n, s.splat(-PARTS[1]), s.mul_add(n, s.splat(-PARTS[0]), x));
    let mut series = s.splat(1.0 / 720.0);
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0] {
        series = s.mul_add(series, r, s.splat(1.0 / factorial));
    }
    (n, s.mul(series, r))
}

/// 2^n, for an integer from -126 to 127. It is 0 for -127.
#[inline(always)]
fn power_of_two<S: Simd>(s: S, n: S::F32) -> S::F32 {
    s.as_f32(s.shl_u32(s.as_int(s.add(n, s.splat(ROUNDER + 127.0))), 23))
}

#[inline(always)]
fn clamp<S: Simd>(s: S, x: S::F32, limit: f32) -> S::F32 {
    s.max(s.splat(-limit), s.min(s.splat(limit), x))
}

#[inline(always)]
pub(crate) fn exp_of<S: Simd>(s: S, x: S::F32) -> S::F32 {
    let (n, rest) = split_exp(s, clamp(s, x, 104.0));
    // In two steps, so that subnormal and infinite results come out right.
    let half = s.sub(s.mul_add(n, s.splat(0.5), s.splat(ROUNDER)), s.splat(ROUNDER));
    let first = power_of_two(s, half);
    s.mul(s.mul_add(rest, first, first), power_of_two(s, s.sub(n, half)))
}

#[inline(always)]
pub(crate) fn tanh_of<S: Simd>(s: S, x: S::F32) -> S::F32 {
    let (n, rest) = split_exp(s, clamp(s, s.add(x, x), 20.0));
    let power = power_of_two(s, n);
    let exp_minus_one = s.mul_add(rest, power, s.sub(power, s.splat(1.0)));
    s.div(exp_minus_one, s.add(exp_minus_one, s.splat(2.0)))
}

/// `numerator * sigmoid(x)`.
#[inline(always)]
pub(crate) fn gated<S: Simd>(s: S, numerator: S::F32, x: S::F32) -> S::F32 {
    // Minus infinity over infinity would be NaN, not 0.
    s.div(
        s.max(s.splat(f32::MIN), numerator),
        s.add(s.splat(1.0), exp_of(s, s.sub(s.splat(0.0), x))),
    )
}

/// 2^x for an `x` of at most 0, which takes less care than [`exp_of`]. It is 0 below -126.5.
#[inline(always)]
pub(crate) fn exp2_of_negative<S: Simd, const N: usize>(s: S, x: [S::F32; N]) -> [S::F32; N] {
    /// Taylor's series, from the constant on.
    const SERIES: [f32; 7] = {
        let mut series = [1.0; 7];
        let mut power = 1;
        while power < series.len() {
            series[power] = series[power - 1] * LN_2 / power as f32;
            power += 1;
        }
        series
    };
    let mut powers = x;
    let mut rests = x;
    for i in 0..N {
        let x = s.max(s.splat(-127.0), x[i]);
        let exponent = s.add(x, s.splat(ROUNDER + 127.0));
        rests[i] = s.sub(x, s.sub(exponent, s.splat(ROUNDER + 127.0)));
        powers[i] = s.as_f32(s.shl_u32(s.as_int(exponent), 23));
    }
    let factors = polynomial(s, &SERIES, rests);
    for i in 0..N {
        powers[i] = s.mul(powers[i], factors[i]);
    }
    powers
}

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(
    s: S,
    coefficients: &[f32; 7],
    x: [S::F32; N],
) -> [S::F32; N] {
    let [lower @ .., highest] = *coefficients;
    let mut sums = [s.splat(highest); N];
    for power in (0..lower.len()).rev() {
        for i in 0..N {
            sums[i] = s.mul_add(sums[i], x[i], s.splat(lower[power]));
        }
    }
    sums
}

#[inline(always)]
pub(super) fn gelu_by_tanh<S: Simd>(s: S, x: S::F32) -> S::F32 {
    const TWICE_ROOT_2_OVER_PI: f32 = 1.595_769_2;
    let slope = s.mul_add(
        s.mul(x, x),
        s.splat(TWICE_ROOT_2_OVER_PI * 0.044_715),
        s.splat(TWICE_ROOT_2_OVER_PI),
    );
    gated(s, x, s.mul(x, slope))
}

/// `x * Φ(x)` is `max(x, 0) - |x| * Φ(-|x|)`, and the logarithm of that tail is nearly a parabola. So
/// this takes a short polynomial, and no division.
#[inline(always)]
pub(super) fn gelu_by_erf<S: Simd, const N: usize>(s: S, mut x: [S::F32; N]) -> [S::F32; N] {
    /// log2 Φ(-t), fitted for the least worst error of the result.
    const LOG_OF_TAIL: [f32; 7] = [
        -1.0,
        -1.151_126,
        -0.459_022_22,
        -0.053_049_967,
        0.007_829_381,
        -6.872_208e-4,
        2.307_184_5e-5,
    ];
    /// Here the tail has become 0, and the polynomial has not yet turned back.
    const FARTHEST: f32 = 16.0;
    let mut distances = x;
    for i in 0..N {
        distances[i] = s.min(s.splat(FARTHEST), s.abs(x[i]));
    }
    let tails = exp2_of_negative(s, polynomial(s, &LOG_OF_TAIL, distances));
    for i in 0..N {
        x[i] = s.sub(s.max(s.splat(0.0), x[i]), s.mul(distances[i], tails[i]));
    }
    x
}
