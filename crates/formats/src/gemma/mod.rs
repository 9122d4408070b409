//! gemma.cpp's files: reading those of every era, and writing Gemma 2 and 3 models that it loads.
//!
//! ```no_run
//! use packmat_formats::gemma;
//! use packmat_formats::tensor::{AtomicFile, PackOptions, pack};
//!
//! let checkpoint = packmat_formats::open("gemma-3-1b-it/", &Default::default())?;
//! let converted = gemma::convert(&checkpoint, &PackOptions::default())?;
//! let mut file = AtomicFile::create("model.sbs")?;
//! pack(&converted.store, &mut file, &converted.options, &())?;
//! file.commit()?;
//! # Ok::<(), packmat_formats::Error>(())
//! ```

mod config;
mod convert;
mod hf_config;
mod nuq_layout;
mod read;
mod stock;
mod tensors;
mod to_checkpoint;
mod tokenizer;
mod types;

pub use config::{
    Activation, LayerConfig, LayerType, Model, ModelConfig, PostNorm, PostQk, QueryScale,
    VitConfig, WeightType, Wrapping,
};
pub use convert::convert;
pub use nuq_layout::NuqLayout;
pub use read::{ReadOptions, read};
#[doc(hidden)]
pub use to_checkpoint::stored_name;
pub use to_checkpoint::to_hugging_face;

pub use crate::Conversion;

const CONFIG_KEY: &str = "config";
const TOKENIZER_KEY: &str = "tokenizer";
