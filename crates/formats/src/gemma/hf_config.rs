//! Between Hugging Face's `config.json` and gemma.cpp's config.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::stock::{Family, STOCK, Sizes};
use super::{Model, ModelConfig, QueryScale, Wrapping};
use crate::side_files::CONFIG_FILE;
use crate::{Error, chat, json};

const GELU: &str = "gelu_pytorch_tanh";
const LOCAL: &str = "sliding_attention";
const GLOBAL: &str = "full_attention";
/// The embedding of the larger Gemma 3 models has 64 more rows than gemma.cpp's.
const PADDED_VOCABULARY: u32 = 262_208;

/// The text model's settings. Those that are absent have the defaults of Transformers.
pub(super) struct Settings {
    text: Value,
    family: Family,
    text_only: bool,
}

fn inexpressible(name: &str, value: impl std::fmt::Display, supported: &str) -> Error {
    Error::unsupported(format!(
        "config.json sets {name} to {value}, but gemma.cpp supports only {supported}"
    ))
}

fn rope_type(settings: &Value) -> Option<&Value> {
    settings.get("rope_type").or(settings.get("type"))
}

impl Settings {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let all: Value = json::parse(CONFIG_FILE, bytes)?;
        let family = match all["model_type"].as_str() {
            Some("gemma2") => Family::Gemma2,
            Some("gemma3" | "gemma3_text") => Family::Gemma3,
            _ => {
                return Err(Error::unsupported(format!(
                    "its architecture is {}, but only Gemma 2 and 3 are converted",
                    all["model_type"]
                )));
            }
        };
        if !all["quantization_config"].is_null() {
            return Err(Error::unsupported(
                "it has a quantization_config, so it is already quantized; use the original weights",
            ));
        }
        let text = all.get("text_config").unwrap_or(&all).clone();
        Ok(Self { text, family, text_only: all.get("text_config").is_none() })
    }

    fn get<T: DeserializeOwned>(&self, name: &str, default: T) -> Result<T, Error> {
        let parse = |value| {
            T::deserialize(value).map_err(|error| {
                Error::invalid(format!("{name} in config.json is not valid: {error}"))
            })
        };
        self.text.get(name).map_or(Ok(default), parse)
    }

    fn require(&self, name: &str, value: Value) -> Result<(), Error> {
        let found = &self.text[name];
        if found.is_null() || *found == value {
            Ok(())
        } else {
            Err(inexpressible(name, found, &value.to_string()))
        }
    }

    pub(super) fn is_text_only(&self) -> bool {
        self.text_only
    }

    /// The rows of the checkpoint's embedding.
    pub(super) fn vocabulary(&self) -> Result<u32, Error> {
        self.get(
            "vocab_size",
            if self.family == Family::Gemma3 { PADDED_VOCABULARY } else { 256_000 },
        )
    }

    /// Where the RoPE of the layers of one `kind` is more than a base, if anywhere.
    fn rope_scaling(&self, kind: &str) -> Option<(&'static str, &Value)> {
        let is_plain = |(name, value): (&String, &Value)| match name.as_str() {
            "rope_theta" => true,
            "rope_type" | "type" => value == "default",
            "partial_rotary_factor" => value == 1.0,
            _ => value.is_null(),
        };
        let places = [
            ("rope_parameters", self.rope_parameters(kind)),
            ("rope_scaling", &self.text["rope_scaling"]),
        ];
        places.into_iter().find(|(_, rope)| {
            !rope.as_object().map_or(rope.is_null(), |rope| rope.iter().all(is_plain))
        })
    }

    fn rope_parameters(&self, kind: &str) -> &Value {
        let all = &self.text["rope_parameters"];
        // For Gemma 3, Transformers ignores those that are not for one kind of layer.
        if self.family == Family::Gemma3 { &all[kind] } else { all.get(kind).unwrap_or(all) }
    }

    /// The factor of the linear RoPE scaling that the larger Gemma 3 models have, and gemma.cpp lacks.
    pub(super) fn linear_scaling(&self) -> Option<&Value> {
        let (_, scaling) = self.rope_scaling(GLOBAL)?;
        rope_type(scaling).is_some_and(|kind| kind == "linear").then(|| &scaling["factor"])
    }

    /// The base of the layers of one `kind`, in either of the ways that Transformers has written it.
    fn rope_base(&self, kind: &str) -> Result<(&'static str, f64), Error> {
        if let Some((name, scaling)) = self.rope_scaling(kind) {
            let supported = "RoPE without scaling; remove the setting to convert the model as gemma.cpp's own files are, with other results than those of Transformers";
            return Err(inexpressible(name, scaling, supported));
        }
        let parameters = self.rope_parameters(kind);
        let (name, default) = match (self.family, kind) {
            (Family::Gemma3, GLOBAL) => ("rope_theta", 1e6),
            (Family::Gemma3, _) => ("rope_local_base_freq", 1e4),
            _ => ("rope_theta", 1e4),
        };
        Ok(if let Some(base) = parameters["rope_theta"].as_f64() {
            ("rope_theta", base)
        } else {
            (name, self.get(name, default)?)
        })
    }

    fn global_layers(&self, layers: u32) -> Result<Vec<bool>, Error> {
        let every = self.get(
            "sliding_window_pattern",
            self.get("_sliding_window_pattern", if self.family == Family::Gemma3 { 6 } else { 2 })?,
        )?;
        let Some(kinds) = self.get::<Option<Vec<String>>>("layer_types", None)? else {
            return Ok((1..=layers).map(|n| n.is_multiple_of(every)).collect());
        };
        if kinds.len() != layers as usize
            || kinds.iter().any(|kind| kind != LOCAL && kind != GLOBAL)
        {
            return Err(inexpressible(
                "layer_types",
                &self.text["layer_types"],
                "sliding or full attention for each layer",
            ));
        }
        Ok(kinds.iter().map(|kind| kind == GLOBAL).collect())
    }

    pub(super) fn config(
        &self,
        is_instruction_tuned: bool,
        end_tokens: &[u32],
    ) -> Result<ModelConfig, Error> {
        let family = self.family;
        self.require(
            if self.text["hidden_activation"].is_null() {
                "hidden_act"
            } else {
                "hidden_activation"
            },
            GELU.into(),
        )?;
        self.require("rms_norm_eps", 1e-6.into())?;
        self.require("bos_token_id", 2.into())?;
        self.require("attention_bias", false.into())?;
        self.require("is_causal", true.into())?;
        self.require("partial_rotary_factor", 1.0.into())?;
        self.require("use_bidirectional_attention", false.into())?;
        let sizes = Sizes {
            layers: self.get("num_hidden_layers", 26)?,
            model: self.get("hidden_size", 2304)?,
            hidden: self.get("intermediate_size", 9216)?,
            heads: self.get("num_attention_heads", 8)?,
            kv_heads: self.get("num_key_value_heads", 4)?,
            head: self.get("head_dim", 256)?,
        };
        sizes.check()?;
        let query_scale = match self.get("query_pre_attn_scalar", 256.0)? {
            scalar if scalar == f64::from(sizes.head) => QueryScale::QkvDim,
            scalar if scalar == f64::from(sizes.model / sizes.heads) => QueryScale::ModelDimPerHead,
            scalar => {
                return Err(inexpressible(
                    "query_pre_attn_scalar",
                    scalar,
                    "head_dim, or hidden_size / num_attention_heads",
                ));
            }
        };

        let (local_name, local_base) = self.rope_base(LOCAL)?;
        let (global_name, global_base) = self.rope_base(GLOBAL)?;
        if local_base != 1e4 {
            return Err(inexpressible(local_name, local_base, "10000 on sliding layers"));
        }
        // The model's number is what selects the base of the global layers.
        let stock = STOCK.iter().find(|stock| (stock.family, stock.sizes) == (family, sizes));
        let generic = [
            if family == Family::Gemma3 { Model::Gemma3_270m } else { Model::Gemma2_2b },
            Model::Gemma3_1b,
        ];
        let model = stock
            .map(|stock| stock.model)
            .into_iter()
            .chain(generic)
            .find(|model| model.global_rope_base() == global_base);
        let model =
            model.ok_or_else(|| inexpressible(global_name, global_base, "10000 or 1000000"))?;

        if let Some(further @ [_, ..]) = end_tokens.get(2..) {
            return Err(Error::unsupported(format!(
                "gemma.cpp has two end tokens, so it would not stop at {further:?}; list fewer in eos_token_id"
            )));
        }

        let window: u32 = self.get("sliding_window", 4096)?;
        let usual = stock.map_or_else(|| family.config(sizes, window), |stock| stock.config());
        let context = self.get(
            "max_position_embeddings",
            if family == Family::Gemma3 { 131_072 } else { 8192 },
        )?;
        let context = if stock.is_some() { usual.max_seq_len.min(context) } else { context };
        // A window of `max_seq_len` marks a global layer, so a sliding one must stay below it.
        let window = window.min(context);
        let max_seq_len =
            context.saturating_add(u32::from(window == context && global_base != local_base));
        let cap = |name, usual: f32| Ok::<_, Error>(self.get(name, Some(usual))?.unwrap_or(0.0));
        let tuned = stock.map_or(Wrapping::InstructionTuned, |_| usual.wrapping);
        Ok(ModelConfig {
            display_name: stock.map_or(format!("{family:?}"), |stock| stock.name.into()),
            model,
            wrapping: if is_instruction_tuned { tuned } else { Wrapping::Pretrained },
            vocab_size: Some(self.vocabulary()?)
                .filter(|&rows| rows != PADDED_VOCABULARY)
                .unwrap_or(262_144),
            eos_id: end_tokens.first().and_then(|&id| id.try_into().ok()).or(usual.eos_id),
            secondary_eos_id: end_tokens
                .get(1)
                .and_then(|&id| id.try_into().ok())
                .or(usual.secondary_eos_id),
            max_seq_len,
            att_cap: cap("attn_logit_softcapping", usual.att_cap)?,
            final_cap: cap("final_logit_softcapping", usual.final_cap)?,
            query_scale,
            attention_window_sizes: self
                .global_layers(sizes.layers)?
                .iter()
                .map(|&global| if global { max_seq_len } else { window })
                .collect(),
            ..usual
        })
    }
}

