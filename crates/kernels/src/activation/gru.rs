//! The gates of a recurrent unit.

use packmat_simd::{Extras, Kernel, Simd, Target};

use super::vector::{gated, tanh_of};
use crate::Error;

/// One step of a gated recurrent unit, as Lyra arranges it.
///
/// `recurrent` and `input` are the results of its two products. Each holds three runs as long as
/// `state`: reset, update and cell. With `r` and `u` the sigmoids of the first two runs' sums and
/// `t = tanh(input_cell + r * recurrent_cell)`, the state becomes `t + u * (state - t)`.
///
/// # Errors
///
/// It fails unless both are three times as long as `state`.
pub fn gru_step(
    target: Target,
    state: &mut [f32],
    recurrent: &[f32],
    input: &[f32],
) -> Result<(), Error> {
    struct Step<'a>(&'a mut [f32], [&'a [f32]; 2]);
    impl Kernel for Step<'_> {
        type Output = ();
        const EXTRAS: Extras = Extras::NOTHING;
        #[inline(always)]
        fn run<S: Simd>(self, s: S) {
            let len = self.0.len();
            let one = s.splat(1.0);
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
