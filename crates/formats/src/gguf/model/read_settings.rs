//! GGUF's keys as a `config.json`.

use packmat_tensor::Store;
use serde_json::{Value, json};

use super::{
    EMBEDDING, MOST_EXPERTS, MOST_LAYERS, MULTIPLIERS, OUTPUT, ROPE_DIVISORS, known_names,
    query_divisor, unknown_keys,
};
use crate::Error;
use crate::gguf::Metadata;
use crate::gguf::keys::Keys;
use crate::transformer::{Architecture, Attention, BiasRule, Scaling};

const USUAL_BASE: f64 = 10_000.0;
/// llama.cpp's key for the base of the full layers, and ollama's.
const BASE_KEYS: [&str; 2] = ["rope.freq_base", "rope.global.freq_base"];
/// The same for the sliding layers.
const SLIDING_BASE_KEYS: [&str; 2] = ["rope.freq_base_swa", "rope.local.freq_base"];

pub(super) fn config(metadata: &Metadata, store: &Store) -> Result<Value, Error> {
    let name: String = Keys::new(metadata, "general").required("architecture")?;
    let keys = Keys::new(metadata, &name);
    let architecture = architecture(&name, &keys)?;
    if keys.optional("attention.causal")? == Some(false) {
        return Err(Error::unsupported("its attention is not causal, which is not implemented"));
    }
    let size = |name| keys.required::<u32>(name).map(|size| size as usize);
    let size_or = |name, usual| {
        keys.optional::<u32>(name).map(|size| size.map_or(usual, |size| size as usize))
    };
    let model_dim = size("embedding_length")?;
    let heads = size("attention.head_count")?;
    let head_dim = size_or("attention.key_length", model_dim / heads.max(1))?;
    for other in ["attention.value_length", "rope.dimension_count"] {
        if size_or(other, head_dim)? != head_dim {
            let message =
                format!("its {name}.{other} is not that of its keys, which is not implemented");
            return Err(Error::unsupported(message));
        }
    }
    let layers = size("block_count")?;
    Error::check_limit("its number of layers", layers as u64, MOST_LAYERS)?;
    let context = size("context_length")?;
    let base = rope_base(&keys, BASE_KEYS)?;
    let query_divisor = query_divisor(architecture, layers, model_dim, heads, head_dim);
    unknown_keys::refuse(metadata, architecture, head_dim, (query_divisor as f64).sqrt().recip())?;

    let mut config = json!({
        "architectures": [architecture.class],
        "model_type": architecture.model_type,
        "vocab_size": store.get(EMBEDDING)?.shape().rows_and_cols()[0],
        "hidden_size": model_dim,
        "intermediate_size": size("feed_forward_length")?,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": size_or("attention.head_count_kv", heads)?,
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.required::<f64>("attention.layer_norm_rms_epsilon")?,
        "rope_theta": base,
        "rope_scaling": rope_scaling(&keys, store, base, head_dim, context)?,
        "tie_word_embeddings": store.get(OUTPUT).is_err(),
    });
    let has_bias = |module: &str| {
        store
            .entries()
            .iter()
            .any(|entry| entry.name().contains(module) && entry.name().ends_with(".bias"))
    };
    if matches!(architecture.biases, BiasRule::Attention | BiasRule::All) {
        config["attention_bias"] = has_bias(".attn_").into();
    }
    if architecture.biases == BiasRule::All {
        config["mlp_bias"] = has_bias(".ffn_").into();
    }
    if let Some(names) = architecture.experts {
        add_expert_settings(&keys, names.has_qwen_settings, &mut config)?;
    }
    if architecture.has_multipliers {
        add_multipliers(&keys, head_dim, &mut config)?;
    }
    if architecture.is_gemma {
        config["query_pre_attn_scalar"] = query_divisor.into();
        add_gemma_settings(&keys, layers, &mut config)?;
    } else {
        config["hidden_act"] = "silu".into();
        // Programs disagree on whether such a model has a window, but not about shorter texts.
        let window = size_or("attention.sliding_window", 0)?;
        if (1..context).contains(&window) {
            config["max_position_embeddings"] = window.into();
        }
    }
    Ok(config)
}

