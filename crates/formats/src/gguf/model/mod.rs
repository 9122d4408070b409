//! Models of four architectures, between llama.cpp's form and Hugging Face's.

mod anatomy;
mod from_checkpoint;
mod pooling;
mod read_settings;
mod to_checkpoint;
mod unknown_keys;
mod write_settings;

pub(super) use anatomy::{EMBEDDING, OUTPUT, gguf_name, hugging_face_name};
pub(super) use from_checkpoint::{Converted, from_checkpoint};
pub(super) use read_settings::add_llama_cpps_bases;
pub use to_checkpoint::{in_place, to_hugging_face};

use std::collections::BTreeMap;

use packmat_tensor::Store;

use crate::side_files::{CONFIG_FILE, GGUF_METADATA_FILE};
use crate::transformer::Family;

const MOST_LAYERS: usize = 512;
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

/// A family under the names that it has in both worlds.
#[derive(Clone, Copy)]
pub(super) struct Architecture {
    family: Family,
    /// It also starts the keys of the settings.
    name: &'static str,
    model_type: &'static str,
    class: &'static str,
}

const ARCHITECTURES: [Architecture; 4] = [
    Architecture {
        family: Family::Llama,
        name: "llama",
        model_type: "llama",
        class: "LlamaForCausalLM",
    },
    Architecture {
        family: Family::Qwen2,
        name: "qwen2",
        model_type: "qwen2",
        class: "Qwen2ForCausalLM",
    },
    Architecture {
        family: Family::Qwen3,
        name: "qwen3",
        model_type: "qwen3",
        class: "Qwen3ForCausalLM",
    },
    Architecture {
        family: Family::Gemma3,
        name: "gemma3",
        model_type: "gemma3_text",
        class: "Gemma3ForCausalLM",
    },
];

impl Architecture {
    pub(super) fn of_family(family: Family) -> Option<Self> {
        ARCHITECTURES.into_iter().find(|known| known.family == family)
    }

    /// All the names, as in a sentence.
    pub(super) fn names() -> String {
        let [others @ .., last] = ARCHITECTURES.map(|known| known.name);
        format!("{} and {last}", others.join(", "))
    }

    /// What a model divides its scores by the root of. No key holds it, so llama.cpp tells the one
    /// exception, Gemma 3 27B, by its depth.
    fn query_divisor(
        self,
        layers: usize,
        model_dim: usize,
        heads: usize,
        head_dim: usize,
    ) -> usize {
        if self.family == Family::Gemma3 && layers == 62 {
            model_dim / heads.max(1)
        } else {
            head_dim
        }
    }
}
