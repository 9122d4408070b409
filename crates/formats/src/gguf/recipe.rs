//! llama.cpp's recipes: the mixes of types that names such as Q4_K_M stand for.

use std::fmt;
use std::str::FromStr;

use packmat_tensor::{Codec, DType, Encoding, Entry, Ggml};

use super::model::{EMBEDDING, OUTPUT, is_model};
use super::{Metadata, file_type, unquantized};
use crate::{Conversion, Error};

/// One of llama.cpp's mixes of types whose name is not that of a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(non_camel_case_types, missing_docs, reason = "everyone knows them by llama.cpp's names")]
pub enum Recipe {
    IQ2_M,
    Q2_K_S,
    IQ3_XS,
    IQ3_M,
    Q3_K_S,
    Q3_K_M,
    Q3_K_L,
    Q4_K_S,
    Q4_K_M,
    Q5_K_S,
    Q5_K_M,
}

/// What the recipes tell matrices apart by.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// It gives the logits, and may be the embedding too.
    Output,
    Embedding,
    QueryOrKey,
    Value,
    AttentionOutput,
    GateOrUp,
    Down,
    Other,
}

/// Which of how many.
#[derive(Clone, Copy)]
struct Depth {
    index: usize,
    count: usize,
}

impl Depth {
    fn is_in_first(self, parts: usize) -> bool {
        self.index < self.count / parts
    }

    /// Whether it is in the first eighth or the last.
    fn is_outer(self) -> bool {
        self.is_in_first(8) || self.index >= 7 * self.count / 8
    }

    /// The outer ones, and every third between them.
    fn is_favoured(self) -> bool {
        self.is_outer() || (self.index - self.count / 8) % 3 == 2
    }
}

/// What the recipes ask about a model.
struct Traits {
    /// Whether four or more heads of queries share each head of keys.
    shares_keys_widely: bool,
    experts: usize,
    /// llama.cpp has rules of its own for Falcon and for eight experts. They are left out here, and with them
    /// the usual rules that they replace, so that no tensor is taken for larger than it is.
    is_falcon: bool,
}

impl Recipe {
    /// All of them, about from the smallest to the largest.
    pub const ALL: &[Self] = &[
        Self::IQ2_M,
        Self::Q2_K_S,
        Self::IQ3_XS,
        Self::Q3_K_S,
        Self::IQ3_M,
        Self::Q3_K_M,
        Self::Q3_K_L,
        Self::Q4_K_S,
        Self::Q4_K_M,
        Self::Q5_K_S,
        Self::Q5_K_M,
    ];

    /// Its `general.file_type`, and the type of most matrices.
    fn label_and_base(self) -> (u32, Ggml) {
        match self {
            Self::IQ2_M => (29, Ggml::IQ2_S),
            Self::Q2_K_S => (21, Ggml::Q2_K),
            Self::IQ3_XS => (22, Ggml::IQ3_S),
            Self::IQ3_M => (27, Ggml::IQ3_S),
            Self::Q3_K_S => (11, Ggml::Q3_K),
            Self::Q3_K_M => (12, Ggml::Q3_K),
            Self::Q3_K_L => (13, Ggml::Q3_K),
            Self::Q4_K_S => (14, Ggml::Q4_K),
            Self::Q4_K_M => (15, Ggml::Q4_K),
            Self::Q5_K_S => (16, Ggml::Q5_K),
            Self::Q5_K_M => (17, Ggml::Q5_K),
        }
    }

