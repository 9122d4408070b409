//! What `config.json` says about a model, read as Transformers reads it.

use packmat_tensor::Store;
use serde_json::{Value, json};

use super::settings::{Settings, not_implemented};
use super::{Rope, RopePairs, Scaling};
use crate::chat::Chat;
use crate::side_files::{ADAPTER_FILE, CONFIG_FILE};
use crate::{Error, json};

const MOST_LAYERS: usize = 1000;

/// The models that share a structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Mistral too.
    Llama,
    /// Llama with biases for its queries, keys and values.
    Qwen2,
    /// Llama with norms for its queries and keys.
    Qwen3,
    /// It has norms after attention and after the feed-forward network too.
    Gemma2,
    /// Gemma 2 with norms for its queries and keys.
    Gemma3,
}

impl Family {
    const MODEL_TYPES: [(&str, Self); 7] = [
        ("llama", Self::Llama),
        ("mistral", Self::Llama),
        ("qwen2", Self::Qwen2),
        ("qwen3", Self::Qwen3),
        ("gemma2", Self::Gemma2),
        ("gemma3", Self::Gemma3),
        ("gemma3_text", Self::Gemma3),
    ];

    pub(crate) fn of_model_type(model_type: &Value) -> Option<Self> {
        Self::MODEL_TYPES.iter().find(|(name, _)| model_type == name).map(|&(_, family)| family)
    }

    /// Whether it scales its embedding, stores norms as their difference from 1, and uses GELU.
    pub fn is_gemma(self) -> bool {
        matches!(self, Self::Gemma2 | Self::Gemma3)
    }

    /// Whether each head of queries and keys goes through a norm.
    pub fn has_head_norms(self) -> bool {
        matches!(self, Self::Qwen3 | Self::Gemma3)
    }
}

/// How far back a layer looks, and how it encodes positions.
#[derive(Clone, Debug, PartialEq)]
pub struct Reach {
    /// The positions that a token sees, with its own. `None` stands for all before it.
    pub window: Option<usize>,
    /// Its rotations.
    pub rope: Rope,
}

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

/// A model's settings.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the fields say what config.json says, in plainer words")]
pub struct Config {
    pub family: Family,
    pub vocabulary: usize,
    pub model_dim: usize,
    pub hidden_dim: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub context: usize,
    pub layers: Vec<Reach>,
    pub pairs: RopePairs,
    pub biases: Biases,
    pub epsilon: f32,
    pub query_scale: f32,
    pub attention_cap: Option<f32>,
    pub logit_cap: Option<f32>,
    /// What the config says. [`Tables`](crate::text_model::Tables) has what holds.
    pub tied_output: bool,
    pub start_token: Option<u32>,
    pub end_tokens: Vec<u32>,
    pub padding_token: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Attention {
    Full,
    Sliding,
}

impl Attention {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Full => "full_attention",
            Self::Sliding => "sliding_attention",
        }
    }
}

/// What the settings of the layers depend on.
struct Layers<'a> {
    settings: &'a Settings,
    family: Family,
    head_dim: usize,
    context: usize,
}

