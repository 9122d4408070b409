//! Fixed point: integers with an agreed place for the binary point.

use std::fmt;
use std::marker::PhantomData;

use crate::Error;

mod sealed {
    #[allow(unreachable_pub, reason = "nameable only here, which seals `FixedInt`")]
    pub trait Sealed {}
}

/// `i16` or `i32`.
pub trait FixedInt: bytemuck::Pod + Into<i32> + Send + Sync + sealed::Sealed {
    /// The nearest value of this type.
    fn saturate(value: i32) -> Self;
}

impl sealed::Sealed for i16 {}
impl sealed::Sealed for i32 {}

impl FixedInt for i16 {
    #[inline(always)]
    fn saturate(value: i32) -> Self {
        value.clamp(Self::MIN.into(), Self::MAX.into()) as Self
    }
}

impl FixedInt for i32 {
    #[inline(always)]
    fn saturate(value: i32) -> Self {
        value
    }
}

/// A fixed-point format: with `E` exponent bits, the integers `T` span the range `[-2^E, 2^E)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fixed<T> {
    exponent_bits: u8,
    integer: PhantomData<T>,
}

impl<T: FixedInt> Fixed<T> {
    const BITS: u32 = 8 * size_of::<T>() as u32;

    /// A format with up to 15 exponent bits for `i16`, or 31 for `i32`.
    ///
    /// # Errors
    ///
    /// It fails with more than those.
    pub fn new(exponent_bits: u32) -> Result<Self, Error> {
        if exponent_bits >= Self::BITS {
            return Err(Error::ExponentBits { bits: Self::BITS, exponent_bits });
        }
        Ok(Self { exponent_bits: exponent_bits as u8, integer: PhantomData })
    }

    /// The bits before the binary point, without the sign.
    pub fn exponent_bits(self) -> u32 {
        self.exponent_bits.into()
    }

    /// The bits after the binary point.
    #[inline(always)]
    pub fn mantissa_bits(self) -> u32 {
        Self::BITS - 1 - u32::from(self.exponent_bits)
    }

    /// The nearest integer, with ties away from zero. It saturates, and NaN gives 0.
    #[inline(always)]
    pub fn encode(self, value: f32) -> T {
        // Exact in f64, so truncation rounds as `round` would, without a library call.
        let scaled = f64::from(value) * f64::from(1u32 << self.mantissa_bits());
        T::saturate((scaled + 0.5f64.copysign(scaled)) as i32)
    }

    /// The value of an integer.
    #[inline(always)]
    pub fn decode(self, raw: T) -> f32 {
        raw.into() as f32 / (1u32 << self.mantissa_bits()) as f32
    }
}

impl Fixed<i16> {
    /// The format that holds a product of this format and `other` exactly.
    pub fn product(self, other: Self) -> Fixed<i32> {
        Fixed { exponent_bits: self.exponent_bits + other.exponent_bits + 1, integer: PhantomData }
    }
}

impl<T: FixedInt> fmt::Display for Fixed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("fixed{}:{}", Self::BITS, self.exponent_bits))
    }
}