    /// Makes the tensors of a model take no more than llama.cpp gives them, and labels the file. The model
    /// comes from [`convert`](super::convert), with options that have a [`size`](packmat_tensor::PackOptions::size).
    ///
    /// If those options have, or `will_be_measured` and so get, a calibration with sensitivities, the
    /// types are chosen by those. Otherwise each matrix gets the type that llama.cpp gives it.
    ///
    /// # Errors
    ///
    /// It fails unless the tensors are a model of llama.cpp.
    pub fn apply(self, model: &mut Conversion, will_be_measured: bool) -> Result<(), Error> {
        let Conversion { store, options, .. } = model;
        let known = Metadata::of(store)?.zip(unquantized::architecture(store)?);
        let Some((mut metadata, architecture)) = known.filter(|_| is_model(store)) else {
            let message = format!(
                "{self} is a mix for the language models that llama.cpp runs, and this is none"
            );
            return Err(store.locate(Error::unsupported(message)));
        };
        let types = self.types(store.entries(), &metadata, &architecture);
        let entries = store.entries().iter().zip(types);
        if will_be_measured || options.has_sensitivities() {
            let mut bytes = 0;
            for (entry, encoding) in entries {
                let dtype = match encoding {
                    Some(Encoding::Ggml(codec)) => DType::Ggml(codec),
                    Some(_) => DType::F16,
                    None => options.dtype_for(entry)?,
                };
                bytes += dtype.size_of(entry.shape().count()) as u64;
            }
            options.limit_tensors_to(bytes);
        } else {
            *options = options.clone().codec(self.label_and_base().1);
            for (entry, encoding) in entries {
                if let Some(encoding) = encoding.filter(|_| options.governs(entry)) {
                    options.preset(entry.name(), encoding);
                }
            }
        }
        metadata.insert(file_type::KEY, self.label_and_base().0);
        file_type::attach(&metadata, store);
        Ok(())
    }

    /// What llama.cpp makes of each tensor, given an importance matrix. Those that it copies have none.
    fn types(
        self,
        entries: &[Entry],
        metadata: &Metadata,
        architecture: &str,
    ) -> Vec<Option<Encoding>> {
        let number = |key: &str| {
            let value = metadata.get(&format!("{architecture}.{key}"));
            value.and_then(|value| value.to_string().parse::<usize>().ok())
        };
        let heads = number("attention.head_count").zip(number("attention.head_count_kv"));
        let traits = Traits {
            shares_keys_widely: heads
                .is_some_and(|(queries, keys)| keys > 0 && queries / keys >= 4),
            experts: number("expert_count").unwrap_or(0),
            is_falcon: architecture == "falcon",
        };
        let is_tied = entries.iter().all(|entry| entry.name() != OUTPUT);
        let is_value = |entry: &&Entry| role(entry.name(), is_tied) == Role::Value;
        let mut value_layers = Vec::from_iter(entries.iter().filter(is_value).map(layer));
        value_layers.sort_unstable();
        let type_of = |entry: &Entry| {
            let role = role(entry.name(), is_tied);
            let depth = match role {
                Role::Value => Depth {
                    index: value_layers.partition_point(|&other| other < layer(entry)),
                    count: value_layers.len(),
                },
                _ => Depth { index: layer(entry), count: number("block_count").unwrap_or(0) },
            };
            let [rows, cols] = entry.shape().rows_and_cols();
            let is_quantized = entry.is_real()
                && rows > 1
                && !unquantized::is_unquantized(architecture, entry.name());
            is_quantized.then(|| holding(self.type_for(role, depth, &traits), role, cols))
        };
        entries.iter().map(type_of).collect()
    }

