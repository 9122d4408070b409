//! Models that have another program's names and layout.

use std::fmt;

use packmat_formats::{gemma, gguf};
use packmat_tensor::{Error, Store};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    GemmaCpp,
    LlamaCpp,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::GemmaCpp { "gemma.cpp" } else { "llama.cpp" })
    }
}

impl Origin {
    /// It fails if gemma.cpp's config is damaged.
    pub(crate) fn of(store: &Store) -> Result<Option<Self>, Error> {
        if gguf::is_model(store) {
            return Ok(Some(Self::LlamaCpp));
        }
        Ok(gemma::ModelConfig::of(store)?.map(|_| Self::GemmaCpp))
    }

    /// For a note, which is not worth an error.
    pub(crate) fn is_of(self, store: &Store) -> bool {
        Self::of(store).is_ok_and(|origin| origin == Some(self))
    }
}

/// A model of llama.cpp or gemma.cpp as Transformers has it, and any other as it is. Its notes are those of the conversion.
///
/// # Errors
///
/// It fails if such a model is damaged, or of an architecture that is not converted.
pub fn in_hugging_face_form(store: &Store) -> Result<Store, Error> {
    match Origin::of(store)? {
        Some(Origin::LlamaCpp) => gguf::to_hugging_face(store),
        Some(Origin::GemmaCpp) => Ok(gemma::to_hugging_face(store)?.with_notes(Vec::new())),
        None => Ok(store.clone().with_notes(Vec::new())),
    }
}
