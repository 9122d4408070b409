//! Text-generating transformers of a few families, as Hugging Face's files describe them. The
//! conversions of GGUF files and `packmat-llm` share this.

mod config;
mod rope;
mod settings;

pub(crate) use config::Attention;
pub use config::{Biases, Config, Family, Reach};
pub use rope::{Rope, RopePairs, Scaling};
