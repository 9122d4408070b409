//! Sums and dot products over any codecs, and the driver for writing other reductions.
//!
//! An operand is a [`Stream`], or a slice of f32, f16 or bf16.

mod bf16_sum;
mod driver;
mod sums;

use driver::drive;
pub use driver::{Reduction, reduce, reduce_pairs};
use packmat_codecs::vector::Order;
use packmat_codecs::{Codec, Stream};
pub use packmat_simd::Simd;
use packmat_simd::Target;
use sums::{Compensated, Narrow, Products, Squares, Term, Values, Wide};

use crate::Error;

/// How terms are added. In the bounds, `n` is their number and `S` the sum of their magnitudes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Accumulation {
    /// In f64, where products are exact. The error is at most `n * 2^-53 * S`. It takes two to
    /// three times as long as [`F32`](Self::F32).
    #[default]
    F64,
    /// In f32, with each rounding error caught and added up in turn, twice over. The error is at
    /// most `(n * 2^-24)^3 * S`, plus f64's. It is the slowest, and a product must not leave the
    /// range of f32.
    Compensated,
    /// In plain f32. The error is at most `n * 2^-24 * S`, so sums that cancel lose every digit.
    F32,
}

/// The sum of the values.
pub fn sum<'a>(target: Target, values: impl Into<Stream<'a>>, accumulation: Accumulation) -> f64 {
    sum_of_stream(target, values.into(), accumulation)
}

/// The sum of the values' squares.
pub fn sum_of_squares<'a>(
    target: Target,
    values: impl Into<Stream<'a>>,
    accumulation: Accumulation,
) -> f64 {
    total_of_one::<Squares>(target, values.into(), accumulation, 2)
}

/// The sum of the products of two runs of the same length.
///
/// # Errors
///
/// It fails if the lengths differ.
pub fn dot<'a>(
    target: Target,
    a: impl Into<Stream<'a>>,
    b: impl Into<Stream<'a>>,
    accumulation: Accumulation,
) -> Result<f64, Error> {
    dot_of_streams(target, a.into(), b.into(), accumulation)
}

/// Zen 4 widens to f64 a third faster on 256 bits. Zen 5 does on 512.
fn for_f64(target: Target) -> Target {
    target.without_split_vectors()
}

// These are not generic over the caller's operands, so that they are compiled once, here.

fn sum_of_stream(target: Target, values: Stream<'_>, accumulation: Accumulation) -> f64 {
    if accumulation == Accumulation::F64
        && let Some(bytes) = values.plain_bytes(Codec::Bf16)
        && let Some(total) = bf16_sum::of_finite(for_f64(target), bytes)
    {
        return total;
    }
    total_of_one::<Values>(target, values, accumulation, 1)
}

#[inline(never)]
fn total_of_one<T: Term>(
    target: Target,
    values: Stream<'_>,
    accumulation: Accumulation,
    power: i32,
) -> f64 {
    let unscaled = [values.with_scale(1.0)];
    let (total, gain) = match accumulation {
        Accumulation::F64 => drive(for_f64(target), unscaled, Order::Any, &Wide::<T>::new()),
        Accumulation::Compensated => {
            drive(target, unscaled, Order::Any, &Compensated(T::default()))
        }
        Accumulation::F32 => drive(target, unscaled, Order::Any, &Narrow(T::default())),
    };
    total * (f64::from(values.scale()) / f64::from(gain)).powi(power)
}

fn dot_of_streams(
    target: Target,
    a: Stream<'_>,
    b: Stream<'_>,
    accumulation: Accumulation,
) -> Result<f64, Error> {
    let scale = f64::from(a.scale()) * f64::from(b.scale());
    let a = a.with_scale(1.0);
    let b = b.with_scale(1.0);
    let total = match accumulation {
        Accumulation::F64 => reduce_pairs(for_f64(target), a, b, &Wide::<Products>::new()),
        Accumulation::Compensated => reduce_pairs(target, a, b, &Compensated(Products)),
        Accumulation::F32 => reduce_pairs(target, a, b, &Narrow(Products)),
    };
    Ok(total? * scale)
}
