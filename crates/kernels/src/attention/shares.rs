//! A softmax that meets its scores a few at a time.
//!
//! Each share is `2^(score - the largest score so far)`. When a larger one turns up, all that has
//! been gathered with the earlier shares *fades* by the difference.

use packmat_simd::Simd;

use crate::activation::vector::exp2_of_negative;
use crate::slices::map_several;

#[derive(Clone, Copy)]
pub(super) struct RunningSoftmax {
    /// It is finite from the start, so that a masked score always gets the share 0.
    largest: f32,
    total: f32,
}

impl RunningSoftmax {
    pub(super) const EMPTY: Self = Self { largest: f32::MIN, total: 0.0 };

    /// Turns whole pairs of vectors of scores into shares, and gives the fading of the earlier ones.
    #[inline(always)]
    pub(super) fn add<S: Simd>(&mut self, s: S, scores: &mut [f32]) -> f32 {
        // Two at a time, since each maximum waits for the one before.
        let mut largest = [s.splat(self.largest); 2];
        for pair in scores.chunks_exact(2 * S::LANES) {
            largest[0] = s.max(s.load(pair), largest[0]);
            largest[1] = s.max(s.load(&pair[S::LANES..]), largest[1]);
        }
        let largest = s.max(largest[0], largest[1]);
        let [_, largest] = s.extremes(largest, largest);

        let mut total = s.splat(0.0);
        let rest = map_several::<S, 4>(
            s,
            scores,
            #[inline(always)]
            |scores| shares(s, scores, largest, &mut total),
        );
        map_several::<S, 2>(
            s,
            rest,
            #[inline(always)]
            |scores| shares(s, scores, largest, &mut total),
        );
        let fading = exp2_of_negative(s, [s.splat(self.largest - largest)]);
        let fading: f32 = bytemuck::cast_slice(&fading)[0];
        *self = Self { largest, total: self.total * fading + s.sum(total) };
        fading
    }

    /// What makes all the shares add up to 1. If there were none, it leaves zeros as they are.
    #[inline(always)]
    pub(super) fn normaliser(self) -> f32 {
        if self.total == 0.0 { 0.0 } else { self.total.recip() }
    }
}

/// The shares of some scores. They are also added to `total`, in order.
#[inline(always)]
fn shares<S: Simd, const N: usize>(
    s: S,
    mut scores: [S::F32; N],
    largest: f32,
    total: &mut S::F32,
) -> [S::F32; N] {
    for score in &mut scores {
        *score = s.sub(*score, s.splat(largest));
    }
    let shares = exp2_of_negative(s, scores);
    for share in shares {
        *total = s.add(*total, share);
    }
    shares
}
