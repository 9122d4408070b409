//! Activations and the other steps between products. All work in place, and NaN stays NaN.
//!
//! The bounds are against f64, on every target; the tests measure them.

use std::f32::consts::LOG2_E;

use packmat_simd::{Extras, Kernel, ROUNDER, Simd, Target};

use crate::Error;
use crate::reduce::{self, Accumulation};

/// Splits e^x into a power `n` of two and `e^r - 1` for the rest. `|x|` is at most 104.
#[inline(always)]
fn split_exp<S: Simd>(s: S, x: S::F32) -> (S::F32, S::F32) {
    // ln 2 in two parts. The first has so few bits that its product with `n` is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let n = s.sub(s.mul_add(x, s.splat(LOG2_E), s.splat(ROUNDER)), s.splat(ROUNDER));
    let r = s.mul_add(n, s.splat(-LN_2[1]), s.mul_add(n, s.splat(-LN_2[0]), x));
    let mut series = s.splat(1.0 / 720.0);
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0] {
        series = s.mul_add(series, r, s.splat(1.0 / factorial));
    }
    (n, s.mul(series, r))
}

/// 2^n, for an integer from -126 to 127.
#[inline(always)]
fn power_of_two<S: Simd>(s: S, n: S::F32) -> S::F32 {
    s.as_f32(s.shl_u32(s.as_int(s.add(n, s.splat(ROUNDER + 127.0))), 23))
}

#[inline(always)]
fn clamp<S: Simd>(s: S, x: S::F32, limit: f32) -> S::F32 {
    s.max(s.splat(-limit), s.min(s.splat(limit), x))
}

#[inline(always)]
fn exp_of<S: Simd>(s: S, x: S::F32) -> S::F32 {
    let (n, rest) = split_exp(s, clamp(s, x, 104.0));
    // In two steps, so that subnormal and infinite results come out right.
    let half = s.sub(s.mul_add(n, s.splat(0.5), s.splat(ROUNDER)), s.splat(ROUNDER));
    let first = power_of_two(s, half);
    s.mul(s.mul_add(rest, first, first), power_of_two(s, s.sub(n, half)))
}

#[inline(always)]
fn tanh_of<S: Simd>(s: S, x: S::F32) -> S::F32 {
    let (n, rest) = split_exp(s, clamp(s, s.add(x, x), 20.0));
    let power = power_of_two(s, n);
    let exp_minus_one = s.mul_add(rest, power, s.sub(power, s.splat(1.0)));
    s.div(exp_minus_one, s.add(exp_minus_one, s.splat(2.0)))
}

/// `numerator * sigmoid(x)`.
#[inline(always)]
fn gated<S: Simd>(s: S, numerator: S::F32, x: S::F32) -> S::F32 {
    // Minus infinity over infinity would be NaN, not 0.
    s.div(
        s.max(s.splat(f32::MIN), numerator),
        s.add(s.splat(1.0), exp_of(s, s.sub(s.splat(0.0), x))),
    )
}

#[inline(always)]
fn map<S: Simd>(s: S, values: &mut [f32], f: impl Fn(S::F32) -> S::F32) {
    let mut vectors = values.chunks_exact_mut(S::LANES);
    for vector in &mut vectors {
        s.store(f(s.load(vector)), vector);
    }
    let rest = vectors.into_remainder();
    if !rest.is_empty() {
        s.store_partial(f(s.load_padded(rest, 0.0)), rest);
    }
}

macro_rules! elementwise {
    ($($(#[$doc:meta])+ $name:ident: |$s:ident, $x:ident| $body:expr;)+) => {$(
        $(#[$doc])+
        pub fn $name(target: Target, values: &mut [f32]) {
            struct Map<'a>(&'a mut [f32]);
            impl Kernel for Map<'_> {
                type Output = ();
                const EXTRAS: Extras = Extras::Nothing;
                #[inline(always)]
                fn run<S: Simd>(self, $s: S) {
                    map($s, self.0, #[inline(always)] |$x| $body);
                }
            }
            target.run(Map(values));
        }
    )+};
}

elementwise! {
    /// e^x. The relative error is below 4e-7 wherever the result is a normal number.
    exp: |s, x| exp_of(s, x);
    /// The hyperbolic tangent. The absolute error is below 3e-7.
    tanh: |s, x| tanh_of(s, x);
    /// `1 / (1 + e^-x)`. The absolute error is below 2e-7.
    sigmoid: |s, x| gated(s, s.splat(1.0), x);
    /// `x * sigmoid(x)`. The error is below `3e-7 * max(1, |x|)`.
    silu: |s, x| gated(s, x, x);
    /// GELU in its tanh form, as Gemma and GPT-2 use it. The error is below `3e-7 * max(1, |x|)`.
    gelu: |s, x| {
        const TWICE_ROOT_2_OVER_PI: f32 = 1.595_769_2;
        let slope = s.mul_add(s.mul(x, x), s.splat(TWICE_ROOT_2_OVER_PI * 0.044_715), s.splat(TWICE_ROOT_2_OVER_PI));
        gated(s, x, s.mul(x, slope))
    };
}

/// Turns logits into probabilities; minus infinity gives 0. The absolute error is below 4e-7.
pub fn softmax(target: Target, values: &mut [f32]) {
    struct Softmax<'a>(&'a mut [f32]);
    impl Kernel for Softmax<'_> {
        type Output = ();
        const EXTRAS: Extras = Extras::Nothing;
        #[inline(always)]
        fn run<S: Simd>(self, s: S) {
            let mut largest = s.splat(f32::NEG_INFINITY);
            for vector in self.0.chunks(S::LANES) {
                largest = s.max(s.load_padded(vector, f32::NEG_INFINITY), largest);
            }
            let (largest, mut sum) = (s.splat(s.extremes(largest, largest)[1]), s.splat_f64(0.0));
            map(
                s,
                self.0,
                #[inline(always)]
                |x| exp_of(s, s.sub(x, largest)),
            );
            for vector in self.0.chunks(S::LANES) {
                sum = s.add_f64(sum, s.widen(s.load_padded(vector, 0.0)));
            }
            let share = s.splat(s.sum_f64(sum).recip() as f32);
            map(
                s,
                self.0,
                #[inline(always)]
                |x| s.mul(x, share),
            );
        }
    }
    target.run(Softmax(values));
}

