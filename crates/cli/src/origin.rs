//! Models that have another program's names and layout.

use packmat_formats::{gemma, gguf};
use packmat_tensor::{Error, Store};

use crate::Host;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    GemmaCpp,
    LlamaCpp,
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

/// A model of llama.cpp or gemma.cpp as Transformers has it, and any other as it is.
///
/// # Errors
///
/// It fails if such a model is damaged, or of an architecture that is not converted.
pub fn in_hugging_face_form(store: &Store, host: &dyn Host) -> Result<Store, Error> {
    match Origin::of(store)? {
        Some(Origin::LlamaCpp) => Ok(host.pass_on(gguf::to_hugging_face(store)?)),
        Some(Origin::GemmaCpp) => gemma::to_hugging_face(store),
        None => Ok(store.clone()),
    }
}
