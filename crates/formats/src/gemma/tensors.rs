//! A model's tensors under Hugging Face's names and gemma.cpp's, split or stacked.

use std::collections::BTreeMap;

use packmat_tensor::{Entry, Layout, Store};

use super::stock::{Family, Sizes, Stock};
use crate::Error;
use crate::gather::{gather, rows};

const EMBEDDING: &str = "c_embedding";
const KEYS_AND_VALUES: &str = "qkv2_w";

/// A tensor of the split form.
pub(super) struct Part {
    base: &'static str,
    layer: Option<u32>,
    /// After `model.` and the layer, and without `.weight`. For `qkv2_w` it is that of the keys.
    hf_base: &'static str,
    dims: Vec<usize>,
}

impl Part {
    fn named(&self, base: &str) -> String {
        self.layer.map_or(base.into(), |layer| format!("{base}_{layer}"))
    }

    fn key(&self) -> String {
        self.named(self.base)
    }

    fn hf_name(&self, prefix: &str) -> String {
        let layer = self.layer.map(|layer| format!("layers.{layer}.")).unwrap_or_default();
        format!("{prefix}{layer}{}.weight", self.hf_base)
    }

    fn hf_values_name(&self, prefix: &str) -> String {
        self.hf_name(prefix).replace("k_proj", "v_proj")
    }
}

/// The tensors that a model has.
pub(super) struct Anatomy {
    sizes: Sizes,
    parts: Vec<Part>,
}

impl Anatomy {
    pub(super) fn new(family: Family, sizes: Sizes, vocabulary: u32) -> Self {
        let [d, f, h, k, q] = [sizes.model, sizes.hidden, sizes.heads, sizes.kv_heads, sizes.head]
            .map(|size| size as usize);
        let part = |base, layer, hf_base, dims: &[usize]| Part {
            base,
            layer,
            hf_base,
            dims: dims.to_vec(),
        };
        let mut parts = vec![
            part(EMBEDDING, None, "embed_tokens", &[vocabulary as usize, d]),
            part("c_final_norm", None, "norm", &[d]),
        ];
        for layer in (0..sizes.layers).map(Some) {
            parts.extend([
                part("pre_att_ns", layer, "input_layernorm", &[d]),
                part("qkv1_w", layer, "self_attn.q_proj", &[h * q, d]),
                part(KEYS_AND_VALUES, layer, "self_attn.k_proj", &[2 * k * q, d]),
                part("att_w", layer, "self_attn.o_proj", &[d, h * q]),
                part("pre_ff_ns", layer, "pre_feedforward_layernorm", &[d]),
                part("gating1_w", layer, "mlp.gate_proj", &[f, d]),
                part("gating2_w", layer, "mlp.up_proj", &[f, d]),
                part("linear_w", layer, "mlp.down_proj", &[d, f]),
            ]);
            if family != Family::Gemma1 {
                parts.push(part("post_att_ns", layer, "post_attention_layernorm", &[d]));
                parts.push(part("post_ff_ns", layer, "post_feedforward_layernorm", &[d]));
            }
            if family == Family::Gemma3 {
                parts.push(part("query_norm", layer, "self_attn.q_norm", &[q]));
                parts.push(part("key_norm", layer, "self_attn.k_norm", &[q]));
            }
        }
        Self { sizes, parts }
    }

    /// Each tensor's name in the split form and at Hugging Face.
    pub(super) fn names(&self) -> impl Iterator<Item = (String, String)> {
        self.parts.iter().map(|part| (part.key(), part.hf_name("model.")))
    }

    /// The name and shape of the stacked tensor that holds `part`, and its first row there.
    fn stacked(&self, part: &Part) -> Option<(String, [usize; 2], usize)> {
        let Sizes { model, hidden, heads, kv_heads, head, .. } = self.sizes;
        let [d, f, h, k, q] = [model, hidden, heads, kv_heads, head].map(|size| size as usize);
        let (base, dims, first_row) = match part.base {
            "qkv1_w" => ("qkv_ein", [(h + 2 * k) * q, d], 0),
            KEYS_AND_VALUES => ("qkv_ein", [(h + 2 * k) * q, d], h * q),
            "gating1_w" => ("gating_ein", [2 * f, d], 0),
            "gating2_w" => ("gating_ein", [2 * f, d], f),
            "att_w" => ("att_ein", [h * d, q], 0),
            _ => return None,
        };
        Some((part.named(base), dims, first_row))
    }