impl ModelConfig {
    /// The config for a Gemma 2 or 3 `config.json`. It is taken for instruction-tuned if it lists
    /// several end tokens.
    ///
    /// # Errors
    ///
    /// It names the setting that is invalid, or that gemma.cpp cannot express.
    #[doc(hidden)]
    pub fn from_hugging_face(config_json: &[u8]) -> Result<Self, Error> {
        let end_tokens = chat::end_tokens_in(CONFIG_FILE, &json::parse(CONFIG_FILE, config_json)?)?;
        Settings::parse(config_json)?.config(end_tokens.len() > 1, &end_tokens)
    }

    /// A `config.json` under which Transformers computes what gemma.cpp does, for Gemma 2 and 3.
    ///
    /// # Errors
    ///
    /// It fails for any other model, and if the sliding windows differ in size.
    pub fn to_hugging_face(&self) -> Result<String, Error> {
        Ok(format!("{:#}\n", self.hugging_face_settings()?))
    }

    pub(super) fn hugging_face_settings(&self) -> Result<Value, Error> {
        let (family, sizes) = self.outline()?;
        let (model_type, class) = if family == Family::Gemma3 {
            ("gemma3_text", "Gemma3ForCausalLM")
        } else {
            ("gemma2", "Gemma2ForCausalLM")
        };
        let is_global = |window: &u32| *window == self.max_seq_len;
        let windows = &self.attention_window_sizes;
        let window = windows.iter().find(|window| !is_global(window)).unwrap_or(&self.max_seq_len);
        if windows.iter().any(|other| other != window && !is_global(other)) {
            return Err(Error::unsupported(
                "its layers have several window sizes, which Transformers cannot express",
            ));
        }
        let cap = |cap: f32| (cap != 0.0).then_some(cap);
        let first_end = self.eos_id.unwrap_or(1);
        let second_end = self.secondary_eos_id.unwrap_or(107);
        Ok(json!({
            "architectures": [class],
            "model_type": model_type,
            "vocab_size": self.vocab_size,
            "num_hidden_layers": sizes.layers,
            "hidden_size": sizes.model,
            "intermediate_size": sizes.hidden,
            "num_attention_heads": sizes.heads,
            "num_key_value_heads": sizes.kv_heads,
            "head_dim": sizes.head,
            "query_pre_attn_scalar": if self.query_scale == QueryScale::QkvDim { sizes.head } else { sizes.model / sizes.heads },
            "max_position_embeddings": self.max_seq_len,
            "sliding_window": window,
            "layer_types": windows.iter().map(|window| if is_global(window) { GLOBAL } else { LOCAL }).collect::<Vec<_>>(),
            "attn_logit_softcapping": cap(self.att_cap),
            "final_logit_softcapping": cap(self.final_cap),
            "rope_theta": self.model.global_rope_base(),
            "rope_local_base_freq": 1e4,
            "rms_norm_eps": 1e-6,
            "hidden_activation": GELU,
            "tie_word_embeddings": true,
            "bos_token_id": 2,
            "eos_token_id": if self.wrapping == Wrapping::Pretrained { json!(first_end) } else { json!([first_end, second_end]) },
        }))
    }
}
