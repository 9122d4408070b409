//! Text-generating transformers of a few families, as Hugging Face's files describe them. The
//! conversions of GGUF files and `packmat-llm` share this.

mod config;
mod rope;
mod settings;

pub(crate) use config::Attention;
pub use config::{Biases, Config, Family, Reach};
use packmat_tensor::{Entry, Store};
pub use rope::{Rope, RopePairs, Scaling};

use crate::Error;

/// A tensor of the text model, which may be part of a model that also sees images.
///
/// # Errors
///
/// It fails if the tensor is missing, or was transposed.
pub fn tensor<'a>(store: &'a Store, name: &str) -> Result<&'a Entry, Error> {
    let nested = || spellings(name).into_iter().find_map(|name| store.get(&name).ok());
    let entry = nested().map_or_else(|| store.get(name), Ok)?;
    entry.expect_untransposed()?;
    Ok(entry)
}

/// A text model's own name for a tensor, and those that it has in larger models.
pub(crate) fn spellings(name: &str) -> [String; 3] {
    [
        name.into(),
        format!("language_model.{name}"),
        name.replacen("model.", "model.language_model.", 1),
    ]
}
