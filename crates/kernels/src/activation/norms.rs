//! Bringing one token's values to a standard size.

use packmat_simd::{Extras, Kernel, Simd, Target};

use crate::Error;
use crate::reduce::{self, Accumulation};

/// Divides `values` by `sqrt(their mean square + epsilon)` and multiplies them by `weights`. The
/// relative error is below 2e-7.
///
/// # Errors
///
/// It fails if the lengths differ.
pub fn rms_norm(
    target: Target,
    values: &mut [f32],
    weights: &[f32],
    epsilon: f32,
) -> Result<(), Error> {
    struct Normalize<'a>(&'a mut [f32], &'a [f32], f32);
    impl Kernel for Normalize<'_> {
        type Output = ();
        const EXTRAS: Extras = Extras::NOTHING;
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

/// Subtracts the mean of `values`, divides by `sqrt(their variance + epsilon)`, multiplies by `weights`
/// and adds `biases`. The error is below `4e-7 * (|weight| * max(1, |z|) + |bias|)`, where `z` is the
/// value after the division. That holds even if the mean is far larger than the spread, as long as
/// the values are below 1e37 and their variance plus `epsilon` is above 1e-70.
///
/// # Errors
///
/// It fails if the lengths differ.
pub fn layer_norm(
    target: Target,
    values: &mut [f32],
    weights: &[f32],
    biases: &[f32],
    epsilon: f32,
) -> Result<(), Error> {
    Error::check_length("the weights", values.len(), weights.len())?;
    Error::check_length("the biases", values.len(), biases.len())?;
    let len = values.len() as f64;
    let mean = reduce::sum(target, &*values, Accumulation::F64) / len;
    target.run(Centre { values, mean });
    let variance = reduce::sum_of_squares(target, &*values, Accumulation::F64) / len;
    let factor = (variance + f64::from(epsilon)).sqrt().recip() as f32;
    target.run(Stretch { values, factor, weights, biases });
    Ok(())
}

struct Centre<'a> {
    values: &'a mut [f32],
    mean: f64,
}

impl Kernel for Centre<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        // In two parts, since one f32 may miss the mean by as much as the values differ.
        let most = self.mean as f32;
        let rest = (self.mean - f64::from(most)) as f32;
        for value in self.values {
            *value = *value - most - rest;
        }
    }
}

struct Stretch<'a> {
    values: &'a mut [f32],
    factor: f32,
    weights: &'a [f32],
    biases: &'a [f32],
}

impl Kernel for Stretch<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        for ((value, weight), bias) in self.values.iter_mut().zip(self.weights).zip(self.biases) {
            *value = *value * self.factor * weight + bias;
        }
    }
}
