//! The tensors of a model, and how they differ between the two worlds.

use packmat_tensor::{Entry, Store, Tensor};

use crate::gather::gather;
use crate::transformer::{Config, Module, Place, Projection, RopePairs};
use crate::{Error, text_model};

pub(in crate::gguf) const EMBEDDING: &str = "token_embd.weight";
pub(in crate::gguf) const OUTPUT: &str = "output.weight";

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

/// A tensor that both worlds have, or all of a layer's experts.
pub(super) enum Item {
    Tensor(Part),
    ExpertsOfLayer(usize),
}

/// All that a model has. A bias follows its matrix.
pub(super) fn items(config: &Config) -> Vec<Item> {
    let table = |(hugging_face, gguf)| {
        Item::Tensor(Part::new(
            hugging_face,
            gguf,
            Role::Matrix,
            &[config.vocabulary, config.model_dim],
        ))
    };
    let mut items = vec![table(TABLES[0])];
    for layer in 0..config.layers.len() {
        let tensors = |modules: &[Module], role| {
            let parts = modules.iter().flat_map(|&module| parts_of(config, layer, module, role));
            Vec::from_iter(parts.map(Item::Tensor))
        };
        items.extend(tensors(&Module::MATRICES, Role::Matrix));
        items.extend(config.mixture.map(|_| Item::ExpertsOfLayer(layer)));
        items.extend(tensors(&Module::NORMS, Role::Norm));
    }
    let last_norm =
        Part::new("model.norm.weight", "output_norm.weight", Role::Norm, &[config.model_dim]);
    items.push(Item::Tensor(last_norm));
    items.extend((!config.tied_output).then(|| table(TABLES[1])));
    items
}

fn parts_of(config: &Config, layer: usize, module: Module, role: Role) -> Vec<Part> {
    let Some(Place { hugging_face, gguf, shape, has_bias }) = config.place(layer, module) else {
        return Vec::new();
    };
    let is_reordered = config.architecture.gguf_pairs == RopePairs::Neighbours
        && matches!(module, Module::Query | Module::Key);
    let part = |ending: &str, role, shape: &[usize]| Part {
        is_reordered,
        ..Part::new(format!("{hugging_face}.{ending}"), format!("{gguf}.{ending}"), role, shape)
    };
    let bias = has_bias.then(|| part("bias", Role::Bias, &shape[..1]));
    [part("weight", role, &shape)].into_iter().chain(bias).collect()
}

/// The module of a layer's router in a GGUF file.
pub(super) const ROUTER: &str = "ffn_gate_inp";
/// Those of its stacks, for each [`Projection`].
pub(super) const STACKS: [&str; 3] = ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];

/// Each name of a matrix within a layer of a checkpoint, with llama.cpp's module for it.
fn matrix_names() -> impl Iterator<Item = (String, &'static str)> {
    let dense = Module::MATRICES.map(|module| module.names(false));
    let stacks = Projection::ALL.into_iter().zip(STACKS);
    let stacks = stacks
        .flat_map(|(projection, gguf)| projection.stack_names().map(move |name| (name, gguf)));
    dense
        .into_iter()
        .map(|[hugging_face, gguf]| (format!("{hugging_face}.weight"), gguf))
        .chain(stacks)
}

/// llama.cpp's name for a matrix of any of the architectures. A fused stack has two.
pub(in crate::gguf) fn gguf_names(name: &str) -> Vec<String> {
    let name = name.replacen("language_model.", "", 1);
    let name = name.strip_prefix("model.").unwrap_or(&name);
    let Some((layer, within)) = name.strip_prefix("layers.").and_then(|rest| rest.split_once('.'))
    else {
        let tables = TABLES
            .iter()
            .filter(|(hugging_face, _)| hugging_face.trim_start_matches("model.") == name);
        return tables.map(|(_, gguf)| (*gguf).into()).collect();
    };
    let found = matrix_names().filter(|(hugging_face, _)| hugging_face == within);
    found.map(|(_, gguf)| format!("blk.{layer}.{gguf}.weight")).collect()
}

/// The tensors of a GGUF file that hold the matrix which a checkpoint calls `name`, and perhaps others too.
#[doc(hidden)]
pub fn stored_names(store: &Store, name: &str) -> Vec<String> {
    const FUSED: [(&[&str], &str); 2] = [
        (&[".attn_q.", ".attn_k.", ".attn_v."], ".attn_qkv."),
        (&[".ffn_gate_exps.", ".ffn_up_exps."], ".ffn_gate_up_exps."),
    ];
    let stored = |name: String| {
        let fused = FUSED
            .iter()
            .flat_map(|(parts, whole)| parts.iter().map(|part| name.replace(part, whole)));
        [name.clone()].into_iter().chain(fused).find(|name| store.get(name).is_ok())
    };
    let mut names = Vec::from_iter(gguf_names(name).into_iter().filter_map(stored));
    names.dedup();
    names
}

/// The other way round from [`gguf_names`]. A stack has a name in each form of each architecture.
pub(in crate::gguf) fn hugging_face_names(name: &str) -> Vec<String> {
    let in_layer =
        name.strip_prefix("blk.").and_then(|rest| rest.strip_suffix(".weight")?.split_once('.'));
    let Some((layer, module)) = in_layer else {
        let tables = TABLES.iter().filter(|(_, gguf)| *gguf == name);
        return tables.map(|(hugging_face, _)| (*hugging_face).into()).collect();
    };
    let found = matrix_names().filter(|(_, gguf)| *gguf == module);
    found.map(|(hugging_face, _)| format!("model.layers.{layer}.{hugging_face}")).collect()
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
