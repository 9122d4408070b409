//! ggml's `MUL` of each row by a factor of its own, which is how a mixture of experts weighs their results.
//!
//! ggml does not vectorise that case, and spends a fifth of such a model's prompt on it. The results are the same.

use std::{ptr, slice};

use packmat_kernels::tensor::DType;

use super::sys;
use super::tensor::{RowLayout, Tensor};

#[derive(Clone, Copy)]
pub(super) struct ScalingNode<'g> {
    pub(super) results: Tensor<'g>,
    /// Those of the rows, the factors and the results.
    operands: [(Tensor<'g>, RowLayout); 3],
}

impl<'g> ScalingNode<'g> {
    /// There is none for another operation or shape. The tensors must have their addresses.
    pub(super) fn of(node: Tensor<'g>) -> Option<Self> {
        if node.raw().op != sys::GGML_OP_MUL {
            return None;
        }
        let [Some(rows), Some(factors), ..] = node.source_slots() else { return None };
        let [_, outer @ ..] = node.shape();
        let has_known_shape = matches!(factors.shape(), [1, own @ ..] if own == outer);
        let is_in_place = rows.raw().data == node.raw().data && rows.raw().nb == node.raw().nb;
        if !has_known_shape || factors.overlaps(node) || rows.overlaps(node) && !is_in_place {
            return None;
        }
        let operand = |tensor: Tensor<'g>| {
            Some((tensor, tensor.rows().filter(|_| tensor.dtype() == Some(DType::F32))?))
        };
        Some(Self { results: node, operands: [operand(rows)?, operand(factors)?, operand(node)?] })
    }

    /// Computes the share of one of so many `threads`.
    ///
    /// # Safety
    ///
    /// The tensors must have their memory, which only this call on the other threads may use meanwhile.
    pub(super) unsafe fn compute(&self, thread: usize, threads: usize) {
        let [.., (_, RowLayout { shape: [rows, cols], .. })] = self.operands;
        for row in rows * thread / threads..rows * (thread + 1) / threads {
            let [from, factor, to] = self.operands.map(|(tensor, layout)| {
                tensor.raw().data.wrapping_byte_add(row * layout.stride).cast::<f32>()
            });
            // SAFETY: all three have this row, aligned, and no other thread takes it. `of` saw to it that the results
            // are the very rows or apart from them, and apart from the factors.
            let (results, factor) = unsafe {
                if from != to {
                    ptr::copy_nonoverlapping(from, to, cols);
                }
                (slice::from_raw_parts_mut(to, cols), *factor)
            };
            results.iter_mut().for_each(|result| *result *= factor);
        }
    }
}
