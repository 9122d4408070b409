//! gemma.cpp's files: reading those of every era, and writing Gemma 2 and 3 models that it loads.

mod config;
mod convert;
mod hf_config;
mod nuq_layout;
mod read;
mod stock;
mod tensors;

pub use config::{
    Activation, LayerConfig, LayerType, Model, ModelConfig, PostNorm, PostQk, QueryScale,
    VitConfig, WeightType, Wrapping,
};
pub use convert::{convert, to_hugging_face};
pub use nuq_layout::NuqLayout;
pub use read::{ReadOptions, read};

pub use crate::Conversion;

const CONFIG_KEY: &str = "config";
const TOKENIZER_KEY: &str = "tokenizer";
/// The `tokenizer` blob of a model that runs on token ids.
const NO_TOKENIZER: &[u8] = b"unavailable";
