//! From what a row has gathered to its results.
//!
//! A *partial result* is what a row has gathered from one segment of the tokens, followed by the two numbers
//! of its softmax.

use std::f32::consts::LOG2_E;

use packmat_simd::{Columns, Extras, Kernel, Simd};

use super::job::Operands;
use super::plan::MOST_SEGMENTS;
use super::softmax::Softmax;
use crate::activation::vector::exp2_of_negative;
use crate::slices::{combine, map};

/// What a task writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Results {
    Final,
    Partial,
}

pub(super) fn partial_len(operands: &Operands<'_>) -> usize {
    operands.shape.value_len + 2
}

/// What turns the values that a row of this head has gathered from all tokens into its results.
#[inline(always)]
pub(super) fn normaliser(operands: &Operands<'_>, head: usize, mut softmax: Softmax) -> f32 {
    let mut fading = 1.0;
    if let Some(sinks) = operands.attention.sinks
        && sinks[head] != f32::NEG_INFINITY
    {
        fading = softmax.add(sinks[head] * LOG2_E);
    }
    // A row that sees nothing has gathered zeros, which stay.
    if softmax.total == 0.0 { 0.0 } else { fading / softmax.total }
}

/// Writes the results of a job that has several segments.
pub(super) struct MergePartials<'a, 'o> {
    pub(super) operands: &'a Operands<'a>,
    /// Those of each segment, each query and each head.
    pub(super) partials: &'a [f32],
    pub(super) out: &'a mut Columns<'o, f32>,
}

impl Kernel for MergePartials<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { operands, partials, out } = self;
        let [queries, heads, _] = operands.queries.shape();
        let len = operands.shape.value_len;
        for query in 0..queries {
            for (head, out) in out.row(query).chunks_exact_mut(len).enumerate() {
                let all = partials.chunks_exact(partial_len(operands));
                let own = all.skip(query * heads + head).step_by(queries * heads);
                let mut factors = [f32::MIN; MOST_SEGMENTS];
                let mut softmax = Softmax::EMPTY;
                for (partial, largest) in own.clone().zip(&mut factors) {
                    *largest = partial[len];
                    softmax.largest = softmax.largest.max(*largest);
                }
                map(
                    s,
                    &mut factors,
                    #[inline(always)]
                    |largest| exp2_of_negative(s, [s.sub(largest, s.splat(softmax.largest))])[0],
                );
                out.fill(0.0);
                for (partial, factor) in own.zip(factors) {
                    softmax.total += partial[len + 1] * factor;
                    combine(
                        s,
                        out,
                        &partial[..len],
                        #[inline(always)]
                        |sum, gathered| s.mul_add(gathered, s.splat(factor), sum),
                    );
                }
                let normaliser = normaliser(operands, head, softmax);
                out.iter_mut().for_each(|value| *value *= normaliser);
            }
        }
    }
}
