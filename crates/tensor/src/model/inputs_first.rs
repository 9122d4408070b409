//! Recognising the weights that a model has as `[in, out]`.
//!
//! A square matrix multiplies either way round without an error, so its neighbours have to tell.

use super::transpose::Sides;
use crate::{DType, Entry, Error, Store, TensorLayout};

/// The layers of a block of GPT-2 and its relatives, in which they are Transformers' `Conv1D`.
const CONV1D_LAYERS: [&str; 5] = ["c_attn", "q_attn", "c_proj", "c_fc", "c_fc2"];

impl Store {
    /// The same, with the weights of `[in, out]` known as such. Where the shapes leave it open whether
    /// a layer with one of GPT-2's names has them, `is_conv1d` says, if it knows.
    #[must_use]
    #[doc(hidden)]
    pub fn with_inputs_first_marked(mut self, is_conv1d: impl Fn(&Entry) -> Option<bool>) -> Self {
        let sides = |entry: &Entry| {
            let has_inputs_first = match gpt2_block(entry) {
                Some(block) => self.has_conv1d_layers(block).or_else(|| is_conv1d(entry)),
                None => Some(self.is_stack_with_inputs_first(entry)),
            };
            match has_inputs_first {
                Some(true) => Sides::InputsFirst,
                None if is_square_in_attention(entry) => Sides::InDoubt,
                _ => Sides::OutputsFirst,
            }
        };
        let changes = self.entries().iter().enumerate().filter_map(|(position, entry)| {
            Some((position, sides(entry))).filter(|&(_, new)| new != entry.orientation.in_model)
        });
        for (position, sides) in Vec::from_iter(changes) {
            self.entry_mut(position).orientation.in_model = sides;
        }
        self
    }

    /// The matrix that gives the queries, the keys and the values has more outputs than inputs, and the
    /// second one of the MLP has fewer.
    fn has_conv1d_layers(&self, block: &str) -> Option<bool> {
        let is_wide = |layer: &str| {
            let matrix = self.get(&format!("{block}{layer}.weight")).ok()?;
            match matrix.shape[..] {
                [rows, cols] if rows != cols => Some((rows < cols) != matrix.is_transposed()),
                _ => None,
            }
        };
        is_wide("attn.c_attn").or_else(|| {
            // Other families have the MLP's names too, but not this one.
            self.get(&format!("{block}attn.c_proj.weight")).ok()?;
            is_wide("mlp.c_proj").map(|is_wide| !is_wide)
        })
    }

    /// Llama 4 and gpt-oss have `[experts, in, out]`. The gate and the up projection together have
    /// twice as many outputs as the down projection has inputs.
    fn is_stack_with_inputs_first(&self, entry: &Entry) -> bool {
        const STACKS: [&str; 2] = ["gate_up_proj", "down_proj"];
        let Some(module) = STACKS.iter().find_map(|stack| entry.name().strip_suffix(stack)) else {
            return false;
        };
        let shape =
            |stack| self.get(&format!("{module}{stack}")).map_or(&[][..], |found| &found.shape);
        match STACKS.map(shape) {
            [&[_, inputs, both], &[_, hidden, outputs]] => inputs == outputs && both / 2 == hidden,
            _ => false,
        }
    }

    /// The same, with each matrix of `[in, out]` transposed. One that is compressed or sparse has to be
    /// decoded for that, so it is left alone unless it `is_encoded_anew`.
    pub(crate) fn with_outputs_first(
        &self,
        is_encoded_anew: impl Fn(&Entry) -> Result<bool, Error>,
    ) -> Result<Self, Error> {
        let mut turned = self.clone();
        for (position, entry) in self.entries().iter().enumerate() {
            if !(entry.has_inputs_first() && entry.shape.len() == 2 && entry.is_real()) {
                continue;
            }
            let plain = if !entry.dtype.is_compressed() && entry.layout() == TensorLayout::Dense {
                entry.clone()
            } else if entry.bias().is_none() && is_encoded_anew(entry)? {
                entry.decoded(DType::F32)?.with_source_dtype(entry.source_dtype)?
            } else {
                continue;
            };
            entry.verify_checksum()?;
            *turned.entry_mut(position) = plain.oriented(true)?;
        }
        Ok(turned)
    }
}

/// For the matrix of a layer with one of GPT-2's names, what stands before the name of its module,
/// such as `h.0.` for `h.0.mlp.c_fc.weight`.
fn gpt2_block(entry: &Entry) -> Option<&str> {
    let (module, layer) = entry.name().strip_suffix(".weight")?.rsplit_once('.')?;
    let block = &module[..module.rfind(['.', '/']).map_or(0, |end| end + 1)];
    (entry.shape.len() == 2 && CONV1D_LAYERS.contains(&layer)).then_some(block)
}

/// The other matrices of GPT-2 are not square, so inputs of the wrong width give them away.
fn is_square_in_attention(entry: &Entry) -> bool {
    entry.name().ends_with("attn.c_proj.weight") && entry.shape[0] == entry.shape[1]
}

impl Entry {
    /// Whether its matrices are known to be stored as `[in, out]`, as in a checkpoint of GPT-2. Opening
    /// a model finds that out, from the shapes of its tensors and from its config. Products then
    /// compute Y = X·W, and packing [transposes](Store::transposed) the matrix.
    pub fn has_inputs_first(&self) -> bool {
        self.orientation.in_model == Sides::InputsFirst && !self.is_transposed()
    }

    /// Whether it could be either `[out, in]` or `[in, out]`, so that a product has to say which.
    #[doc(hidden)]
    pub fn has_sides_in_doubt(&self) -> bool {
        self.orientation.in_model == Sides::InDoubt && !self.is_transposed()
    }
}
