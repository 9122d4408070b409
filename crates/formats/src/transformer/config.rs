//! What `config.json` says about a model, read as Transformers reads it.

use packmat_tensor::Store;
use serde_json::{Value, json};

use super::reach::Layers;
use super::settings::Settings;
use super::{Architecture, BiasRule, Reach, RopePairs};
use crate::chat::Chat;
use crate::side_files::{ADAPTER_FILE, CONFIG_FILE};
use crate::{Error, json};

/// The products that add a bias.
#[derive(Clone, Copy, Debug)]
pub struct Biases {
    /// Those that give the queries, the keys and the values.
    pub attention_inputs: bool,
    /// The one that mixes the heads.
    pub attention_output: bool,
    /// The three of the feed-forward network.
    pub feed_forward: bool,
}

/// The settings of a mixture of experts.
#[derive(Clone, Copy, Debug)]
pub struct Mixture {
    /// Those in each layer.
    pub experts: usize,
    /// Those that each token goes through.
    pub per_token: usize,
    /// Whether their weights are made to add up to 1.
    pub normalizes: bool,
    /// The config's `intermediate_size`. Experts with a width of their own make no use of it.
    pub stated_hidden_dim: usize,
}

/// A model's settings.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the fields say what config.json says, in plainer words")]
pub struct Config {
    pub architecture: &'static Architecture,
    /// Whether the config describes more than this text model.
    pub sees_images: bool,
    pub vocabulary: usize,
    pub model_dim: usize,
    /// That of the feed-forward network, or of each expert.
    pub hidden_dim: usize,
    pub mixture: Option<Mixture>,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub context: usize,
    pub layers: Vec<Reach>,
    pub pairs: RopePairs,
    pub biases: Biases,
    pub epsilon: f32,
    pub embedding_scale: f32,
    pub query_scale: f32,
    /// What the results of attention and of the feed-forward network are multiplied by.
    pub residual_scale: f32,
    pub logit_divisor: f32,
    pub attention_cap: Option<f32>,
    pub logit_cap: Option<f32>,
    /// What the config says. [`Tables`](crate::text_model::Tables) has what holds.
    pub tied_output: bool,
    pub start_token: Option<u32>,
    pub end_tokens: Vec<u32>,
    pub padding_token: Option<u32>,
}

/// The architecture, and the settings of the text model.
fn text_settings(mut all: Value) -> Result<(&'static Architecture, Settings), Error> {
    let architecture = Architecture::of_model_type(&all["model_type"]).ok_or_else(|| {
        let known = Architecture::ALL.map(|known| known.model_type).join(", ");
        let found = &all["model_type"];
        Error::unsupported(format!(
            "config.json sets model_type to {found}; only these are implemented: {known}"
        ))
    })?;
    if let (true, Some(Value::Object(text))) =
        (architecture.is_gemma, all.get("text_config").cloned())
    {
        text.into_iter().for_each(|(name, value)| all[name] = value);
    }
    let settings = Settings(all);
    if architecture.is_gemma {
        settings.require("hidden_activation", "gelu_pytorch_tanh")?;
    } else {
        settings.require("hidden_act", "silu")?;
        settings.require("final_logit_softcapping", Value::Null)?;
    }
    settings.require("is_causal", true)?;
    settings.require("rope_interleaved", false)?;
    settings.require("use_bidirectional_attention", false)?;
    settings.require("partial_rotary_factor", 1.0)?;
    settings.require("quantization_config", Value::Null)?;
    Ok((architecture, settings))
}

fn biases(rule: BiasRule, settings: &Settings) -> Result<Biases, Error> {
    let attention =
        matches!(rule, BiasRule::Attention | BiasRule::All) && settings.flag("attention_bias")?;
    Ok(Biases {
        attention_inputs: attention || rule == BiasRule::AttentionInputs,
        attention_output: attention,
        feed_forward: rule == BiasRule::All && settings.flag("mlp_bias")?,
    })
}

/// The width of the feed-forward network or of each expert, and the settings of any experts.
fn feed_forward(
    architecture: &Architecture,
    settings: &Settings,
) -> Result<(usize, Option<Mixture>), Error> {
    const COUNT_NAMES: [&str; 2] = ["num_local_experts", "num_experts"];
    let stated_hidden_dim = settings.size("intermediate_size", architecture.usual.hidden_dim)?;
    let Some(names) = architecture.experts else { return Ok((stated_hidden_dim, None)) };
    let experts = match COUNT_NAMES.map(|name| &settings.0[name]) {
        [Value::Null, _] if !settings.0[COUNT_NAMES[1]].is_null() => {
            settings.size(COUNT_NAMES[1], None)?
        }
        [one, other] if other.is_null() || one == other => settings.size(COUNT_NAMES[0], None)?,
        [one, other] => {
            let message =
                format!("config.json sets num_local_experts to {one}, but num_experts to {other}");
            return Err(Error::invalid(message));
        }
    };
    let per_token =
        settings.size("num_experts_per_tok", Some(architecture.usual.experts_per_token))?;
    if per_token > experts {
        let message = format!(
            "config.json sets num_experts_per_tok to {per_token}, but has only {experts} experts"
        );
        return Err(Error::invalid(message));
    }
    let mixture = Mixture { experts, per_token, normalizes: true, stated_hidden_dim };
    if !names.has_qwen_settings {
        return Ok((stated_hidden_dim, Some(mixture)));
    }
    settings.require("decoder_sparse_step", 1)?;
    settings.require("mlp_only_layers", json!([]))?;
    let normalizes = settings.flag("norm_topk_prob")?;
    Ok((settings.size("moe_intermediate_size", None)?, Some(Mixture { normalizes, ..mixture })))
}

