//! Text-generating transformers of a few architectures, as Hugging Face's files describe them. The
//! conversions to GGUF and to gemma.cpp's files share this with `packmat-llm`.

mod architecture;
mod config;
mod experts;
mod modules;
mod reach;
mod rope;
mod settings;

pub use architecture::{Architecture, BiasRule, Defaults, ExpertMatrices, ExpertNames, WindowRule};
pub use config::{Biases, Config, Mixture};
pub use experts::{Experts, Projection, Stack};
pub use modules::{Module, Place};
pub(crate) use reach::Attention;
pub use reach::Reach;
pub use rope::{Rope, RopePairs, Scaling};
