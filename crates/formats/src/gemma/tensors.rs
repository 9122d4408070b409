//! A model's tensors under Hugging Face's names and gemma.cpp's, split or stacked.

use std::collections::{BTreeMap, HashSet};

use packmat_tensor::{Entry, Store, TensorLayout};

use super::ModelConfig;
use super::stock::{Family, Sizes, Stock};
use crate::Error;
use crate::gather::{gather, rows};
use crate::text_model::{self, Tables};

pub(super) const EMBEDDING: &str = "c_embedding";
const QUERIES: &str = "qkv1_w";
/// For each head, its keys and then its values.
const KEYS_AND_VALUES: &str = "qkv2_w";
const MIX: &str = "att_w";
const GATE: &str = "gating1_w";
/// It follows its gate in the order of the tensors.
pub(super) const UP: &str = "gating2_w";

/// A tensor of the split form, with those of the source that it is made of.
pub(super) struct Split<'a> {
    pub(super) entry: Entry,
    pub(super) sources: Vec<&'a Entry>,
}

/// The tensors of `source` that went into none of `tensors`.
pub(super) fn unused_by<'a>(source: &'a Store, tensors: &[Split<'_>]) -> Vec<&'a Entry> {
    let sources = tensors.iter().flat_map(|tensor| &tensor.sources);
    let used: HashSet<&str> = sources.map(|entry| entry.name()).collect();
    source.entries().iter().filter(|entry| !used.contains(entry.name())).collect()
}

/// The names and the shape of a tensor in the split form.
struct Part {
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

    fn hf_name(&self) -> String {
        let layer = self.layer.map(|layer| format!("layers.{layer}.")).unwrap_or_default();
        format!("model.{layer}{}.weight", self.hf_base)
    }

    fn hf_values_name(&self) -> String {
        self.hf_name().replace("k_proj", "v_proj")
    }
}

/// Where a part lies in a stacked tensor.
struct Stacked {
    name: String,
    dims: [usize; 2],
    first_row: usize,
}

/// A model's widths, in values.
#[derive(Clone, Copy)]
struct Widths {
    model: usize,
    hidden: usize,
    head: usize,
    /// Those of all heads together.
    queries: usize,
    keys: usize,
}

/// The tensors that a model has. The embedding is the first.
pub(super) struct Anatomy {
    widths: Widths,
    parts: Vec<Part>,
}

impl Anatomy {
    pub(super) fn of(config: &ModelConfig) -> Result<Self, Error> {
        let (family, sizes) = config.outline()?;
        Ok(Self::new(family, sizes, config.vocab_size))
    }

    fn new(family: Family, sizes: Sizes, vocabulary: u32) -> Self {
        let model = sizes.model as usize;
        let hidden = sizes.hidden as usize;
        let head = sizes.head as usize;
        let queries = sizes.heads as usize * head;
        let keys = sizes.kv_heads as usize * head;
        let part = |base, layer, hf_base, dims: &[usize]| Part {
            base,
            layer,
            hf_base,
            dims: dims.to_vec(),
        };
        let mut parts = vec![
            part(EMBEDDING, None, "embed_tokens", &[vocabulary as usize, model]),
            part("c_final_norm", None, "norm", &[model]),
        ];
        for layer in (0..sizes.layers).map(Some) {
            parts.extend([
                part("pre_att_ns", layer, "input_layernorm", &[model]),
                part(QUERIES, layer, "self_attn.q_proj", &[queries, model]),
                part(KEYS_AND_VALUES, layer, "self_attn.k_proj", &[2 * keys, model]),
                part(MIX, layer, "self_attn.o_proj", &[model, queries]),
                part("pre_ff_ns", layer, "pre_feedforward_layernorm", &[model]),
                part(GATE, layer, "mlp.gate_proj", &[hidden, model]),
                part(UP, layer, "mlp.up_proj", &[hidden, model]),
                part("linear_w", layer, "mlp.down_proj", &[model, hidden]),
            ]);
            if family != Family::Gemma1 {
                parts.push(part("post_att_ns", layer, "post_attention_layernorm", &[model]));
                parts.push(part("post_ff_ns", layer, "post_feedforward_layernorm", &[model]));
            }
            if family == Family::Gemma3 {
                parts.push(part("query_norm", layer, "self_attn.q_norm", &[head]));
                parts.push(part("key_norm", layer, "self_attn.k_norm", &[head]));
            }
        }
        Self { widths: Widths { model, hidden, head, queries, keys }, parts }
    }

    /// Each tensor's name in the split form and at Hugging Face.
    pub(super) fn names(&self) -> impl Iterator<Item = (String, String)> {
        self.parts.iter().map(|part| (part.key(), part.hf_name()))
    }

    /// The tensor of `store` that holds the matrix which Hugging Face calls `name`, and perhaps others too.
    pub(super) fn stored_name(&self, store: &Store, name: &str) -> Option<String> {
        let part = self
            .parts
            .iter()
            .find(|part| part.hf_name() == name || part.hf_values_name() == name)?;
        let names = [Some(part.key()), self.stacked(part).map(|stacked| stacked.name)];
        names.into_iter().flatten().find(|name| store.get(name).is_ok())
    }

    fn stacked(&self, part: &Part) -> Option<Stacked> {
        let Widths { model, hidden, head, queries, keys } = self.widths;
        let (base, dims, first_row) = match part.base {
            QUERIES => ("qkv_ein", [queries + 2 * keys, model], 0),
            KEYS_AND_VALUES => ("qkv_ein", [queries + 2 * keys, model], queries),
            GATE => ("gating_ein", [2 * hidden, model], 0),
            UP => ("gating_ein", [2 * hidden, model], hidden),
            MIX => ("att_ein", [queries / head * model, head], 0),
            _ => return None,
        };
        Some(Stacked { name: part.named(base), dims, first_row })
    }

    /// The split form of a gemma.cpp model.
    pub(super) fn split<'a>(&self, store: &'a Store) -> Result<Vec<Split<'a>>, Error> {
        self.parts.iter().map(|part| self.take_part(store, part)).collect()
    }

    fn take_part<'a>(&self, store: &'a Store, part: &Part) -> Result<Split<'a>, Error> {
        let key = part.key();
        let is_used =
            |stacked: &Stacked| store.get(&key).is_err() && store.get(&stacked.name).is_ok();
        let Some(stacked) = self.stacked(part).filter(is_used) else {
            let source = weights(store, &key, &part.dims)?;
            return Ok(Split { entry: source.clone(), sources: vec![source] });
        };
        let source = weights(store, &stacked.name, &stacked.dims)?;
        let Widths { model, head, queries, .. } = self.widths;
        let entry = if part.base == MIX {
            // From [heads, model, head] to [model, heads, head].
            let heads = queries / head;
            let place = move |run: usize| (0, (run % heads * model + run / heads) * head);
            gather(&key, [model, queries], &[source], head, place)?
        } else {
            rows(&key, source, stacked.first_row, part.dims[0])?
        };
        Ok(Split { entry, sources: vec![source] })
    }

    /// The split form of a Hugging Face checkpoint, whose embedding has `vocabulary` rows.
    pub(super) fn split_from_hf<'a>(
        &self,
        store: &'a Store,
        vocabulary: usize,
    ) -> Result<Vec<Split<'a>>, Error> {
        let tables = Tables::of(store, true)?;
        if !tables.are_tied() {
            return Err(tables.output.locate(Error::unsupported(
                "it differs from the embedding, but gemma.cpp supports only tie_word_embeddings",
            )));
        }
        let stored_name =
            |name: String| text_model::find(store, &name).map_or(name, |entry| entry.name().into());
        let Widths { model, head, keys, .. } = self.widths;
        let convert = |part: &Part| {
            let key = part.key();
            let name = stored_name(part.hf_name());
            Ok(match part.base {
                EMBEDDING => {
                    let source = weights(store, tables.embedding.name(), &[vocabulary, model])?;
                    Split { entry: rows(&key, source, 0, part.dims[0])?, sources: vec![source] }
                }
                KEYS_AND_VALUES => {
                    let sources = vec![
                        weights(store, &name, &[keys, model])?,
                        weights(store, &stored_name(part.hf_values_name()), &[keys, model])?,
                    ];
                    let per_head = head * model;
                    let place = move |run: usize| (run % 2, run / 2 * per_head);
                    let entry = gather(&key, [2 * keys, model], &sources, per_head, place)?;
                    Split { entry, sources }
                }
                _ => {
                    let source = weights(store, &name, &part.dims)?;
                    Split { entry: source.clone().renamed(key), sources: vec![source] }
                }
            })
        };
        self.parts.iter().map(convert).collect()
    }

    /// The split form under Hugging Face's names.
    pub(super) fn to_hf(&self, split: Vec<Split<'_>>) -> Result<Vec<Entry>, Error> {
        let Widths { model, head, keys, .. } = self.widths;
        let per_head = head * model;
        let mut entries = Vec::new();
        for (part, Split { entry, .. }) in self.parts.iter().zip(split) {
            if part.base != KEYS_AND_VALUES {
                entries.push(entry.renamed(part.hf_name()));
                continue;
            }
            for (first_run, name) in [(0, part.hf_name()), (1, part.hf_values_name())] {
                let place = move |run: usize| (0, (first_run + 2 * run) * per_head);
                entries.push(gather(&name, [keys, model], &[&entry], per_head, place)?);
            }
        }
        Ok(entries)
    }
}

/// Also checks the checksum, which a tensor gathered from this one could not.
fn weights<'a>(store: &'a Store, name: &str, dims: &[usize]) -> Result<&'a Entry, Error> {
    let entry = store.get(name)?.expect_shape(dims)?;
    entry.expect_untransposed()?;
    if !(entry.is_real() && matches!(entry.layout(), TensorLayout::Dense | TensorLayout::Trellis)) {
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
    let shape = |part: &Part| match anatomy.stacked(part) {
        Some(Stacked { name, dims, .. }) => (name, dims.to_vec()),
        None => (part.key(), part.dims.clone()),
    };
    anatomy.parts.iter().map(shape).collect()
}
