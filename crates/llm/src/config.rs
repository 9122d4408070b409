//! The settings in `config.json`.

use anyhow::{Context, Result, bail, ensure};
use packmat_console::text::note;
use packmat_formats::chat::Chat;
use packmat_tensor::Store;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    Llama,
    Gemma2,
    Gemma3,
}

/// How far back a layer looks, and how it encodes positions.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Reach {
    pub(crate) window: usize,
    pub(crate) rope: Rope,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Rope {
    pub(crate) base: f64,
    /// What the positions are divided by.
    pub(crate) stretch: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Attention {
    Full,
    Sliding,
}

impl Attention {
    fn name(self) -> &'static str {
        match self {
            Self::Full => "full_attention",
            Self::Sliding => "sliding_attention",
        }
    }
}

pub(crate) struct Config {
    pub(crate) family: Family,
    pub(crate) vocabulary: usize,
    pub(crate) model_dim: usize,
    pub(crate) hidden_dim: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) context: usize,
    pub(crate) layers: Vec<Reach>,
    pub(crate) epsilon: f32,
    pub(crate) query_scale: f32,
    pub(crate) attention_cap: Option<f32>,
    pub(crate) logit_cap: Option<f32>,
    pub(crate) tied_output: bool,
    pub(crate) start_token: Option<u32>,
    pub(crate) end_tokens: Vec<u32>,
}

struct Settings(Value);

impl Settings {
    fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        serde_json::from_value(self.0[name].clone())
            .with_context(|| format!("{name} in config.json"))
    }

    fn size(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let size = self
            .optional(name)?
            .or(default)
            .with_context(|| format!("config.json lacks {name}"))?;
        ensure!((1..=1 << 24).contains(&size), "config.json sets {name} to {size}");
        Ok(size)
    }

    /// Refuses a setting that is present with another value.
    fn require(&self, name: &str, value: Value) -> Result<()> {
        let found = &self.0[name];
        ensure!(
            found.is_null() || *found == value,
            "config.json sets {name} to {found}, which is not implemented"
        );
        Ok(())
    }

    fn attention(&self, family: Family, layer: usize) -> Result<Attention> {
        let every = self
            .size("sliding_window_pattern", Some(if family == Family::Gemma3 { 6 } else { 2 }))?;
        match self.0["layer_types"][layer].as_str() {
            Some(name) => [Attention::Full, Attention::Sliding]
                .into_iter()
                .find(|kind| kind.name() == name)
                .with_context(|| {
                    format!("config.json has {name:?} in layer_types, which is not implemented")
                }),
            None if family == Family::Llama || (layer + 1).is_multiple_of(every) => {
                Ok(Attention::Full)
            }
            None => Ok(Attention::Sliding),
        }
    }

    /// As Transformers reads it. Gemma 3 takes `rope_parameters` only by the kind of layer, and
    /// `rope_scaling` only for its full layers.
    fn rope(&self, family: Family, kind: Attention) -> Result<Rope> {
        let all = &self.0["rope_parameters"];
        let scaling = &self.0["rope_scaling"];
        let (scaling, parameters, base_name, usual_base) = match (family, kind) {
            (Family::Gemma3, Attention::Full) => (scaling, &all[kind.name()], "rope_theta", 1e6),
            (Family::Gemma3, Attention::Sliding) => {
                (&Value::Null, &all[kind.name()], "rope_local_base_freq", 1e4)
            }
            _ => (scaling, all.get(kind.name()).unwrap_or(all), "rope_theta", 1e4),
        };
        let (name, settings) = if scaling.is_null() {
            ("rope_parameters", parameters)
        } else {
            ("rope_scaling", scaling)
        };
        let rope_type = settings.get("rope_type").or(settings.get("type")).and_then(Value::as_str);
        let stretch = match (rope_type, settings["factor"].as_f64()) {
            (Some("default"), _) | (None, None) => 1.0,
            (Some("linear"), Some(factor)) if factor > 0.0 => factor,
            _ => bail!("config.json sets {name} to {settings}, which is not implemented"),
        };
        let own_base = settings["rope_theta"].as_f64().or(parameters["rope_theta"].as_f64());
        Ok(Rope { base: own_base.or(self.optional(base_name)?).unwrap_or(usual_base), stretch })
    }

    fn reach(&self, family: Family, layer: usize) -> Result<Reach> {
        let kind = self.attention(family, layer)?;
        let window = match kind {
            Attention::Full => usize::MAX,
            Attention::Sliding => self.size("sliding_window", Some(4096))?,
        };
        Ok(Reach { window, rope: self.rope(family, kind)? })
    }
}

