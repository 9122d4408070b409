//! Language models, between llama.cpp's form and Hugging Face's.

mod anatomy;
mod from_checkpoint;
mod pooling;
mod read_settings;
mod to_checkpoint;
mod unknown_keys;
mod write_settings;

pub use anatomy::stored_names;
pub(super) use anatomy::{EMBEDDING, OUTPUT, gguf_names, hugging_face_names};
pub(super) use from_checkpoint::{Converted, from_checkpoint};
pub(super) use read_settings::add_llama_cpps_bases;
pub use to_checkpoint::{in_place, tensors_in_place, to_hugging_face};

use std::collections::BTreeMap;

use packmat_tensor::Store;

use crate::side_files::{CONFIG_FILE, GGUF_METADATA_FILE};
use crate::transformer::Architecture;

const MOST_LAYERS: usize = 512;
const MOST_EXPERTS: usize = 1024;
/// Granite's keys, and the settings of `config.json` that they hold.
const MULTIPLIERS: [(&str, &str); 4] = [
    ("embedding_scale", "embedding_multiplier"),
    ("attention.scale", "attention_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];
pub(super) const ARCHITECTURE_KEY: &str = "general.architecture";
/// The tensor that holds [`Scaling::Divisors`](crate::transformer::Scaling::Divisors).
const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// Whether `store` came from a GGUF file, and holds a language model under llama.cpp's names.
#[doc(hidden)]
pub fn is_model(store: &Store) -> bool {
    store.get(EMBEDDING).is_ok() && store.files().any(|(name, _)| name == GGUF_METADATA_FILE)
}

/// Whether the tensors of `store` are those of a GGUF file. A folder that was unpacked from one may have
/// kept its [`GGUF_METADATA_FILE`] when it got a checkpoint's weights.
#[doc(hidden)]
pub fn describes_tensors(store: &Store) -> bool {
    let has = |file: &str| store.files().any(|(name, _)| name == file);
    is_model(store) || has(GGUF_METADATA_FILE) && !has(CONFIG_FILE)
}

/// The strings that say what a model is, such as its name and its licence. Both forms keep them.
fn description(store: &Store) -> BTreeMap<String, String> {
    let mut strings = store.metadata().clone();
    strings.retain(|key, _| key.starts_with("general.") && key != ARCHITECTURE_KEY);
    strings
}

/// llama.cpp's name for an architecture that it has.
fn name_of(architecture: &Architecture) -> &'static str {
    architecture.gguf_name.expect("only those with a name are converted")
}

/// All the names, as in a sentence.
pub(super) fn known_names() -> String {
    let mut names = Vec::from_iter(Architecture::ALL.iter().filter_map(|known| known.gguf_name));
    names.dedup();
    let last = names.pop().unwrap_or_default();
    format!("{} and {last}", names.join(", "))
}

/// What a model divides its scores by the root of, unless it has Granite's key for that. llama.cpp tells
/// the one exception, Gemma 3 27B, by its depth.
fn query_divisor(
    architecture: &Architecture,
    layers: usize,
    model_dim: usize,
    heads: usize,
    head_dim: usize,
) -> usize {
    if architecture.is_gemma && layers == 62 { model_dim / heads.max(1) } else { head_dim }
}
