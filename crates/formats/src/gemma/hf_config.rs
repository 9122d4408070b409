//! Between Hugging Face's `config.json` and gemma.cpp's config.

use serde_json::{Value, json};

use super::stock::{Family, STOCK, Sizes};
use super::{Model, ModelConfig, QueryScale, Wrapping};
use crate::side_files::CONFIG_FILE;
use crate::transformer::{Architecture, Attention, Config, Reach, Scaling};
use crate::{Error, chat, json};

/// The embedding of the larger Gemma 3 models has 64 more rows than gemma.cpp's.
const PADDED_VOCABULARY: usize = 262_208;
const USUAL_BASE: f64 = 1e4;

fn inexpressible(name: &str, value: impl std::fmt::Display, supported: &str) -> Error {
    Error::unsupported(format!(
        "config.json sets {name} to {value}, but gemma.cpp supports only {supported}"
    ))
}

/// Reads the config of a Gemma 2 or 3 that is not quantized.
pub(super) fn parse(file: &[u8]) -> Result<Config, Error> {
    let all: Value = json::parse(CONFIG_FILE, file)?;
    if !Architecture::of_model_type(&all["model_type"]).is_some_and(|found| found.is_gemma) {
        return Err(Error::unsupported(format!(
            "its architecture is {}, but only Gemma 2 and 3 are converted",
            all["model_type"]
        )));
    }
    if !all["quantization_config"].is_null() {
        return Err(Error::unsupported(
            "it has a quantization_config, so it is already quantized; use the original weights",
        ));
    }
    Config::parse(file)
}

/// The factor of the linear RoPE scaling that the larger Gemma 3 models have, and gemma.cpp lacks.
pub(super) fn linear_scaling(config: &Config) -> Option<f64> {
    config.layers.iter().find_map(|layer| match layer.rope.scaling {
        Scaling::Linear(factor) => Some(factor),
        _ => None,
    })
}

/// Refuses the settings that are fixed in gemma.cpp.
fn check_constants(config: &Config, end_tokens: &[u32]) -> Result<(), Error> {
    if config.epsilon != 1e-6 {
        return Err(inexpressible("rms_norm_eps", config.epsilon, "1e-6"));
    }
    if let Some(token) = config.start_token.filter(|&token| token != 2) {
        return Err(inexpressible("bos_token_id", token, "2"));
    }
    if config.biases.attention_inputs {
        return Err(inexpressible("attention_bias", true, "false"));
    }
    if let Some(further @ [_, ..]) = end_tokens.get(2..) {
        return Err(Error::unsupported(format!(
            "gemma.cpp has two end tokens, so it would not stop at {further:?}; list fewer in eos_token_id"
        )));
    }
    for Reach { window, rope } in &config.layers {
        if rope.scaling != Scaling::None {
            return Err(Error::unsupported(
                "config.json has a rope_scaling, or one in its rope_parameters, but gemma.cpp supports only RoPE without scaling; remove the setting to convert the model as gemma.cpp's own files are, with other results than those of Transformers",
            ));
        }
        if window.is_some() && rope.base != USUAL_BASE {
            let name = match family(config) {
                Family::Gemma3 => "rope_local_base_freq",
                _ => "rope_theta",
            };
            return Err(inexpressible(name, rope.base, "10000 on sliding layers"));
        }
    }
    Ok(())
}

fn family(config: &Config) -> Family {
    let [_, gemma3] = Architecture::GEMMAS;
    if config.architecture == gemma3 { Family::Gemma3 } else { Family::Gemma2 }
}

fn query_scale(config: &Config) -> Result<QueryScale, Error> {
    let divides_by = |divisor: usize| config.query_scale == (divisor as f32).sqrt().recip();
    if divides_by(config.head_dim) {
        Ok(QueryScale::QkvDim)
    } else if divides_by(config.model_dim / config.heads) {
        Ok(QueryScale::ModelDimPerHead)
    } else {
        let scalar = format!("{:.1}", config.query_scale.powi(-2));
        Err(inexpressible(
            "query_pre_attn_scalar",
            scalar,
            "head_dim, or hidden_size / num_attention_heads",
        ))
    }
}

