//! From the totals of each plane to the sums of each input.

use packmat_simd::Simd;

use super::term::SLOTS;
use super::terms::Terms;

/// For each slot of a panel of terms, a total for each of some vectors of rows.
pub(super) type Totals<S, const VECTORS: usize> = [[<S as Simd>::F32; VECTORS]; SLOTS];

/// Adds up each input's planes, and undoes its gain. Its sums then stand in the place of its number.
#[inline(always)]
pub(super) fn join_planes<S: Simd, const VECTORS: usize>(
    s: S,
    terms: &Terms,
    scale: f32,
    totals: &mut Totals<S, VECTORS>,
) {
    for (input, gain) in terms.gains().iter().enumerate() {
        let mut sums = [s.splat(0.0); VECTORS];
        for plane in totals[input * terms.planes()..][..terms.planes()].iter().rev() {
            for vector in 0..VECTORS {
                sums[vector] = s.add(sums[vector], plane[vector]);
            }
        }
        for vector in 0..VECTORS {
            totals[input][vector] =
                s.mul(s.mul(sums[vector], s.splat(gain.recip())), s.splat(scale));
        }
    }
}
