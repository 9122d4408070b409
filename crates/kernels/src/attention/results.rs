//! From what a row has gathered to its results.
//!
//! A *partial result* is what a row has gathered from one segment of the tokens, followed by the two numbers
//! of its softmax.

use std::f32::consts::LOG2_E;

use packmat_simd::Columns;

use super::job::Operands;
use super::softmax::Softmax;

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
        [fading, _] = softmax.merge(Softmax { largest: sinks[head] * LOG2_E, total: 1.0 });
    }
    // A row that sees nothing has gathered zeros, which stay.
    if softmax.total == 0.0 { 0.0 } else { fading / softmax.total }
}

/// `partials` has those of each segment, each query and each head.
pub(super) fn merge_partials(
    operands: &Operands<'_>,
    partials: &[f32],
    out: &mut Columns<'_, f32>,
) {
    let [queries, heads, _] = operands.queries.shape();
    let len = operands.shape.value_len;
    for query in 0..queries {
        for (head, out) in out.row(query).chunks_exact_mut(len).enumerate() {
            let own = partials.chunks_exact(partial_len(operands)).skip(query * heads + head);
            let mut softmax = Softmax::EMPTY;
            out.fill(0.0);
            for partial in own.step_by(queries * heads) {
                let [fading, factor] =
                    softmax.merge(Softmax { largest: partial[len], total: partial[len + 1] });
                out.iter_mut()
                    .zip(partial)
                    .for_each(|(sum, value)| *sum = *sum * fading + value * factor);
            }
            let normaliser = normaliser(operands, head, softmax);
            out.iter_mut().for_each(|value| *value *= normaliser);
        }
    }
}
