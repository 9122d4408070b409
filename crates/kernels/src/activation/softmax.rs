//! From logits to probabilities.

use packmat_simd::{Extras, Kernel, Simd, Target};

use super::vector::exp_of;
use crate::slices::map;

/// Turns logits into probabilities; minus infinity gives 0, even if all are that. The absolute
/// error is below 4e-7.
pub fn softmax(target: Target, values: &mut [f32]) {
    struct Softmax<'a>(&'a mut [f32]);
    impl Kernel for Softmax<'_> {
        type Output = ();
        const EXTRAS: Extras = Extras::NOTHING;
        #[inline(always)]
        fn run<S: Simd>(self, s: S) {
            let mut largest = s.splat(f32::MIN);
            for vector in self.0.chunks(S::LANES) {
                largest = s.max(s.load_padded(vector, f32::NEG_INFINITY), largest);
            }
            let largest = s.splat(s.extremes(largest, largest)[1]);
            map(
                s,
                self.0,
                #[inline(always)]
                |x| exp_of(s, s.sub(x, largest)),
            );
            let mut sum = s.splat_f64(0.0);
            for vector in self.0.chunks(S::LANES) {
                sum = s.add_f64(sum, s.widen(s.load_padded(vector, 0.0)));
            }
            let sum = s.sum_f64(sum);
            let share = s.splat(if sum == 0.0 { 0.0 } else { sum.recip() as f32 });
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
