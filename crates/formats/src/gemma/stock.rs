//! The configs of Google's models.

use std::str::FromStr;

use super::{
    LayerConfig, Model, ModelConfig, PostNorm, QueryScale, VitConfig, WeightType, Wrapping,
};
use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Gemma1,
    Gemma2,
    Gemma3,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Sizes {
    pub(super) layers: u32,
    pub(super) model: u32,
    pub(super) hidden: u32,
    pub(super) heads: u32,
    pub(super) kv_heads: u32,
    pub(super) head: u32,
}

pub(super) struct Stock {
    pub(super) model: Model,
    pub(super) name: &'static str,
    pub(super) family: Family,
    pub(super) sizes: Sizes,
    window: u32,
}

const fn stock(
    model: Model,
    name: &'static str,
    family: Family,
    sizes: [u32; 6],
    window: u32,
) -> Stock {
    let [layers, model_dim, hidden, heads, kv_heads, head] = sizes;
    Stock {
        model,
        name,
        family,
        sizes: Sizes { layers, model: model_dim, hidden, heads, kv_heads, head },
        window,
    }
}

pub(super) const STOCK: [Stock; 10] = [
    stock(Model::Gemma1_2b, "Gemma2B", Family::Gemma1, [18, 2048, 16_384, 8, 1, 256], 4096),
    stock(Model::Gemma1_7b, "Gemma7B", Family::Gemma1, [28, 3072, 24_576, 16, 16, 256], 4096),
    stock(Model::Gemma2_2b, "Gemma2_2B", Family::Gemma2, [26, 2304, 9216, 8, 4, 256], 4096),
    stock(Model::Gemma2_9b, "Gemma2_9B", Family::Gemma2, [42, 3584, 14_336, 16, 8, 256], 4096),
    stock(Model::Gemma2_27b, "Gemma2_27B", Family::Gemma2, [46, 4608, 36_864, 32, 16, 128], 4096),
    stock(Model::Gemma3_270m, "Gemma3_270M", Family::Gemma3, [18, 640, 2048, 4, 1, 256], 512),
    stock(Model::Gemma3_1b, "Gemma3_1B", Family::Gemma3, [26, 1152, 6912, 4, 1, 256], 512),
    stock(Model::Gemma3_4b, "Gemma3_4B", Family::Gemma3, [34, 2560, 10_240, 8, 4, 256], 1024),
    stock(Model::Gemma3_12b, "Gemma3_12B", Family::Gemma3, [48, 3840, 15_360, 16, 8, 256], 1024),
    stock(Model::Gemma3_27b, "Gemma3_27B", Family::Gemma3, [62, 5376, 21_504, 32, 16, 128], 1024),
];

/// The tensors of a layer that take a scale from `Fscales`, in its order.
pub(super) const SCALED_TENSORS: [&str; 8] = [
    "att_ein",
    "qkv_ein",
    "gr_lin_x_w",
    "gr_lin_y_w",
    "gr_lin_out_w",
    "gr_gate_w",
    "gating_ein",
    "linear_w",
];

impl Family {
    /// A current config for a text model of this family and these sizes, with the usual settings.
    pub(super) fn config(self, sizes: Sizes, window: u32) -> ModelConfig {
        let (max_seq_len, vocab_size, global_every) = match self {
            Self::Gemma1 => (4096, 256_000, 1),
            Self::Gemma2 => (8192, 256_000, 2),
            Self::Gemma3 => (32_768, 262_144, 6),
        };
        let layer = LayerConfig {
            model_dim: sizes.model,
            ff_hidden_dim: sizes.hidden,
            heads: sizes.heads,
            kv_heads: sizes.kv_heads,
            qkv_dim: sizes.head,
            optimized_gating: self != Self::Gemma2,
            post_norm: if self == Self::Gemma1 { PostNorm::None } else { PostNorm::RmsNorm },
            use_qk_norm: Some(self == Self::Gemma3),
            ..LayerConfig::default()
        };
        ModelConfig {
            weight: WeightType::Sfp,
            num_layers: sizes.layers,
            model_dim: sizes.model,
            vocab_size,
            max_seq_len,
            att_cap: if self == Self::Gemma2 { 50.0 } else { 0.0 },
            final_cap: if self == Self::Gemma2 { 30.0 } else { 0.0 },
            layer_configs: vec![layer; sizes.layers as usize],
            attention_window_sizes: (1..=sizes.layers)
                .map(|n| if n % global_every == 0 { max_seq_len } else { window })
                .collect(),
            vit_config: VitConfig { pool_dim: Some(1), ..VitConfig::default() },
            pool_dim: Some(1),
            eos_id: Some(1),
            secondary_eos_id: Some(if self == Self::Gemma3 { 106 } else { 107 }),
            scale_base_names: Some(SCALED_TENSORS.map(String::from).to_vec()),
            ..ModelConfig::default()
        }
    }
}