impl Layers<'_> {
    fn all(&self) -> Result<Vec<Reach>, Error> {
        let count = self.settings.size("num_hidden_layers", None)?;
        Error::check_limit("num_hidden_layers in config.json", count as u64, MOST_LAYERS)?;
        let kinds = (0..count).map(|layer| self.attention(layer)).collect::<Result<Vec<_>, _>>()?;
        let mut layers: Vec<Reach> = Vec::new();
        for (layer, &kind) in kinds.iter().enumerate() {
            let earlier = kinds[..layer].iter().position(|&other| other == kind);
            layers.push(earlier.map_or_else(|| self.reach(kind), |at| Ok(layers[at].clone()))?);
        }
        Ok(layers)
    }

    fn attention(&self, layer: usize) -> Result<Attention, Error> {
        let settings = self.settings;
        if let name @ Value::String(_) = &settings.0["layer_types"][layer] {
            let kind =
                [Attention::Full, Attention::Sliding].into_iter().find(|kind| name == kind.name());
            // Transformers' Llama has no windows, whatever its config says.
            let is_possible =
                |kind: &Attention| *kind == Attention::Full || settings.0["model_type"] != "llama";
            let kind = kind.filter(is_possible);
            return kind.ok_or_else(|| not_implemented("one of its layer_types", name));
        }
        let is_sliding = match self.family {
            Family::Llama => {
                let unless_set =
                    settings.0.get("sliding_window").is_none_or(|window| !window.is_null());
                settings.0["model_type"] == "mistral" && unless_set
            }
            Family::Qwen2 | Family::Qwen3 => {
                settings.flag("use_sliding_window")?
                    && layer >= settings.optional("max_window_layers")?.unwrap_or(28)
            }
            Family::Gemma2 => layer.is_multiple_of(2),
            Family::Gemma3 => {
                !(layer + 1).is_multiple_of(settings.size("sliding_window_pattern", Some(6))?)
            }
        };
        Ok(if is_sliding { Attention::Sliding } else { Attention::Full })
    }

    fn reach(&self, kind: Attention) -> Result<Reach, Error> {
        let window =
            (kind == Attention::Sliding).then(|| self.settings.size("sliding_window", Some(4096)));
        Ok(Reach { window: window.transpose()?, rope: self.rope(kind)? })
    }

    /// Gemma 3 takes `rope_parameters` only by the kind of layer, and `rope_scaling` only for its
    /// full layers.
    fn rope(&self, kind: Attention) -> Result<Rope, Error> {
        let all = &self.settings.0["rope_parameters"];
        let scaling = &self.settings.0["rope_scaling"];
        let is_by_kind = self.family == Family::Gemma3 || all.get(kind.name()).is_some();
        let (scaling, parameters, base_name, usual_base) = match (self.family, kind) {
            (Family::Gemma3, Attention::Full) => (scaling, &all[kind.name()], "rope_theta", 1e6),
            (Family::Gemma3, Attention::Sliding) => {
                (&Value::Null, &all[kind.name()], "rope_local_base_freq", 1e4)
            }
            _ => (scaling, all.get(kind.name()).unwrap_or(all), "rope_theta", 1e4),
        };
        let is_scaled = !scaling.is_null() && *scaling != json!({});
        let (name, chosen) =
            if is_scaled { ("rope_scaling", scaling) } else { ("rope_parameters", parameters) };
        let base_in = |name: &str, settings: &Value| match &settings["rope_theta"] {
            Value::Null => Ok(None),
            base => base.as_f64().map(Some).ok_or_else(|| not_implemented(name, settings)),
        };
        let outer_base = self.settings.optional(base_name)?.unwrap_or(usual_base);
        let base = match (base_in(name, chosen)?, base_in("rope_parameters", parameters)?) {
            (None, Some(base)) if base != outer_base && self.family != Family::Gemma3 => {
                return Err(Error::invalid(format!(
                    "config.json has a rope_scaling, for which Transformers drops the rope_theta of its rope_parameters, {base}; put the scaling into those"
                )));
            }
            (own, of_parameters) => own.or(of_parameters).unwrap_or(outer_base),
        };
        if base <= 0.0 {
            return Err(Error::invalid(format!("config.json sets {base_name} to {base}")));
        }
        // As Phi-3 has it, this may stand outside, and then wins.
        const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
        let mut settings = chosen.clone();
        if settings.is_object() && !is_by_kind && !self.settings.0[ORIGINAL_CONTEXT].is_null() {
            settings[ORIGINAL_CONTEXT] = self.settings.size(ORIGINAL_CONTEXT, None)?.into();
        }
        let scaling = Scaling::parse(&settings, base, self.head_dim, self.context)
            .ok_or_else(|| not_implemented(name, chosen))?;
        Ok(Rope { base, scaling })
    }
}

