//! Rounding real numbers to integers. A *segment* of values shares one step.

use packmat_simd::{ROUNDER, Simd};

use crate::families::bytes::{LARGEST_BYTE, PAIR_FACTOR};

/// A little below `i16::MAX`, which leaves room for rounding.
const NORM: f32 = 32_700.0;
/// A sum of squares in this range has neither overflowed nor lost much to underflow.
const RELIABLE_SQUARES: std::ops::Range<f32> = 1e-30..1e30;

/// How a segment's step is chosen.
#[derive(Clone, Copy)]
pub(super) enum Rounding {
    /// For 16 bits: the integers get a Euclidean norm of 15 bits. Then a dot product of two
    /// segments fits in 30, and the relative error is the same whatever their distribution.
    ByNorm,
    /// The largest magnitude becomes this.
    ByLargest(f32),
}

impl Rounding {
    /// Takes `values` into a running measure of their size, lane by lane. That starts at 0.
    #[inline(always)]
    pub(super) fn measure<S: Simd>(self, s: S, so_far: S::F32, values: S::F32) -> S::F32 {
        match self {
            Self::ByNorm => s.mul_add(values, values, so_far),
            Self::ByLargest(_) => self.merge(s, so_far, s.abs(values)),
        }
    }

    /// The same for the sums of pairs of values, which must fit a byte too.
    #[inline(always)]
    pub(super) fn measure_pairs<S: Simd>(self, s: S, so_far: S::F32, sums: S::F32) -> S::F32 {
        self.measure(s, so_far, s.mul(sums, s.splat(PAIR_FACTOR)))
    }

    /// The measure of two runs together.
    #[inline(always)]
    pub(super) fn merge<S: Simd>(self, s: S, a: S::F32, b: S::F32) -> S::F32 {
        match self {
            Self::ByNorm => s.add(a, b),
            // As integers, magnitudes keep their order and NaN is the greatest.
            Self::ByLargest(_) => s.as_f32(s.max_i32(s.as_int(a), s.as_int(b))),
        }
    }

    /// The step for a measure. It is not finite if a value was not.
    #[inline(always)]
    pub(super) fn step(self, measure: f32) -> f32 {
        let at_least = |x: f32, least: f32| if x < least { least } else { x };
        match self {
            Self::ByNorm => at_least(measure, RELIABLE_SQUARES.start).sqrt() * NORM.recip(),
            Self::ByLargest(largest) => at_least(measure * largest.recip(), f32::MIN_POSITIVE),
        }
    }

    /// Whether [`step`](Self::step) suits this measure. If not, see [`extreme_step`].
    #[inline(always)]
    pub(super) fn is_reliable(self, measure: f32) -> bool {
        match self {
            Self::ByNorm => RELIABLE_SQUARES.contains(&measure),
            Self::ByLargest(_) => true,
        }
    }

    /// How much energy one value of an input may have, as a share of that of the ordinary ones, before
    /// it counts as an outlier. `segment` values share a step.
    ///
    /// The shares keep the error near two thirds of the precision's bound if that value meets only
    /// zeros. It then coarsens its segment and adds nothing to the result. They are capped because
    /// a large value also magnifies the rounding error of the weights that it meets.
    pub(super) fn outlier_share(self, segment: usize) -> f32 {
        let (share_times_segment, cap) = match self {
            Self::ByNorm => (1536.0, 16.0),
            Self::ByLargest(..=LARGEST_BYTE) => (25.0, 0.5),
            // An error of 5e-4: steps of `value / largest` add a twelfth of their square.
            Self::ByLargest(largest) => (12.0 * (5e-4 * largest).powi(2), 16.0),
        };
        (share_times_segment / segment as f32).min(cap)
    }
}

/// [`Rounding::ByNorm`]'s step for values whose squares f32 cannot hold.
#[cold]
pub(super) fn extreme_step(values: &[f32]) -> f32 {
    let squares: f64 = values.iter().map(|&x| f64::from(x).powi(2)).sum();
    ((squares.sqrt() / f64::from(NORM)) as f32).clamp(f32::MIN_POSITIVE, f32::INFINITY)
}

/// The integer nearest to `values * gain`, plus `bias`, in the low 16 bits of each lane.
#[inline(always)]
pub(super) fn round<S: Simd>(s: S, values: S::F32, gain: S::F32, bias: u8) -> S::Int {
    s.as_int(s.mul_add(values, gain, s.splat(ROUNDER + f32::from(bias))))
}
