//! The sum of bf16 values in f64, without an instruction that widens floats.
//!
//! Put a bf16's sign at the top of an f64, and its other 15 bits three places below that. The result
//! is exactly the value times 2^-896, since only the bias of the exponent differs, and that holds for
//! zeros and subnormals too. So integer instructions can do the widening, and the sum is scaled once.
//! Infinity and NaN would come out finite, so they are watched for.

use packmat_simd::{Extras, Kernel, MAX_LANES, Simd, Target};

/// The bias of f64's exponent, less that of bf16's.
const BIAS_GAP: i32 = 1023 - 127;
/// How far a signed 16-bit word moves up, to where it belongs in the upper word of an f64.
const SHIFT: u32 = 13;
/// Clears the three copies of the sign that this leaves below the first.
const WITHOUT_COPIES: u32 = 0x8FFF_FFFF;
/// The lowest bit of both exponents in a lane. Adding it flips a sign only beside an exponent of all ones.
const EXPONENT_UNITS: u32 = 0x0080_0080;
const SIGNS: u32 = 0x8000_8000;
/// The vectors of one step, each with two sums of its own.
const WAYS: usize = 2;

/// There is none if a value is not finite, or on vectors below 512 bits, where this way is no faster.
pub(super) fn of_finite(target: Target, bytes: &[u8]) -> Option<f64> {
    target.run(Bf16Sum(bytes))
}

struct Bf16Sum<'a>(&'a [u8]);

impl Kernel for Bf16Sum<'_> {
    type Output = Option<f64>;
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Option<f64> {
        if const { S::LANES < MAX_LANES } {
            return None;
        }
        let (steps, rest) = self.0.as_chunks();
        let mut totals = Totals::<S> { sums: [[s.splat_f64(0.0); 2]; WAYS], flips: s.splat_u32(0) };
        for step in steps {
            totals.add(s, step);
        }
        if !rest.is_empty() {
            let mut padded = [0; _];
            padded[..rest.len()].copy_from_slice(rest);
            totals.add(s, &padded);
        }
        totals.finish(s)
    }
}

struct Totals<S: Simd> {
    /// Of the lower and of the upper value in each lane.
    sums: [[S::F64; 2]; WAYS],
    /// The bits that adding [`EXPONENT_UNITS`] has ever flipped.
    flips: S::Int,
}

impl<S: Simd> Totals<S> {
    #[inline(always)]
    fn add(&mut self, s: S, step: &[u8; WAYS * size_of::<[u32; MAX_LANES]>()]) {
        for way in 0..WAYS {
            let pairs = s.load_int(&step[way * size_of::<S::Int>()..]);
            let raised = s.add_i32(pairs, s.splat_u32(EXPONENT_UNITS));
            self.flips = s.or(self.flips, s.xor(pairs, raised));
            for half in 0..2 {
                // One product picks a half, extends its sign and shifts it.
                let factors = s.splat_u32(1 << SHIFT << (16 * half));
                let shifted = s.dot_i16(pairs, factors, s.splat_u32(0));
                let upper_words = s.as_f32(s.and(shifted, s.splat_u32(WITHOUT_COPIES)));
                let wide = bytemuck::cast(s.zip(s.splat(0.0), upper_words));
                self.sums[way][half] = s.add_f64(self.sums[way][half], wide);
            }
        }
    }

    #[inline(always)]
    fn finish(self, s: S) -> Option<f64> {
        let mut total = s.splat_f64(0.0);
        for [lower, upper] in self.sums {
            total = s.add_f64(total, s.add_f64(lower, upper));
        }
        let mut flips = [0u32; MAX_LANES];
        s.store_int(self.flips, &mut flips);
        let is_finite = flips.iter().fold(0, |all, lane| all | lane) & SIGNS == 0;
        is_finite.then_some(s.sum_f64(total) * 2f64.powi(BIAS_GAP))
    }
}
