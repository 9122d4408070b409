//! Refusing the keys that would change a model's arithmetic, and that are not implemented.

use super::{MULTIPLIERS, name_of};
use crate::Error;
use crate::gguf::{Metadata, Value};
use crate::transformer::Architecture;

/// Each key that starts so changes the arithmetic, unless it is known not to.
const ARITHMETIC_PREFIXES: [&str; 2] = ["rope.", "attention."];

/// The keys with those prefixes that are read, or that say nothing about the arithmetic.
const UNDERSTOOD: [&str; 20] = [
    "attention.causal",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.freq_base_swa",
    "rope.global.freq_base",
    "rope.local.freq_base",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
];

/// `query_scale` is what the model multiplies its scores by.
pub(super) fn refuse(
    metadata: &Metadata,
    architecture: &Architecture,
    head_dim: usize,
    query_scale: f64,
) -> Result<(), Error> {
    let prefix = format!("{}.", name_of(architecture));
    for name in metadata.keys().filter_map(|key| key.strip_prefix(&prefix)) {
        // The values with which a key changes nothing.
        let neutral: &[f64] = match name {
            _ if UNDERSTOOD.contains(&name) => continue,
            _ if architecture.has_multipliers
                && MULTIPLIERS.iter().any(|(key, _)| *key == name) =>
            {
                continue;
            }
            // The one function, softmax, has the number 1, and 0 stands for no choice.
            "expert_weights_scale" | "expert_gating_func" | "expert_group_count" => &[0.0, 1.0],
            "expert_weights_norm" if architecture.experts.is_some() => &[1.0],
            "attn_logit_softcapping" | "final_logit_softcapping" if architecture.is_gemma => {
                continue;
            }
            "attn_logit_softcapping" | "final_logit_softcapping" | "use_parallel_residual" => {
                &[0.0]
            }
            "attention.clamp_kqv"
            | "attention.max_alibi_bias"
            | "rope.scaling.yarn_log_multiplier" => &[0.0],
            "embedding_scale" | "logit_scale" | "residual_scale" | "rope.freq_scale" => &[0.0, 1.0],
            "attention.scale" => &[0.0, query_scale],
            "attention.key_length_swa"
            | "attention.value_length_swa"
            | "rope.dimension_count_swa" => &[head_dim as f64],
            "rope.scaling.yarn_beta_fast" | "rope.scaling.beta_fast" => &[32.0],
            "rope.scaling.yarn_beta_slow" | "rope.scaling.beta_slow" => &[1.0],
            "rope.scaling.yarn_attn_factor" | "rope.scaling.extrapolation_factor" => &[1.0],
            "rope.scaling.yarn_ext_factor" => &[-1.0, 1.0],
            "hidden_activation" => &[],
            _ if ARITHMETIC_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) => &[],
            _ => continue,
        };
        let key = format!("{prefix}{name}");
        let Some(value) = metadata.get(&key) else { continue };
        let is_near =
            |number: f64| neutral.iter().any(|usual| (number - usual).abs() <= 1e-6 * usual.abs());
        if !as_number(&value).is_some_and(is_near) {
            return Err(Error::unsupported(format!(
                "its key {key} is {value}, which is not implemented"
            )));
        }
    }
    Ok(())
}

fn as_number(value: &Value) -> Option<f64> {
    match *value {
        Value::F32(number) => Some(number.into()),
        Value::U32(number) => Some(number.into()),
        Value::I32(number) => Some(number.into()),
        Value::Bool(flag) => Some(flag.into()),
        _ => None,
    }
}
