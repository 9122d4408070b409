//! ggml's `FLASH_ATTN_EXT` as a call of packmat's engine.

use std::slice;

use packmat_kernels::attention::{Attention, Heads, KeysAndValues};
use packmat_kernels::tensor::{DType, f16};
use packmat_kernels::{Engine, Error, Precision, Rows, RowsMut};

use super::sys;
use super::tensor::Tensor;

/// The parameters after the scale, ALiBi's largest bias and the soft cap are the precision of the sums, which ours
/// suit, and a hint that the mask is sparse. A later one may be a demand that is not understood.
const KNOWN_PARAMETERS: usize = 5;

/// A node of a graph that the engine can compute. Each tensor has a *slice* for each sequence, or for several.
#[derive(Clone, Copy)]
pub(super) struct AttentionNode<'g> {
    queries: Tensor<'g>,
    keys: Tensor<'g>,
    values: Tensor<'g>,
    mask: Option<Tensor<'g>>,
    sinks: Option<Tensor<'g>>,
    /// If the sequences share their keys and values, the rows of those that each one has.
    picks: Option<Tensor<'g>>,
    pub(super) results: Tensor<'g>,
    scale: f32,
    /// It is 0 without ALiBi.
    largest_bias: f32,
    soft_cap: Option<f32>,
}

impl<'g> AttentionNode<'g> {
    /// There is none for another operation, and for any detail that is not understood.
    pub(super) fn of(node: Tensor<'g>) -> Option<Self> {
        let sys::ggml_tensor { op: sys::GGML_OP_FLASH_ATTN_EXT, op_params, .. } = node.raw() else {
            return None;
        };
        let [Some(queries), Some(keys), Some(values), mask, sinks, picks, others @ ..] =
            node.source_slots()
        else {
            return None;
        };
        let [scale, largest_bias, soft_cap] =
            [0, 1, 2].map(|at| f32::from_bits(op_params[at].cast_unsigned()));
        let attention = Self {
            queries,
            keys,
            values,
            mask,
            sinks,
            picks,
            results: node,
            scale,
            largest_bias,
            soft_cap: (soft_cap != 0.0).then_some(soft_cap),
        };
        let is_known = others.iter().all(Option::is_none)
            && op_params[KNOWN_PARAMETERS..].iter().all(|&value| value == 0);
        (is_known && attention.fits_the_engine()).then_some(attention)
    }