    fn type_for(self, role: Role, depth: Depth, traits: &Traits) -> Ggml {
        use Recipe::*;
        use Role::*;
        let has_small_values = traits.shares_keys_widely;
        match (self, role) {
            (IQ2_M, Output) => Ggml::Q5_K,
            (_, Output) => Ggml::Q6_K,

            (IQ2_M, Value) if has_small_values || traits.experts >= 4 => Ggml::Q4_K,
            (IQ2_M, Embedding | Value | AttentionOutput) => Ggml::IQ3_S,
            (IQ2_M, Down) if depth.is_in_first(8) => Ggml::IQ3_S,

            (Q2_K_S | IQ3_XS, Value) if has_small_values => Ggml::Q4_K,
            (Q3_K_M, Value) if depth.index < 2 => Ggml::Q5_K,
            (IQ3_M | Q3_K_M, Value) => Ggml::Q4_K,
            (Q3_K_L, Value) => Ggml::Q5_K,
            (Q4_K_S, Value) if depth.index < 4 => Ggml::Q5_K,
            (Q4_K_M | Q5_K_M, Value) if depth.is_favoured() => Ggml::Q6_K,

            (IQ3_XS, QueryOrKey) => Ggml::IQ3_XXS,
            (IQ3_XS, GateOrUp) if !depth.is_outer() => Ggml::IQ3_XXS,

            (_, Down | AttentionOutput) if traits.is_falcon => self.label_and_base().1,
            (Q2_K_S | IQ3_M, Down) if depth.is_in_first(8) => Ggml::Q4_K,
            (Q3_K_M, Down) if depth.is_in_first(16) => Ggml::Q5_K,
            (Q3_K_M, Down) => Ggml::Q4_K,
            (Q3_K_L, Down) => Ggml::Q5_K,
            (Q4_K_S, Down) if depth.is_in_first(8) => Ggml::Q5_K,
            (Q4_K_M | Q5_K_M, Down) if depth.is_favoured() => Ggml::Q6_K,

            (IQ3_M | Q3_K_M, AttentionOutput) => Ggml::Q4_K,
            (Q3_K_L, AttentionOutput) if traits.experts != 8 => Ggml::Q5_K,
            _ => self.label_and_base().1,
        }
    }
}

fn role(name: &str, is_tied: bool) -> Role {
    let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    match name {
        OUTPUT => Role::Output,
        EMBEDDING | "per_layer_token_embd.weight" if is_tied => Role::Output,
        EMBEDDING | "per_layer_token_embd.weight" => Role::Embedding,
        _ if has(&["attn_v.weight", "attn_qkv.weight", "attn_kv_b.weight"]) => Role::Value,
        _ if has(&["attn_q.weight", "attn_k.weight"]) => Role::QueryOrKey,
        _ if has(&["attn_output.weight"]) => Role::AttentionOutput,
        _ if has(&["ffn_gate", "ffn_up"]) => Role::GateOrUp,
        _ if has(&["ffn_down"]) => Role::Down,
        _ => Role::Other,
    }
}

fn layer(entry: &Entry) -> usize {
    let number = entry.name().strip_prefix("blk.").and_then(|rest| rest.split('.').next());
    number.and_then(|number| number.parse().ok()).unwrap_or(0)
}

/// What llama.cpp falls back to if rows of `cols` are not whole blocks of `codec`. That is often larger than
/// what packmat itself takes.
fn holding(codec: Ggml, role: Role, cols: usize) -> Encoding {
    let with_short_blocks = match codec {
        _ if role == Role::Output => Ggml::Q8_0,
        Ggml::Q2_K | Ggml::Q3_K => Ggml::Q4_0,
        Ggml::Q4_K => Ggml::Q5_0,
        Ggml::Q5_K => Ggml::Q5_1,
        Ggml::Q6_K => Ggml::Q8_0,
        _ => Ggml::IQ4_NL,
    };
    let fitting =
        [codec, with_short_blocks].into_iter().find(|codec| codec.check_cols(cols).is_ok());
    fitting.map_or(Codec::F16.into(), Encoding::from)
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Recipe {
    type Err = Error;

    /// By its name in either case.
    fn from_str(text: &str) -> Result<Self, Error> {
        let named = Self::ALL.iter().find(|recipe| recipe.to_string().eq_ignore_ascii_case(text));
        named.copied().ok_or_else(|| {
            let names = Vec::from_iter(Self::ALL.iter().map(Self::to_string));
            Error::invalid(format!("unknown recipe {text:?}; the recipes are {}", names.join(", ")))
        })
    }
}
