//! The tensors of a model: their names in both worlds, their shapes, and how they differ.

use packmat_tensor::{Entry, Tensor};

use crate::gather::gather;
use crate::transformer::{Config, Family, RopePairs};
use crate::{Error, text_model};

pub(in crate::gguf) const EMBEDDING: &str = "token_embd.weight";
pub(in crate::gguf) const OUTPUT: &str = "output.weight";

/// Hugging Face's name for each module that is a matrix, and llama.cpp's.
const MATRICES: [(&str, &str); 7] = [
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];
const TABLES: [(&str, &str); 2] =
    [(text_model::EMBEDDING, EMBEDDING), (text_model::OUTPUT, OUTPUT)];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Matrix,
    Bias,
    Norm,
}

pub(super) struct Part {
    pub(super) hugging_face: String,
    pub(super) gguf: String,
    pub(super) shape: Vec<usize>,
    pub(super) role: Role,
    /// Whether llama.cpp has the rows of each head in another order.
    pub(super) is_reordered: bool,
}

impl Part {
    fn new(
        hugging_face: impl Into<String>,
        gguf: impl Into<String>,
        role: Role,
        shape: &[usize],
    ) -> Self {
        Self {
            hugging_face: hugging_face.into(),
            gguf: gguf.into(),
            shape: shape.into(),
            role,
            is_reordered: false,
        }
    }
}

/// All the tensors that a model has. A bias follows its matrix.
pub(super) fn parts(config: &Config) -> Vec<Part> {
    let table = |(hugging_face, gguf)| {
        Part::new(hugging_face, gguf, Role::Matrix, &[config.vocabulary, config.model_dim])
    };
    let mut parts = vec![table(TABLES[0])];
    for layer in 0..config.layers.len() {
        parts.extend(layer_parts(config).map(|part| Part {
            hugging_face: format!("model.layers.{layer}.{}", part.hugging_face),
            gguf: format!("blk.{layer}.{}", part.gguf),
            ..part
        }));
    }
    parts.push(Part::new(
        "model.norm.weight",
        "output_norm.weight",
        Role::Norm,
        &[config.model_dim],
    ));
    parts.extend((!config.tied_output).then(|| table(TABLES[1])));
    parts
}

fn layer_parts(config: &Config) -> impl Iterator<Item = Part> {
    let Config { family, model_dim, hidden_dim, head_dim, biases, .. } = *config;
    let queries = config.heads * head_dim;
    let keys = config.kv_heads * head_dim;
    let shapes_and_biases = [
        ([queries, model_dim], biases.attention_inputs),
        ([keys, model_dim], biases.attention_inputs),
        ([keys, model_dim], biases.attention_inputs),
        ([model_dim, queries], biases.attention_output),
        ([hidden_dim, model_dim], biases.feed_forward),
        ([hidden_dim, model_dim], biases.feed_forward),
        ([model_dim, hidden_dim], biases.feed_forward),
    ];
    let mut parts = Vec::new();
    for ((hugging_face, gguf), (shape, has_bias)) in MATRICES.into_iter().zip(shapes_and_biases) {
        let is_reordered = family == Family::Llama && ["attn_q", "attn_k"].contains(&gguf);
        let part = |ending: &str, role, shape: &[usize]| Part {
            is_reordered,
            ..Part::new(format!("{hugging_face}.{ending}"), format!("{gguf}.{ending}"), role, shape)
        };
        parts.push(part("weight", Role::Matrix, &shape));
        parts.extend(has_bias.then(|| part("bias", Role::Bias, &shape[..1])));
    }

    let mut norms = vec![("input_layernorm", "attn_norm", model_dim)];
    if family.has_head_norms() {
        norms.push(("self_attn.q_norm", "attn_q_norm", head_dim));
        norms.push(("self_attn.k_norm", "attn_k_norm", head_dim));
    }
    if family.is_gemma() {
        norms.push(("post_attention_layernorm", "post_attention_norm", model_dim));
        norms.push(("pre_feedforward_layernorm", "ffn_norm", model_dim));
        norms.push(("post_feedforward_layernorm", "post_ffw_norm", model_dim));
    } else {
        norms.push(("post_attention_layernorm", "ffn_norm", model_dim));
    }
    parts.into_iter().chain(norms.into_iter().map(|(hugging_face, gguf, len)| {
        Part::new(format!("{hugging_face}.weight"), format!("{gguf}.weight"), Role::Norm, &[len])
    }))
}

/// llama.cpp's name for a matrix of any of the architectures.
pub(in crate::gguf) fn gguf_name(name: &str) -> Option<String> {
    let name = name.replacen("language_model.", "", 1);
    let name = name.strip_prefix("model.").unwrap_or(&name);
    let is_named = |hugging_face: &str| hugging_face.trim_start_matches("model.") == name;
    if let Some((_, gguf)) = TABLES.iter().find(|(hugging_face, _)| is_named(hugging_face)) {
        return Some((*gguf).into());
    }
    let (layer, module) = name.strip_prefix("layers.")?.strip_suffix(".weight")?.split_once('.')?;
    let (_, gguf) = MATRICES.iter().find(|(hugging_face, _)| *hugging_face == module)?;
    Some(format!("blk.{layer}.{gguf}.weight"))
}

/// The other way round.
pub(in crate::gguf) fn hugging_face_name(name: &str) -> Option<String> {
    if let Some((hugging_face, _)) = TABLES.iter().find(|(_, gguf)| *gguf == name) {
        return Some((*hugging_face).into());
    }
    let (layer, module) = name.strip_prefix("blk.")?.strip_suffix(".weight")?.split_once('.')?;
    let (hugging_face, _) = MATRICES.iter().find(|(_, gguf)| *gguf == module)?;
    Some(format!("model.layers.{layer}.{hugging_face}.weight"))
}

/// `source`, whose rows turn in the other kind of pairs, with them in the order for `pairs`. Whole
/// rows move, so blocks stay intact.
pub(super) fn with_rows_for(
    pairs: RopePairs,
    source: &Entry,
    head_dim: usize,
) -> Result<Entry, Error> {
    let half = head_dim / 2;
    let origin = move |row: usize| match pairs {
        RopePairs::Neighbours => row / 2 + row % 2 * half,
        RopePairs::Halves => row % half * 2 + row / half,
    };
    let rows = source.shape()[0];
    let cols = source.shape().count() / rows;
    let place = move |row: usize| (0, (row / head_dim * head_dim + origin(row % head_dim)) * cols);
    gather(source.name(), [rows, cols], &[source], cols, place)?.reshaped(source.shape())
}

/// Gemma multiplies by 1 plus each weight of a norm. A GGUF file has the sum.
pub(super) const GEMMA_NORM_BASE: f32 = 1.0;

/// A vector in f32, with `shift` added to each value.
pub(super) fn shifted_vector(source: &Entry, shift: f32) -> Result<Entry, Error> {
    let mut values = source.to_f32()?;
    if shift != 0.0 {
        values.iter_mut().for_each(|value| *value += shift);
    }
    Ok(Entry::new(source.name(), Tensor::from_values(source.shape(), values)?))
}
