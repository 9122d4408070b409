//! The tensors that llama.cpp never quantizes, in any architecture.
//!
//! Some are too sensitive, and for others it has only operations on f32, and aborts on any other type.

use packmat_tensor::{Entry, PackOptions, Sensitive, Store};

use super::model::ARCHITECTURE_KEY;
use super::{Metadata, describes_tensors};
use crate::Error;

const NAMES: [&str; 2] = ["position_embd.weight", "token_types.weight"];
/// What a name may contain.
const PARTS: [&str; 12] = [
    "altup",
    "laurel",
    "per_layer_model_proj",
    ".position_embd",
    ".rel_pos",
    ".patch_embd",
    ".patch_merger",
    "sam.pos_embd",
    "sam.neck.",
    "sam.net_",
    "a.rvq.codebook",
    "mm.a.code_embd",
];
/// What may stand before `.weight`.
const MODULES: [&str; 6] =
    ["_norm", "ffn_gate_inp", "ffn_gate_tid2eid", "indexer.k_proj", "indexer.q_proj", "attn_rel_b"];
/// What may stand between RWKV's `time_mix_` and `.weight`.
const TIME_MIXES: [&str; 15] = [
    "first",
    "w0",
    "w1",
    "w2",
    "v0",
    "v1",
    "v2",
    "a0",
    "a1",
    "a2",
    "g1",
    "g2",
    "decay_w1",
    "decay_w2",
    "lerp_fused",
];
const GLM5_NEXT_PARTS: [&str; 6] = [
    "hc_",
    "indexer.attn_q_b",
    "indexer.attn_k",
    "indexer.proj",
    "indexer_compressor_gate",
    "indexer_compressor_ape",
];
const GLM5_NEXT_MODULES: [&str; 8] = [
    "ssm_f_a",
    "ssm_f_b",
    "ssm_g_a",
    "ssm_g_b",
    "ssm_beta",
    "attn_kv_a_mqa",
    "attn_k_b",
    "attn_v_b",
];

/// Has `options` keep those tensors, if `store` is a model of llama.cpp.
///
/// # Errors
///
/// It fails if its keys are damaged.
#[doc(hidden)]
pub fn spare_unquantized(store: &Store, options: &mut PackOptions) -> Result<(), Error> {
    let Some(architecture) = architecture(store)? else { return Ok(()) };
    for entry in store.entries().iter().filter(|entry| is_unquantized(&architecture, entry.name()))
    {
        options.spare(entry.name(), Sensitive::KeptByLlamaCpp);
    }
    Ok(())
}

/// That of a model under llama.cpp's names.
pub(super) fn architecture(store: &Store) -> Result<Option<String>, Error> {
    let metadata = Metadata::of(store)?.filter(|_| describes_tensors(store));
    Ok(metadata.and_then(|metadata| metadata.get(ARCHITECTURE_KEY)).map(|name| name.to_string()))
}

/// Whether llama.cpp uses it in an operation that takes only f32.
pub(super) fn needs_f32(entry: &Entry) -> bool {
    let name = entry.name();
    let is_parameter = name.ends_with("_norm.weight")
        || name.ends_with(".bias")
        || name.starts_with("blk.") && !name.ends_with("weight");
    entry.is_real() && (entry.shape().len() == 1 || is_parameter || is_filter(name))
}

/// Whether it holds the filters of Mamba or LFM2.
fn is_filter(name: &str) -> bool {
    name.contains("ssm_conv1d") || name.contains("shortconv.conv.weight")
}

pub(super) fn is_unquantized(architecture: &str, name: &str) -> bool {
    let contains_any = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    let module = name.strip_suffix(".weight").unwrap_or_default();
    let is_any_module = |endings: &[&str]| endings.iter().any(|ending| module.ends_with(ending));
    let is_time_mix =
        module.rsplit_once("time_mix_").is_some_and(|(_, mix)| TIME_MIXES.contains(&mix));
    !name.ends_with("weight")
        || is_filter(name)
        || NAMES.contains(&name)
        || contains_any(&PARTS)
        || is_any_module(&MODULES)
        || is_time_mix
        || architecture == "glm5-next"
            && (contains_any(&GLM5_NEXT_PARTS) || is_any_module(&GLM5_NEXT_MODULES))
}
