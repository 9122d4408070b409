//! Making up for the bias and the shift of a codec's integers.
//!
//! A weight is `(integer - bias) * step - shift`. Bias and shift are the same throughout a group, so
//! their part of a product needs only the sum of the inputs that meet the group. Those sums are
//! taken once per call, for a frame that starts at each block.

use packmat_codecs::vector::{Decoder, StreamFormat};
use packmat_simd::{MAX_LANES, Simd};

use super::schedule::PASS;
use crate::families::stream::arithmetic::Arithmetic;

/// What there is for each frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Correction {
    None,
    /// For a bias alone: a vector for each input, from which its integer sums start.
    Start,
    /// For a shift, with any bias counted in: minus the sums of the inputs, as real numbers.
    ///
    /// The inputs of a pass share one vector, so that a single multiplication serves them all. Each
    /// has the lanes that [`own_lanes`] gives it.
    NegatedSums,
}

impl Correction {
    #[inline(always)]
    pub(super) fn of<S: Simd, A: Arithmetic, F: StreamFormat>() -> Self {
        const {
            let groups = F::GEOMETRY.frame(S::LANES).groups;
            assert!(!A::Decoder::<F>::HAS_SHIFT || groups == 1 || groups * PASS <= S::LANES);
        };
        match (A::Decoder::<F>::HAS_SHIFT, A::bias::<S>()) {
            (true, _) => Self::NegatedSums,
            (false, 0) => Self::None,
            (false, _) => Self::Start,
        }
    }

    /// The words that it takes for one frame of `batch` inputs.
    #[inline(always)]
    pub(super) fn words<S: Simd>(self, batch: usize) -> usize {
        match self {
            Self::None => 0,
            Self::Start => batch * S::LANES,
            Self::NegatedSums => batch.next_multiple_of(S::LANES),
        }
    }
}

/// Ones in the lanes that input `m` of `batch` has in vector `m / LANES` of the negated sums, and
/// zeros in the others. Unless it has them all, that is lane `m` of each four.
#[inline(always)]
pub(super) fn own_lanes<S: Simd>(s: S, m: usize, batch: usize) -> S::F32 {
    const LANES: [[f32; PASS]; PASS] =
        [[1.0, 0.0, 0.0, 0.0], [0.0, 1.0, 0.0, 0.0], [0.0, 0.0, 1.0, 0.0], [0.0, 0.0, 0.0, 1.0]];
    if is_shared::<S>(batch) { s.repeat_quad(&LANES[m], 0) } else { s.splat(1.0) }
}

#[inline(always)]
fn is_shared<S: Simd>(batch: usize) -> bool {
    batch > 1 && S::LANES > 1
}

/// Works out the corrections of a pass, by sliding a frame along its rounded `words`. The first
/// frame ends with their first block.
#[inline(always)]
pub(super) fn fill<S: Simd, A: Arithmetic, F: StreamFormat>(
    s: S,
    words: &[f32],
    steps: &[f32],
    corrections: &mut [f32],
) {
    let correction = Correction::of::<S, A, F>();
    if correction == Correction::None {
        return;
    }
    let batch = steps.len() / S::LANES;
    let input_words = A::VECTORS * S::LANES;
    for (m, step) in steps.chunks_exact(S::LANES).enumerate() {
        let words_of =
            |block: usize| words.get((block * batch + m) * input_words..)?.get(..input_words);
        let mut entered = s.splat_u32(0);
        let mut left = s.splat_u32(0);
        for (block, to) in corrections.chunks_exact_mut(correction.words::<S>(batch)).enumerate() {
            if let Some(words) = words_of(block) {
                entered = A::subtract_elements(s, words, entered);
            }
            let leaving = block.checked_sub(F::GEOMETRY.frame(S::LANES).blocks);
            if let Some(words) = leaving.and_then(words_of) {
                left = A::subtract_elements(s, words, left);
            }
            let negated = s.sub_i32(entered, left);
            if correction == Correction::Start {
                s.store_int(A::unbiased(s, negated), &mut to[m * S::LANES..]);
            } else {
                share(s, s.mul(s.i32_to_f32(negated), s.load(step)), m, batch, to);
            }
        }
    }
}

/// Adds input `m` to negated sums that hold the inputs before it.
#[inline(always)]
fn share<S: Simd>(s: S, mut negated: S::F32, m: usize, batch: usize, to: &mut [f32]) {
    if is_shared::<S>(batch) {
        let mut lanes = [0.0; MAX_LANES];
        s.store(negated, &mut lanes);
        let mut fours = [0.0; MAX_LANES];
        for lane in 0..S::LANES {
            fours[lane] = (lanes[lane] + lanes[lane ^ 1]) + (lanes[lane ^ 2] + lanes[lane ^ 3]);
        }
        let earlier = if m == 0 { s.splat(0.0) } else { s.load(to) };
        negated = s.mul_add(s.load(&fours), own_lanes(s, m, batch), earlier);
    }
    s.store(negated, &mut to[m / S::LANES * S::LANES..]);
}