impl Config {
    /// Reads the side files of `store`.
    ///
    /// # Errors
    ///
    /// It fails if there is no config, or one with settings that are invalid or not implemented.
    pub fn of(store: &Store) -> Result<Self, Error> {
        let file = store.file(CONFIG_FILE)?.ok_or_else(|| {
            Error::unsupported("it has no config.json; pack the model's whole folder")
        })?;
        if store.file(ADAPTER_FILE)?.is_some() {
            return Err(Error::unsupported(format!(
                "it has an adapter ({ADAPTER_FILE}), which is not implemented; merge that into the weights"
            )));
        }
        let config = Self::parse(&file)?;
        Ok(Self { end_tokens: Chat::of(store)?.end_tokens, ..config })
    }

    /// Reads `config.json` alone, and so gives no end tokens.
    ///
    /// # Errors
    ///
    /// It fails for settings that are invalid or not implemented.
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        let (architecture, settings) = text_settings(json::parse(CONFIG_FILE, file)?)?;
        let Architecture { is_gemma, has_multipliers, ref usual, .. } = *architecture;
        let model_dim = settings.size("hidden_size", usual.model_dim)?;
        let heads = settings.size("num_attention_heads", usual.heads)?;
        let kv_heads = settings.size("num_key_value_heads", usual.kv_heads.or(Some(heads)))?;
        let head_dim = settings.size("head_dim", usual.head_dim.or(Some(model_dim / heads)))?;
        if heads % kv_heads != 0 || head_dim % 2 != 0 {
            return Err(Error::invalid(
                "num_key_value_heads must divide num_attention_heads, and head_dim must be even",
            ));
        }
        let context = settings.size("max_position_embeddings", Some(usual.context))?;
        let (hidden_dim, mixture) = feed_forward(architecture, &settings)?;
        let multiplier = |name: &str| {
            Ok::<_, Error>(if has_multipliers {
                settings.positive(name)?.unwrap_or(1.0)
            } else {
                1.0
            })
        };
        let query_scale = match (has_multipliers, is_gemma) {
            (true, _) => multiplier("attention_multiplier")?,
            (_, true) => {
                settings.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip()
            }
            _ => (head_dim as f32).sqrt().recip(),
        };
        let cap = |name: &str, usual: Option<f32>| match settings.0.get(name) {
            Some(_) => settings.positive(name),
            None => Ok(usual),
        };
        let epsilon: f32 = settings.optional("rms_norm_eps")?.unwrap_or(usual.epsilon);
        if epsilon < 0.0 {
            return Err(Error::invalid(format!("config.json sets rms_norm_eps to {epsilon}")));
        }
        Ok(Self {
            architecture,
            sees_images: settings.0.get("text_config").is_some(),
            vocabulary: settings.size("vocab_size", usual.vocabulary)?,
            model_dim,
            hidden_dim,
            mixture,
            heads,
            kv_heads,
            head_dim,
            context,
            layers: Layers { settings: &settings, architecture, head_dim, context }.all()?,
            pairs: RopePairs::Halves,
            biases: biases(architecture.biases, &settings)?,
            epsilon,
            embedding_scale: if is_gemma {
                (model_dim as f32).sqrt()
            } else {
                multiplier("embedding_multiplier")?
            },
            query_scale,
            residual_scale: multiplier("residual_multiplier")?,
            logit_divisor: multiplier("logits_scaling")?,
            // Gemma 3 has the setting, but does not use it.
            attention_cap: match usual.attention_cap {
                Some(_) => cap("attn_logit_softcapping", usual.attention_cap)?,
                None => None,
            },
            logit_cap: cap("final_logit_softcapping", usual.logit_cap)?,
            tied_output: settings.optional("tie_word_embeddings")?.unwrap_or(is_gemma),
            start_token: settings.optional("bos_token_id")?.or(is_gemma.then_some(2)),
            end_tokens: Vec::new(),
            // Some configs have -1 here.
            padding_token: settings.optional("pad_token_id").unwrap_or_default(),
        })
    }
}
