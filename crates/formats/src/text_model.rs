//! Finding a text model's tensors, under whichever names its checkpoint has.

use packmat_tensor::{Entry, Store};

use crate::{Error, tying};

/// The name of the embedding in a model with a head.
pub const EMBEDDING: &str = "model.embed_tokens.weight";
/// The name of the matrix that gives the logits.
pub const OUTPUT: &str = "lm_head.weight";

/// The tensor that a text model with a head calls `name`.
///
/// # Errors
///
/// It fails if the tensor is missing, or was transposed.
pub fn tensor<'a>(store: &'a Store, name: &str) -> Result<&'a Entry, Error> {
    let entry = find(store, name).map_or_else(|| store.get(name), Ok)?;
    entry.expect_untransposed()?;
    Ok(entry)
}

/// The same, if there is one.
pub fn find<'a>(store: &'a Store, name: &str) -> Option<&'a Entry> {
    spellings(name).into_iter().find_map(|name| store.get(&name).ok())
}

/// `name` in a text model with a head and without one, and in the models that also see images.
pub(crate) fn spellings(name: &str) -> [String; 5] {
    let in_base_model = name.strip_prefix("model.").unwrap_or(name);
    [
        name.into(),
        in_base_model.into(),
        format!("language_model.{name}"),
        format!("language_model.{in_base_model}"),
        format!("model.language_model.{in_base_model}"),
    ]
}

/// The two matrices with a row for each token.
#[derive(Clone, Copy, Debug)]
pub struct Tables<'a> {
    /// The one that tokens are looked up in.
    pub embedding: &'a Entry,
    /// The one that gives the logits.
    pub output: &'a Entry,
}

impl<'a> Tables<'a> {
    /// Those that Transformers loads, given the config's `tie_word_embeddings`.
    ///
    /// # Errors
    ///
    /// It fails if one is missing, was transposed or cannot be read.
    pub fn of(store: &'a Store, config_ties_them: bool) -> Result<Self, Error> {
        let stored = [EMBEDDING, OUTPUT].map(|name| find(store, name));
        stored.iter().flatten().try_for_each(|entry| entry.expect_untransposed())?;
        let tied = if config_ties_them { tying::tensors_of_places(&stored)? } else { None };
        Ok(match tied.as_deref() {
            Some(&[embedding, output]) => Self { embedding, output },
            _ => Self { embedding: tensor(store, EMBEDDING)?, output: tensor(store, OUTPUT)? },
        })
    }

    /// Whether they are one tensor.
    pub fn are_tied(self) -> bool {
        self.embedding.name() == self.output.name()
    }
}