    fn fits_the_engine(&self) -> bool {
        let is_heads = |tensor: Tensor<'_>| {
            let [len, tokens, heads, slices] = tensor.shape();
            // Without any token, this checks only the type and the limits.
            let is_taken = |dtype: DType| {
                Heads::strided(dtype, &[], [0, heads, len], [0, 0]).is_ok()
                    && tensor.raw().nb[0] == dtype.size_of(1)
            };
            tensor.dtype().is_some_and(is_taken) && tokens * slices > 0
        };
        let is_dense = |tensor: Tensor<'_>, dtype| {
            tensor.dtype() == Some(dtype)
                && tensor.rows().is_some_and(|rows| rows.stride == dtype.size_of(rows.shape[1]))
        };
        let [_, queries, heads, _] = self.queries.shape();
        let [_, stored_tokens, key_heads, _] = self.keys.shape();
        let tokens = self.picks.map_or(stored_tokens, |picks| picks.shape()[0]);
        let fits = |mask: Tensor<'_>| {
            let [columns, rows, mask_heads, _] = mask.shape();
            let has_rows = if mask_heads == 1 {
                rows >= queries
            } else {
                [rows, mask_heads] == [queries, heads]
            };
            is_dense(mask, DType::F16) && columns == tokens && has_rows
        };
        [self.queries, self.keys, self.values].into_iter().all(is_heads)
            && heads.is_multiple_of(key_heads)
            && self.keys.shape()[1..] == self.values.shape()[1..]
            && is_dense(self.results, DType::F32)
            && self.mask.is_none_or(fits)
            && self.sinks.is_none_or(|sinks| is_dense(sinks, DType::F32))
            && self.scale.is_finite()
            && self.soft_cap.is_none_or(|cap| (1e-10..=1e10).contains(&cap))
    }

    /// # Safety
    ///
    /// All the tensors must have their memory, which nothing else may write meanwhile. Nothing else may
    /// read the results either, and those must overlap no other tensor here.
    pub(super) unsafe fn compute(
        &self,
        precision: Precision,
        engine: &mut Engine<'_>,
    ) -> Result<(), Error> {
        let [value_len, heads, queries, sequences] = self.results.shape();
        let slopes = (self.largest_bias > 0.0).then(|| alibi_slopes(heads, self.largest_bias));
        let mut attention =
            Attention::full().scale(self.scale).soft_cap(self.soft_cap).precision(precision);
        if let Some(slopes) = &slopes {
            attention = attention.alibi(slopes);
        }
        // SAFETY: the caller vouches for all the memory, and the results are dense f32.
        unsafe {
            if let Some(sinks) = self.sinks {
                attention = attention.sinks(bytemuck::cast_slice(slice_of(sinks, 0)));
            }
            let width = heads * value_len;
            let results = slice::from_raw_parts_mut(
                self.results.raw().data.cast(),
                sequences * queries * width,
            );
            let jobs =
                results.chunks_exact_mut(queries * width).enumerate().map(|(sequence, results)| {
                    let mut keys_and_values = KeysAndValues::new(
                        heads_of(self.keys, sequence)?,
                        heads_of(self.values, sequence)?,
                    )?;
                    if let Some(picks) = self.picks {
                        let all: &[i32] = bytemuck::cast_slice(slice_of(picks, 0));
                        let tokens = picks.shape()[0];
                        keys_and_values =
                            keys_and_values.pick(&all[sequence * tokens..][..tokens])?;
                    }
                    let attention = match self.mask {
                        Some(mask) => {
                            let [tokens, _, mask_heads, _] = mask.shape();
                            let numbers: &[f16] = bytemuck::cast_slice(slice_of(mask, sequence));
                            attention.mask(Rows::strided(
                                numbers,
                                [mask_heads * queries, tokens],
                                tokens,
                            )?)
                        }
                        None => attention,
                    };
                    attention.job(
                        heads_of(self.queries, sequence)?,
                        keys_and_values,
                        RowsMut::new(results, width)?,
                    )
                });
            engine.attend(&mut jobs.collect::<Result<Vec<_>, _>>()?);
        }
        Ok(())
    }
}

/// The tensor's bytes from this sequence's slice on. Slices repeat if there are fewer than sequences.
///
/// # Safety
///
/// The tensor must have its memory, and nothing may write that while the bytes are borrowed.
unsafe fn slice_of(tensor: Tensor<'_>, sequence: usize) -> &[u8] {
    // SAFETY: that is the memory from its first value to its last.
    let bytes = unsafe { slice::from_raw_parts(tensor.raw().data.cast(), tensor.memory().len()) };
    &bytes[sequence % tensor.shape()[3] * tensor.raw().nb[3]..]
}

/// # Safety
///
/// That of [`slice_of`].
unsafe fn heads_of(tensor: Tensor<'_>, sequence: usize) -> Result<Heads<'_>, Error> {
    let [len, tokens, heads, _] = tensor.shape();
    let [_, token_stride, head_stride, _] = tensor.raw().nb;
    let dtype = tensor.dtype().expect("it was checked when the node was taken");
    // SAFETY: the caller vouches for it.
    Heads::strided(
        dtype,
        unsafe { slice_of(tensor, sequence) },
        [tokens, heads, len],
        [token_stride, head_stride],
    )
}

/// As in ALiBi's paper: a geometric series down to `2^-largest_bias` for a power of two of heads. Further heads get the
/// slopes between those.
fn alibi_slopes(heads: usize, largest_bias: f32) -> Vec<f32> {
    let series = 1 << heads.ilog2();
    let steps = |head: usize| {
        head.checked_sub(series).map_or(head as f32 + 1.0, |further| further as f32 + 0.5)
    };
    Vec::from_iter((0..heads).map(|head| (-largest_bias * steps(head) / series as f32).exp2()))
}