/// The family, and the settings of the text model.
fn text_settings(mut all: Value) -> Result<(Family, Settings), Error> {
    let family = Family::of_model_type(&all["model_type"]).ok_or_else(|| {
        let known = Family::MODEL_TYPES.map(|(name, _)| name).join(", ");
        let found = &all["model_type"];
        Error::unsupported(format!(
            "config.json sets model_type to {found}; only these are implemented: {known}"
        ))
    })?;
    if let (Family::Gemma3, Some(Value::Object(text))) = (family, all.get("text_config").cloned()) {
        text.into_iter().for_each(|(name, value)| all[name] = value);
    }
    let settings = Settings(all);
    if family.is_gemma() {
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
    Ok((family, settings))
}

fn biases(family: Family, settings: &Settings) -> Result<Biases, Error> {
    let attention = family != Family::Qwen2 && settings.flag("attention_bias")?;
    Ok(Biases {
        attention_inputs: attention || family == Family::Qwen2,
        attention_output: attention,
        feed_forward: family == Family::Llama && settings.flag("mlp_bias")?,
    })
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
        let (family, settings) = text_settings(json::parse(CONFIG_FILE, &file)?)?;
        // The configs of Gemma 3 models that see images leave out what is usual.
        let in_gemma3 = |usual: usize| (family == Family::Gemma3).then_some(usual);

        let model_dim = settings.size("hidden_size", None)?;
        let heads = settings.size("num_attention_heads", in_gemma3(8))?;
        let kv_heads = settings.size("num_key_value_heads", in_gemma3(4).or(Some(heads)))?;
        let usual_head_dim = match family {
            Family::Llama | Family::Qwen2 => model_dim / heads,
            Family::Qwen3 => 128,
            Family::Gemma2 | Family::Gemma3 => 256,
        };
        let head_dim = settings.size("head_dim", Some(usual_head_dim))?;
        if heads % kv_heads != 0 || head_dim % 2 != 0 {
            return Err(Error::invalid(
                "num_key_value_heads must divide num_attention_heads, and head_dim must be even",
            ));
        }
        let context =
            settings.size("max_position_embeddings", in_gemma3(131_072).or(Some(2048)))?;
        let query_divisor: f32 = if family.is_gemma() {
            settings.positive("query_pre_attn_scalar")?.unwrap_or(256.0)
        } else {
            head_dim as f32
        };
        let cap = |name: &str, usual: f32| match settings.0.get(name) {
            Some(_) => settings.positive(name),
            None => Ok((family == Family::Gemma2).then_some(usual)),
        };
        let epsilon: f32 = settings.optional("rms_norm_eps")?.unwrap_or(1e-6);
        if epsilon < 0.0 {
            return Err(Error::invalid(format!("config.json sets rms_norm_eps to {epsilon}")));
        }
        let Chat { end_tokens, .. } = Chat::of(store)?;
        Ok(Self {
            family,
            vocabulary: settings.size("vocab_size", in_gemma3(262_208))?,
            model_dim,
            hidden_dim: settings.size("intermediate_size", None)?,
            heads,
            kv_heads,
            head_dim,
            context,
            layers: Layers { settings: &settings, family, head_dim, context }.all()?,
            pairs: RopePairs::Halves,
            biases: biases(family, &settings)?,
            epsilon,
            query_scale: query_divisor.sqrt().recip(),
            // Gemma 3 has the setting, but does not use it.
            attention_cap: match family {
                Family::Gemma2 => cap("attn_logit_softcapping", 50.0)?,
                _ => None,
            },
            logit_cap: cap("final_logit_softcapping", 30.0)?,
            tied_output: settings.optional("tie_word_embeddings")?.unwrap_or(family.is_gemma()),
            start_token: settings.optional("bos_token_id")?.or(family.is_gemma().then_some(2)),
            end_tokens,
            // Some configs have -1 here.
            padding_token: settings.optional("pad_token_id").unwrap_or_default(),
        })
    }
}