/// Mixtral has Llama's name, and is told by its experts.
fn architecture(name: &str, keys: &Keys<'_>) -> Result<&'static Architecture, Error> {
    let mut named =
        Architecture::ALL.into_iter().filter(|known| known.gguf_name == Some(name)).peekable();
    if named.peek().is_none() {
        let known = known_names();
        return Err(Error::unsupported(format!(
            "its architecture is {name:?}; packmat knows {known}"
        )));
    }
    let experts = keys.optional::<u32>("expert_count")?.unwrap_or(0);
    named.find(|known| known.experts.is_some() == (experts > 0)).ok_or_else(|| {
        Error::unsupported(format!(
            "its {name}.expert_count is {experts}, which is not implemented for {name}"
        ))
    })
}

fn add_expert_settings(
    keys: &Keys<'_>,
    has_qwen_settings: bool,
    config: &mut Value,
) -> Result<(), Error> {
    let [experts, per_token] =
        [keys.required::<u32>("expert_count")?, keys.required("expert_used_count")?];
    Error::check_limit("its expert_count", experts.into(), MOST_EXPERTS)?;
    if !(1..=experts).contains(&per_token) {
        let message = format!(
            "its expert_used_count is {per_token}, but must be from 1 to its expert_count, {experts}"
        );
        return Err(Error::invalid(message));
    }
    config[if has_qwen_settings { "num_experts" } else { "num_local_experts" }] = experts.into();
    config["num_experts_per_tok"] = per_token.into();
    if has_qwen_settings {
        let usual = keys.required::<u32>("feed_forward_length")? / per_token;
        config["moe_intermediate_size"] =
            keys.optional("expert_feed_forward_length")?.unwrap_or(usual).into();
        config["norm_topk_prob"] = true.into();
        config["decoder_sparse_step"] = 1.into();
        config["mlp_only_layers"] = json!([]);
    }
    Ok(())
}

/// Transformers takes 1 for each that is absent, and llama.cpp does not, so all are written.
fn add_multipliers(keys: &Keys<'_>, head_dim: usize, config: &mut Value) -> Result<(), Error> {
    if keys.optional("rope.scaling.finetuned")? == Some(false) {
        return Err(Error::unsupported(
            "its rope.scaling.finetuned switches the rope off, which is not implemented",
        ));
    }
    let usual = [Some(1.0), Some((head_dim as f64).sqrt().recip()), Some(1.0), None];
    for ((key, setting), usual) in MULTIPLIERS.into_iter().zip(usual) {
        config[setting] = match usual {
            Some(usual) => {
                keys.optional::<f64>(key)?.filter(|&value| value != 0.0).unwrap_or(usual)
            }
            None => keys.required(key)?,
        }
        .into();
    }
    Ok(())
}

fn rope_base(keys: &Keys<'_>, [first, second]: [&str; 2]) -> Result<f64, Error> {
    match (keys.optional::<f64>(first)?, keys.optional(second)?) {
        (Some(one), Some(other)) if one != other => {
            Err(Error::invalid(format!("its {first} is {one}, but its {second} is {other}")))
        }
        (one, other) => Ok(one.or(other).unwrap_or(USUAL_BASE)),
    }
}

/// Gives the bases that only ollama's keys hold llama.cpp's keys too, which would otherwise assume
/// others. It tells whether there were any.
pub(in crate::gguf) fn add_llama_cpps_bases(metadata: &mut Metadata) -> bool {
    let mut added = false;
    for [theirs, ollamas] in
        [BASE_KEYS, SLIDING_BASE_KEYS].map(|keys| keys.map(|key| format!("gemma3.{key}")))
    {
        if let (None, Some(base)) = (metadata.get(&theirs), metadata.get(&ollamas)) {
            metadata.insert(&theirs, base);
            added = true;
        }
    }
    added
}

fn add_gemma_settings(keys: &Keys<'_>, layers: usize, config: &mut Value) -> Result<(), Error> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let window = keys.optional::<u32>("attention.sliding_window")?.filter(|&window| window > 0);
    let mut is_sliding = vec![false; layers];
    if let Some(window) = window {
        config["sliding_window"] = window.into();
        if let Ok(Some(listed)) = keys.optional::<Vec<bool>>(PATTERN) {
            is_sliding.iter_mut().zip(listed).for_each(|(layer, listed)| *layer = listed);
        } else {
            let period = keys.optional::<u32>(PATTERN)?.unwrap_or(6);
            is_sliding = (1..=layers as u32).map(|number| !number.is_multiple_of(period)).collect();
        }
    }
    let kind =
        |&is_sliding: &bool| if is_sliding { Attention::Sliding } else { Attention::Full }.name();
    config["layer_types"] = is_sliding.iter().map(kind).collect();
    config["rope_local_base_freq"] = rope_base(keys, SLIDING_BASE_KEYS)?.into();
    config["final_logit_softcapping"] =
        keys.optional::<f64>("final_logit_softcapping")?.filter(|&cap| cap > 0.0).into();
    config["hidden_activation"] = "gelu_pytorch_tanh".into();
    Ok(())
}

fn rope_scaling(
    keys: &Keys<'_>,
    store: &Store,
    base: f64,
    head_dim: usize,
    context: usize,
) -> Result<Value, Error> {
    let kind = keys.optional("rope.scaling.type")?.unwrap_or_else(|| "linear".to_owned());
    // Early files have the factor under another key.
    let factor =
        keys.optional::<f64>("rope.scaling.factor")?.or(keys.optional("rope.scale_linear")?);
    let factor = factor.filter(|&factor| kind != "none" && factor != 0.0 && factor != 1.0);
    let refusal = |what: &str| {
        Err(Error::unsupported(format!("its rope has {what}, which is not implemented")))
    };
    if keys.optional::<f64>("rope.scaling.attn_factor")?.is_some_and(|gain| gain != 1.0) {
        return refusal("an attention factor");
    }
    match (store.get(ROPE_DIVISORS), factor, kind.as_str()) {
        (Ok(_), Some(_), _) => refusal("both a factor for each frequency and one for all"),
        (Ok(divisors), None, _) => Ok(settings_for_divisors(
            &divisors.expect_shape([head_dim / 2])?.to_f32()?,
            base,
            context,
        )),
        (_, None, _) => Ok(Value::Null),
        (_, Some(factor), "linear") => Ok(json!({ "rope_type": "linear", "factor": factor })),
        (_, Some(factor), "yarn") => {
            let original = keys.optional::<u32>("rope.scaling.original_context_length")?;
            let original = original.map_or(context, |original| original as usize);
            Ok(
                json!({ "rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original }),
            )
        }
        (_, Some(_), other) => refusal(&format!("the scaling {other:?}")),
    }
}

/// The file does not say what the divisors were made from. Llama 3's formula is tried with its usual
/// settings, and otherwise they are listed one by one.
fn settings_for_divisors(divisors: &[f32], base: f64, context: usize) -> Value {
    let llama3 = |original_context: usize| {
        json!({
            "rope_type": "llama3",
            "factor": divisors.last(),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": original_context,
        })
    };
    let gives_them =
        |settings: &Value| match Scaling::parse(settings, base, 2 * divisors.len(), context) {
            Some(Scaling::Divisors(found)) => {
                found.iter().zip(divisors).all(|(a, b)| (a / b - 1.0).abs() < 1e-5)
            }
            _ => false,
        };
    let contexts = [8192].into_iter().chain((4..20).map(|power| 1 << power));
    contexts.map(llama3).find(gives_them).unwrap_or_else(|| {
        json!({
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": context,
        })
    })
}
