//! A model's settings as GGUF's keys.

use super::{ARCHITECTURE_KEY, MOST_EXPERTS, MOST_LAYERS, MULTIPLIERS, name_of, query_divisor};
use crate::Error;
use crate::gguf::{Metadata, Value};
use crate::transformer::{BiasRule, Config, Reach, Rope, Scaling};

fn refusal(what: &str) -> Error {
    Error::unsupported(format!(
        "llama.cpp would not run it rightly, since GGUF cannot say that {what}"
    ))
}

/// It fails if the model differs from what llama.cpp assumes.
pub(super) fn metadata(config: &Config, notes: &mut Vec<String>) -> Result<Metadata, Error> {
    check(config)?;
    let architecture = config.architecture;
    let mut metadata = Metadata::default();
    metadata.insert(ARCHITECTURE_KEY, name_of(architecture));
    let mut set = |name: &str, value: Value| {
        metadata.insert(&format!("{}.{name}", name_of(architecture)), value)
    };
    for (name, size) in [
        ("context_length", context(config, notes)),
        ("embedding_length", config.model_dim),
        ("block_count", config.layers.len()),
        (
            "feed_forward_length",
            config.mixture.map_or(config.hidden_dim, |mixture| mixture.stated_hidden_dim),
        ),
        ("attention.head_count", config.heads),
        ("attention.head_count_kv", config.kv_heads),
        ("attention.key_length", config.head_dim),
        ("attention.value_length", config.head_dim),
        ("rope.dimension_count", config.head_dim),
        ("vocab_size", config.vocabulary),
    ] {
        set(name, count(size));
    }
    set("attention.layer_norm_rms_epsilon", config.epsilon.into());
    if let Some((mixture, names)) = config.mixture.zip(architecture.experts) {
        set("expert_count", count(mixture.experts));
        set("expert_used_count", count(mixture.per_token));
        if names.has_qwen_settings {
            set("expert_feed_forward_length", count(config.hidden_dim));
        }
    }
    if architecture.has_multipliers {
        let values = [
            config.embedding_scale,
            config.query_scale,
            config.residual_scale,
            config.logit_divisor,
        ];
        MULTIPLIERS.into_iter().zip(values).for_each(|((key, _), value)| set(key, value.into()));
    }

    let full = config.layers.iter().find(|layer| layer.window.is_none());
    let Rope { base, scaling } = &full.unwrap_or(&config.layers[0]).rope;
    set("rope.freq_base", (*base as f32).into());
    match *scaling {
        Scaling::None | Scaling::Divisors(_) => {}
        Scaling::Linear(factor) => {
            set("rope.scaling.type", "linear".into());
            set("rope.scaling.factor", (factor as f32).into());
        }
        Scaling::Yarn { factor, original_context } => {
            set("rope.scaling.type", "yarn".into());
            set("rope.scaling.factor", (factor as f32).into());
            set("rope.scaling.original_context_length", count(original_context));
        }
    }

    if architecture.is_gemma {
        let sliding =
            config.layers.iter().find_map(|Reach { window, rope }| Some(((*window)?, rope)));
        if let Some((window, rope)) = sliding {
            set("attention.sliding_window", count(window));
            set("attention.sliding_window_pattern", count(period(config)?));
            set("rope.freq_base_swa", (rope.base as f32).into());
        }
        if full.is_none() {
            notes.push("it has only sliding layers, on which llama.cpp's build 9222 and earlier ones abort".into());
        }
        if let Some(cap) = config.logit_cap {
            set("final_logit_softcapping", cap.into());
        }
    }
    Ok(metadata)
}

/// llama.cpp has sliding windows only for Gemma. Other models are right as long as no window is full.
fn context(config: &Config, notes: &mut Vec<String>) -> usize {
    let windows = config.layers.iter().filter_map(|layer| layer.window);
    match windows.min().filter(|&window| window < config.context && !config.architecture.is_gemma) {
        Some(window) => {
            notes.push(format!(
                "llama.cpp ignores this model's sliding_window, so its context is given as {window} tokens, not {}",
                config.context
            ));
            window
        }
        None => config.context,
    }
}

fn count(size: usize) -> Value {
    Value::U32(size.try_into().unwrap_or(u32::MAX))
}

/// After how many layers a full one comes again.
fn period(config: &Config) -> Result<usize, Error> {
    let is_full = || config.layers.iter().map(|layer| layer.window.is_none());
    let period = is_full().take_while(|is_full| !is_full).count() + 1;
    let is_regular =
        (1..).zip(is_full()).all(|(number, is_full)| is_full == (number % period == 0));
    if is_regular { Ok(period) } else { Err(refusal("its layer_types have no period")) }
}

fn check(config: &Config) -> Result<(), Error> {
    let Config { architecture, mixture, model_dim, heads, head_dim, biases, ref layers, .. } =
        *config;
    Error::check_limit("the number of layers for llama.cpp", layers.len() as u64, MOST_LAYERS)?;
    let experts = mixture.map_or(0, |mixture| mixture.experts);
    Error::check_limit("the number of experts for llama.cpp", experts as u64, MOST_EXPERTS)?;
    let query_divisor = query_divisor(architecture, layers.len(), model_dim, heads, head_dim);
    let any_layer = |has: &dyn Fn(&Reach) -> bool| layers.iter().any(has);
    let is_gemma = architecture.is_gemma;
    let differences = [
        (
            !architecture.has_multipliers
                && config.query_scale != (query_divisor as f32).sqrt().recip(),
            "its query_pre_attn_scalar is not the usual one",
        ),
        (
            architecture.biases == BiasRule::AttentionInputs && heads * head_dim != model_dim,
            "its heads do not fill hidden_size",
        ),
        (architecture.has_head_norms && biases.attention_output, "it has attention_bias"),
        (mixture.is_some_and(|mixture| !mixture.normalizes), "its norm_topk_prob is false"),
        (
            mixture.is_some()
                && any_layer(&|layer| layer.window.is_some_and(|window| window < config.context)),
            "it has a sliding_window",
        ),
        (
            !is_gemma && any_layer(&|layer| layer.rope != layers[0].rope),
            "its layers differ in their rope",
        ),
        (
            is_gemma
                && any_layer(&|layer| {
                    layer.window.is_some() && layer.rope.scaling != Scaling::None
                }),
            "its sliding layers scale their rope",
        ),
        (
            name_of(architecture) != "llama"
                && any_layer(&|layer| matches!(layer.rope.scaling, Scaling::Divisors(_))),
            "it has that kind of rope_scaling",
        ),
    ];
    differences.iter().find(|(differs, _)| *differs).map_or(Ok(()), |(_, what)| Err(refusal(what)))
}