impl Stock {
    pub(super) fn config(&self) -> ModelConfig {
        let vlm = self.family == Family::Gemma3 && self.model != Model::Gemma3_270m;
        ModelConfig {
            display_name: self.name.into(),
            model: self.model,
            wrapping: if vlm { Wrapping::Gemma3Vlm } else { Wrapping::InstructionTuned },
            query_scale: if self.model == Model::Gemma2_27b {
                QueryScale::ModelDimPerHead
            } else {
                QueryScale::QkvDim
            },
            ..self.family.config(self.sizes, self.window)
        }
    }

    /// `gemma2-2b`; and for the first family, `gemma-2b`.
    pub(super) fn flag(&self) -> String {
        let name = self.name.to_lowercase();
        if self.family == Family::Gemma1 {
            name.replace("gemma", "gemma-")
        } else {
            name.replace('_', "-")
        }
    }
}

impl Model {
    /// gemma.cpp's config for the text part of the instruction-tuned model, for Gemma 1, 2 and 3.
    #[doc(hidden)]
    pub fn stock_config(self) -> Option<ModelConfig> {
        self.stock().map(Stock::config)
    }

    pub(super) fn stock(self) -> Option<&'static Stock> {
        STOCK.iter().find(|stock| stock.model == self)
    }

    /// gemma.cpp takes this from the model's number, not from its config.
    pub(super) fn global_rope_base(self) -> f64 {
        if (Self::Gemma3_4b as u32..=Self::Gemma3_27b as u32).contains(&(self as u32)) {
            1e6
        } else {
            1e4
        }
    }
}

impl FromStr for Model {
    type Err = Error;

    /// Takes the names of the models with a stock config, such as `gemma2-2b` or `gemma3-270m`.
    fn from_str(name: &str) -> Result<Self, Error> {
        let plain = |name: &str| name.to_lowercase().replace(['-', '_'], "");
        let known = || STOCK.iter().map(Stock::flag).collect::<Vec<_>>().join(", ");
        let found = STOCK.iter().find(|stock| plain(stock.name) == plain(name));
        found.map(|stock| stock.model).ok_or_else(|| {
            Error::invalid(format!("unknown model {name:?}; the models are {}", known()))
        })
    }
}

impl ModelConfig {
    /// The family and the sizes, if this is a Gemma 2 or 3 with all layers alike.
    pub(super) fn outline(&self) -> Result<(Family, Sizes), Error> {
        let family =
            self.model.stock().map(|stock| stock.family).filter(|&family| family != Family::Gemma1);
        if family.is_none() {
            return Err(Error::unsupported(format!(
                "it is a {:?} model; only Gemma 2 and 3 are converted",
                self.model
            )));
        }
        let layers = &self.layer_configs;
        let Some(layer) = layers.first().filter(|first| layers.iter().all(|layer| layer == *first))
        else {
            return Err(Error::unsupported(
                "its config has no layers, or layers of different sizes",
            ));
        };
        let sizes = Sizes {
            layers: layers.len() as u32,
            model: self.model_dim,
            hidden: layer.ff_hidden_dim,
            heads: layer.heads,
            kv_heads: layer.kv_heads,
            head: layer.qkv_dim,
        };
        sizes.check()?;
        // The number only selects the RoPE base, so the layers tell the family.
        let family = if layer.use_qk_norm == Some(true) { Family::Gemma3 } else { Family::Gemma2 };
        let plain = layer.post_norm == PostNorm::RmsNorm
            && !layer.ff_biases
            && !self.absolute_pe
            && layer.post_qk == super::PostQk::Rope;
        if !plain || self.attention_window_sizes.len() != layers.len() {
            return Err(Error::unsupported("its config has options that Gemma 2 and 3 lack"));
        }
        Ok((family, sizes))
    }
}

impl Sizes {
    /// gemma.cpp's known limits.
    pub(super) fn check(self) -> Result<(), Error> {
        let queries = self.heads.saturating_mul(self.head);
        let wide = |size: u32| size.is_multiple_of(4) && (1..=36_864).contains(&size);
        let rules = [
            ("num_hidden_layers", self.layers, (1..=999).contains(&self.layers), "from 1 to 999"),
            ("hidden_size", self.model, wide(self.model), "a multiple of 4 up to 36,864"),
            ("intermediate_size", self.hidden, wide(self.hidden), "a multiple of 4 up to 36,864"),
            (
                "head_dim",
                self.head,
                self.head <= 1024 && self.head.is_multiple_of(2),
                "even and at most 1,024",
            ),
            (
                "num_attention_heads times head_dim",
                queries,
                wide(queries),
                "a multiple of 4 up to 36,864",
            ),
            (
                "num_key_value_heads",
                self.kv_heads,
                self.heads.is_multiple_of(self.kv_heads),
                "a divisor of num_attention_heads",
            ),
        ];
        match rules.iter().find(|rule| !rule.2) {
            Some((name, value, _, rule)) => {
                Err(Error::unsupported(format!("{name} is {value}, but gemma.cpp needs it {rule}")))
            }
            None => Ok(()),
        }
    }
}