    /// The split form of a gemma.cpp model, each tensor with the one that it came from.
    pub(super) fn split<'a>(
        &self,
        store: &'a Store,
    ) -> Result<Vec<(Entry, Vec<&'a Entry>)>, Error> {
        let split = |part: &Part| {
            let key = part.key();
            let stacked = self
                .stacked(part)
                .filter(|(name, ..)| store.get(&key).is_err() && store.get(name).is_ok());
            let Some((name, dims, first_row)) = stacked else {
                let source = weights(store, &key, &part.dims)?;
                return Ok((source.clone(), vec![source]));
            };
            let source = weights(store, &name, &dims)?;
            let d = self.sizes.model as usize;
            let heads = self.sizes.heads as usize;
            let q = self.sizes.head as usize;
            let entry = match part.base {
                "att_w" => gather(&key, [d, heads * q], &[source], q, move |run| {
                    (0, (run % heads * d + run / heads) * q)
                }),
                _ => rows(&key, source, first_row, part.dims[0]),
            };
            Ok((entry?, vec![source]))
        };
        self.parts.iter().map(split).collect()
    }

    /// The split form of a Hugging Face checkpoint, each tensor with those that it came from.
    pub(super) fn split_from_hf<'a>(
        &self,
        store: &'a Store,
        vocabulary: usize,
    ) -> Result<Vec<(Entry, Vec<&'a Entry>)>, Error> {
        let prefixes = ["model.", "language_model.model.", "model.language_model.", ""];
        let prefix = prefixes
            .into_iter()
            .find(|prefix| store.get(&self.parts[0].hf_name(prefix)).is_ok())
            .unwrap_or(prefixes[0]);
        let convert = |part: &Part| {
            let key = part.key();
            let name = part.hf_name(prefix);
            let d = self.sizes.model as usize;
            let sources = match part.base {
                EMBEDDING => vec![weights(store, &name, &[vocabulary, d])?],
                KEYS_AND_VALUES => {
                    let dims = [part.dims[0] / 2, d];
                    vec![
                        weights(store, &name, &dims)?,
                        weights(store, &part.hf_values_name(prefix), &dims)?,
                    ]
                }
                _ => vec![weights(store, &name, &part.dims)?],
            };
            let head = self.sizes.head as usize * d;
            let entry = match part.base {
                EMBEDDING => rows(&key, sources[0], 0, part.dims[0])?,
                KEYS_AND_VALUES => gather(&key, [part.dims[0], d], &sources, head, move |run| {
                    (run % 2, run / 2 * head)
                })?,
                _ => sources[0].clone().renamed(key),
            };
            Ok((entry, sources))
        };
        self.parts.iter().map(convert).collect()
    }

    /// The split form under Hugging Face's names.
    pub(super) fn to_hf(
        &self,
        split: impl IntoIterator<Item = Entry>,
    ) -> Result<Vec<Entry>, Error> {
        let mut entries = Vec::new();
        for (part, entry) in self.parts.iter().zip(split) {
            if part.base != KEYS_AND_VALUES {
                entries.push(entry.renamed(part.hf_name("model.")));
                continue;
            }
            let dims = [part.dims[0] / 2, part.dims[1]];
            let head = self.sizes.head as usize * part.dims[1];
            for (second, name) in
                [part.hf_name("model."), part.hf_values_name("model.")].iter().enumerate()
            {
                entries.push(gather(name, dims, &[&entry], head, move |run| {
                    (0, (2 * run + second) * head)
                })?);
            }
        }
        Ok(entries)
    }
}

/// Also checks the checksum, which a tensor gathered from this one could not.
fn weights<'a>(store: &'a Store, name: &str, dims: &[usize]) -> Result<&'a Entry, Error> {
    let entry = store.get(name)?.expect_shape(dims)?;
    if !(entry.is_real() && matches!(entry.layout(), Layout::Dense | Layout::Trellis)) {
        let message = format!(
            "it is {} {}: the checkpoint is already quantized; use the original weights",
            entry.layout(),
            entry.dtype()
        );
        return Err(entry.locate(Error::unsupported(message)));
    }
    entry.verify_checksum().map(|()| entry)
}

/// The shapes in a file without a table of contents.
pub(super) fn stacked_shapes(stock: &Stock) -> BTreeMap<String, Vec<usize>> {
    let anatomy = Anatomy::new(stock.family, stock.sizes, stock.config().vocab_size);
    let shape = |part| {
        anatomy
            .stacked(part)
            .map_or((part.key(), part.dims.clone()), |(name, dims, _)| (name, dims.to_vec()))
    };
    anatomy.parts.iter().map(shape).collect()
}