impl Config {
    pub(crate) fn of(store: &Store) -> Result<Self> {
        let file = store
            .file("config.json")?
            .context("it has no config.json; pack the model's whole folder")?;
        let settings = Settings(packmat_formats::json::parse("config.json", &file)?);
        let family = match settings.0["model_type"].as_str() {
            Some("llama") => Family::Llama,
            Some("gemma2") => Family::Gemma2,
            Some("gemma3_text") => Family::Gemma3,
            _ => bail!(
                "config.json sets model_type to {}; only llama, gemma2 and gemma3_text are implemented",
                settings.0["model_type"]
            ),
        };
        let gemma = family != Family::Llama;
        if gemma {
            settings.require("hidden_activation", json!("gelu_pytorch_tanh"))?
        } else {
            settings.require("hidden_act", json!("silu"))?
        }
        for name in
            ["attention_bias", "mlp_bias", "rope_interleaved", "use_bidirectional_attention"]
        {
            settings.require(name, json!(false))?;
        }
        settings.require("partial_rotary_factor", json!(1.0))?;
        settings.require("quantization_config", Value::Null)?;

        let (model_dim, heads) =
            (settings.size("hidden_size", None)?, settings.size("num_attention_heads", None)?);
        let kv_heads = settings.size("num_key_value_heads", Some(heads))?;
        let head_dim =
            settings.size("head_dim", Some(if gemma { 256 } else { model_dim / heads }))?;
        ensure!(
            heads % kv_heads == 0 && head_dim % 2 == 0,
            "num_key_value_heads must divide num_attention_heads, and head_dim must be even"
        );
        let layers = settings.size("num_hidden_layers", None)?;
        ensure!(layers <= 1000, "config.json sets num_hidden_layers to {layers}");
        let query_divisor = if gemma {
            settings.optional("query_pre_attn_scalar")?.unwrap_or(256.0)
        } else {
            head_dim as f32
        };
        let cap = |name: &str, usual: f32| {
            if settings.0.get(name).is_some() {
                settings.optional(name)
            } else {
                Ok((family == Family::Gemma2).then_some(usual))
            }
        };
        let chat = Chat::of(store)?;
        chat.notes.iter().for_each(|text| note(text));
        Ok(Self {
            family,
            vocabulary: settings.size("vocab_size", None)?,
            model_dim,
            hidden_dim: settings.size("intermediate_size", None)?,
            heads,
            kv_heads,
            head_dim,
            context: settings.size("max_position_embeddings", Some(2048))?,
            layers: (0..layers)
                .map(|layer| settings.reach(family, layer))
                .collect::<Result<_>>()?,
            epsilon: settings.optional("rms_norm_eps")?.unwrap_or(1e-6),
            query_scale: query_divisor.sqrt().recip(),
            // Gemma 3 has the setting, but does not use it.
            attention_cap: cap("attn_logit_softcapping", 50.0)?
                .filter(|_| family == Family::Gemma2),
            logit_cap: cap("final_logit_softcapping", 30.0)?,
            tied_output: settings.optional("tie_word_embeddings")?.unwrap_or(gemma),
            start_token: settings.optional("bos_token_id")?.or(gemma.then_some(2)),
            end_tokens: chat.end_tokens,
        })
    }

    /// The tokens that evaluation and calibration read at a time.
    pub(crate) fn window(&self) -> usize {
        self.context.min(512)
    }
}