/// gemma.cpp's config for the same model.
pub(super) fn translate(
    config: &Config,
    is_instruction_tuned: bool,
    end_tokens: &[u32],
) -> Result<ModelConfig, Error> {
    check_constants(config, end_tokens)?;
    let family = family(config);
    // No size of a config is above 2^24.
    let sizes = Sizes {
        layers: config.layers.len() as u32,
        model: config.model_dim as u32,
        hidden: config.hidden_dim as u32,
        heads: config.heads as u32,
        kv_heads: config.kv_heads as u32,
        head: config.head_dim as u32,
    };
    sizes.check()?;

    // The model's number is what selects the base of the global layers.
    let global = config.layers.iter().find(|layer| layer.window.is_none());
    let global_base = global.map_or(config.architecture.usual.rope_base, |layer| layer.rope.base);
    let stock = STOCK.iter().find(|stock| (stock.family, stock.sizes) == (family, sizes));
    let generic = [
        if family == Family::Gemma3 { Model::Gemma3_270m } else { Model::Gemma2_2b },
        Model::Gemma3_1b,
    ];
    let mut models = stock.map(|stock| stock.model).into_iter().chain(generic);
    let model = models.find(|model| model.global_rope_base() == global_base);
    let model =
        model.ok_or_else(|| inexpressible("rope_theta", global_base, "10000 or 1000000"))?;

    let window = config.layers.iter().find_map(|layer| layer.window).unwrap_or(0) as u32;
    let usual = stock.map_or_else(|| family.config(sizes, window), |stock| stock.config());
    let context = config.context as u32;
    let context = if stock.is_some() { usual.max_seq_len.min(context) } else { context };
    // A window of `max_seq_len` marks a global layer, so a sliding one must stay below it.
    let window = window.min(context);
    let max_seq_len = context + u32::from(window == context && global_base != USUAL_BASE);
    let tuned = stock.map_or(Wrapping::InstructionTuned, |_| usual.wrapping);
    let end_token = |index: usize| end_tokens.get(index).and_then(|&id| id.try_into().ok());
    Ok(ModelConfig {
        display_name: stock.map_or(format!("{family:?}"), |stock| stock.name.into()),
        model,
        wrapping: if is_instruction_tuned { tuned } else { Wrapping::Pretrained },
        vocab_size: if config.vocabulary == PADDED_VOCABULARY {
            262_144
        } else {
            config.vocabulary as u32
        },
        eos_id: end_token(0).or(usual.eos_id),
        secondary_eos_id: end_token(1).or(usual.secondary_eos_id),
        max_seq_len,
        att_cap: config.attention_cap.unwrap_or(0.0),
        final_cap: config.logit_cap.unwrap_or(0.0),
        query_scale: query_scale(config)?,
        attention_window_sizes: Vec::from_iter(
            config.layers.iter().map(|layer| layer.window.map_or(max_seq_len, |_| window)),
        ),
        ..usual
    })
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
        translate(&parse(config_json)?, end_tokens.len() > 1, &end_tokens)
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
        let Architecture { model_type, class, .. } =
            Architecture::GEMMAS[usize::from(family == Family::Gemma3)];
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
            "layer_types": windows.iter().map(|window| if is_global(window) { Attention::Full } else { Attention::Sliding }.name()).collect::<Vec<_>>(),
            "attn_logit_softcapping": cap(self.att_cap),
            "final_logit_softcapping": cap(self.final_cap),
            "rope_theta": self.model.global_rope_base(),
            "rope_local_base_freq": USUAL_BASE,
            "rms_norm_eps": 1e-6,
            "hidden_activation": "gelu_pytorch_tanh",
            "tie_word_embeddings": true,
            "bos_token_id": 2,
            "eos_token_id": if self.wrapping == Wrapping::Pretrained { json!(first_end) } else { json!([first_end, second_end]) },
        }))
    }
}