/// Divides `values` by `sqrt(their mean square + epsilon)` and multiplies them by `weights`. The
/// relative error is below 2e-7.
pub fn rms_norm(
    target: Target,
    values: &mut [f32],
    weights: &[f32],
    epsilon: f32,
) -> Result<(), Error> {
    struct Normalize<'a>(&'a mut [f32], &'a [f32], f32);
    impl Kernel for Normalize<'_> {
        type Output = ();
        const EXTRAS: Extras = Extras::Nothing;
        #[inline(always)]
        fn run<S: Simd>(self, _: S) {
            for (value, weight) in self.0.iter_mut().zip(self.1) {
                *value = *value * self.2 * weight;
            }
        }
    }
    Error::check_length("the weights", values.len(), weights.len())?;
    let mean_square =
        reduce::sum_of_squares(target, &*values, Accumulation::F64) / values.len() as f64;
    target.run(Normalize(
        values,
        weights,
        (mean_square + f64::from(epsilon)).sqrt().recip() as f32,
    ));
    Ok(())
}

/// `values += factor * addends`, with the product and the sum each rounded once.
pub fn scaled_add(
    target: Target,
    values: &mut [f32],
    factor: f32,
    addends: &[f32],
) -> Result<(), Error> {
    struct ScaledAdd<'a>(&'a mut [f32], f32, &'a [f32]);
    impl Kernel for ScaledAdd<'_> {
        type Output = ();
        const EXTRAS: Extras = Extras::Nothing;
        #[inline(always)]
        fn run<S: Simd>(self, _: S) {
            for (value, addend) in self.0.iter_mut().zip(self.2) {
                *value += self.1 * addend;
            }
        }
    }
    Error::check_length("the addends", values.len(), addends.len())?;
    target.run(ScaledAdd(values, factor, addends));
    Ok(())
}

/// One step of a gated recurrent unit, as Lyra arranges it.
///
/// `recurrent` and `input` are the results of its two products. Each holds three runs as long as
/// `state`: reset, update and cell. With `r` and `u` the sigmoids of the first two runs' sums and
/// `t = tanh(input_cell + r * recurrent_cell)`, the state becomes `t + u * (state - t)`.
pub fn gru_step(
    target: Target,
    state: &mut [f32],
    recurrent: &[f32],
    input: &[f32],
) -> Result<(), Error> {
    struct Step<'a>(&'a mut [f32], [&'a [f32]; 2]);
    impl Kernel for Step<'_> {
        type Output = ();
        const EXTRAS: Extras = Extras::Nothing;
        #[inline(always)]
        fn run<S: Simd>(self, s: S) {
            let (len, one) = (self.0.len(), s.splat(1.0));
            for (index, state) in self.0.chunks_mut(S::LANES).enumerate() {
                let mut gates = [[one; 3]; 2];
                for (gates, values) in gates.iter_mut().zip(self.1) {
                    for run in 0..3 {
                        gates[run] = s.load_padded(&values[run * len + index * S::LANES..], 0.0);
                    }
                }
                let [recurrent, input] = gates;
                let reset_cell = gated(s, recurrent[2], s.add(recurrent[0], input[0]));
                let candidate = tanh_of(s, s.add(input[2], reset_cell));
                let kept = gated(
                    s,
                    s.sub(s.load_padded(state, 0.0), candidate),
                    s.add(recurrent[1], input[1]),
                );
                s.store_partial(s.add(candidate, kept), state);
            }
        }
    }
    Error::check_length("the recurrent product", 3 * state.len(), recurrent.len())?;
    Error::check_length("the input product", 3 * state.len(), input.len())?;
    target.run(Step(state, [recurrent, input]));
    Ok(())
}
