//! From a gemma.cpp model back to Hugging Face's files.

use packmat_tensor::{Bytes, Store};
use serde_json::json;

use super::hf_config;
use super::tensors::{Anatomy, unused_by};
use super::{CONFIG_KEY, ModelConfig, TOKENIZER_KEY, tokenizer};
use crate::Error;
use crate::side_files::{CONFIG_FILE, SENTENCEPIECE_FILE};
use crate::transformer::Config;

/// A gemma.cpp model, stacked or split, under Hugging Face's names and layout, with a `config.json`
/// and its tokenizer as side files. The tensors stay compressed wherever their groups allow it.
///
/// Other tensors, such as a vision tower's, keep their names.
///
/// # Errors
///
/// It fails unless the model is a Gemma 2 or 3 whose tensors fit its config, and if a checksum does
/// not match.
pub fn to_hugging_face(source: &Store) -> Result<Store, Error> {
    let config = ModelConfig::of(source)?.ok_or_else(|| {
        source.locate(Error::unsupported(
            "it is not a gemma.cpp model, so it has no other names to go back to",
        ))
    })?;
    let anatomy = Anatomy::of(&config).map_err(|error| source.locate(error))?;
    let split = anatomy.split(source)?;
    let others = unused_by(source, &split).into_iter().cloned();
    let mut store = source.with_entries(anatomy.to_hf(split)?.into_iter().chain(others))?;

    // The original is kept unless it describes more than was converted.
    let original = source.file(CONFIG_FILE)?.and_then(|file| hf_config::parse(&file).ok());
    let describes_this = |settings: &Config| {
        !settings.sees_images && settings.vocabulary == config.vocab_size as usize
    };
    if !original.as_ref().is_some_and(describes_this) {
        let mut settings = config.hugging_face_settings()?;
        // The weights were trained with it, and Transformers can apply it.
        if let Some(factor) = original.as_ref().and_then(hf_config::linear_scaling) {
            settings["rope_scaling"] = json!({ "rope_type": "linear", "factor": factor });
        }
        store.insert_file(CONFIG_FILE, Bytes::new(format!("{settings:#}\n")));
    }
    if let Some(tokenizer) = tokenizer::stored_in(source)? {
        store.insert_file(SENTENCEPIECE_FILE, tokenizer);
    }
    store.remove_blob(CONFIG_KEY);
    store.remove_blob(TOKENIZER_KEY);
    Ok(store)
}

/// The tensor of a gemma.cpp model that holds the matrix which [`to_hugging_face`] calls `name`, and perhaps
/// others too.
///
/// # Errors
///
/// It fails as that does.
#[doc(hidden)]
pub fn stored_name(source: &Store, name: &str) -> Result<Option<String>, Error> {
    let anatomy = ModelConfig::of(source)?.as_ref().map(Anatomy::of).transpose()?;
    Ok(anatomy.and_then(|anatomy| anatomy.stored_name(source, name)))
}
