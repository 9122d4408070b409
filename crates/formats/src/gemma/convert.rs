//! From a checkpoint or an old file to a model that current gemma.cpp loads.

use packmat_tensor::{Bytes, Encoding, Entry, Key, PackOptions, Store, counted};

use super::hf_config;
use super::tensors::{Anatomy, Split, unused_by};
use super::types::{self, Kept};
use super::{CONFIG_KEY, ModelConfig, tokenizer};
use crate::chat::Chat;
use crate::side_files::CONFIG_FILE;
use crate::{Conversion, Error, text_model};

/// Prepares a Gemma 2 or 3 text model for current gemma.cpp.
///
/// `source` is a Hugging Face checkpoint with its `config.json`, whose matrices become `sfp` and
/// whose embedding becomes `bf16`, or a gemma.cpp file of any era, whose streams are copied.
/// `options` overrides that, and matches gemma.cpp's tensor names.
///
/// The tokenizer is the side file `tokenizer.model`, or else the old file's.
///
/// # Errors
///
/// It fails for other models, for settings and types that gemma.cpp cannot express, if the tensors
/// do not fit the config, and if a checksum does not match.
pub fn convert(source: &Store, options: &PackOptions) -> Result<Conversion, Error> {
    source.entries().iter().try_for_each(Entry::expect_untransposed)?;
    convert_unlocated(source, options).map_err(|error| source.locate(error))
}

fn convert_unlocated(source: &Store, options: &PackOptions) -> Result<Conversion, Error> {
    if let Some(Encoding::Trellis(_)) = options.named_codec() {
        return Err(Error::unsupported(
            "gemma.cpp has no trellis codecs; its smallest codec is nuq",
        ));
    }
    let mut notes = Vec::new();
    let (mut config, tensors, kept) = match ModelConfig::of(source)? {
        Some(old) => (modernized(&old)?, Anatomy::of(&old)?.split(source)?, Kept::All),
        None => {
            let (config, tensors) = from_checkpoint(source)?;
            (config, tensors, Kept::Compressed)
        }
    };
    notes.extend(left_out(source, &tensors));

    let mut options = options.clone();
    notes.extend(types::preset_codecs(&tensors, kept, &mut options));
    types::limit_widening(&tensors, &mut options);
    for (key, hf_name) in Anatomy::of(&config)?.names() {
        options = options.calibrated_as(&key, &hf_name);
    }
    let entries = tensors.into_iter().map(|tensor| types::with_plain_norm(tensor.entry));
    let entries = entries.collect::<Result<Vec<_>, _>>()?;
    config.weight = types::check(&entries, &options, &mut notes)?;
    if !config.vocab_size.is_multiple_of(32) {
        notes.push(
            "the vocabulary is not a multiple of 32, which gemma.cpp's greedy sampling may need"
                .into(),
        );
    }

    let mut store = source.with_entries(entries)?;
    notes.extend(tokenizer::move_into_blob(&mut store)?.map(String::from));
    store.insert_blob(Key::new(CONFIG_KEY)?, Bytes::new(config.to_bytes()?));
    Ok(Conversion { store, options, notes })
}

fn from_checkpoint(source: &Store) -> Result<(ModelConfig, Vec<Split<'_>>), Error> {
    let file = source
        .file(CONFIG_FILE)?
        .ok_or_else(|| Error::unsupported("it has no config.json; give the model's folder"))?;
    let settings = hf_config::parse(&file)?;
    let Chat { end_tokens, is_instruction_tuned } = Chat::of(source)?;
    let config = hf_config::translate(&settings, is_instruction_tuned, &end_tokens)?;
    let tensors = Anatomy::of(&config)?.split_from_hf(source, settings.vocabulary)?;
    Ok((config, tensors))
}

/// The same text model, with every field as current gemma.cpp writes it.
fn modernized(old: &ModelConfig) -> Result<ModelConfig, Error> {
    let (family, sizes) = old.outline()?;
    let current = family.config(sizes, 0);
    Ok(ModelConfig {
        num_layers: current.num_layers,
        num_tensor_scales: 0,
        use_local_attention: false,
        layer_configs: current.layer_configs,
        vit_config: current.vit_config,
        pool_dim: current.pool_dim,
        eos_id: old.eos_id.or(current.eos_id),
        secondary_eos_id: old.secondary_eos_id.or(current.secondary_eos_id),
        scale_base_names: current.scale_base_names,
        flat_vision: false,
        ..old.clone()
    })
}

/// Notes what the split form does not carry over.
fn left_out(source: &Store, tensors: &[Split<'_>]) -> Vec<String> {
    let embedding = &tensors[0].entry;
    let whole_embedding = tensors[0].sources[0];
    let mut notes = Vec::new();
    let head = text_model::find(source, text_model::OUTPUT).map(Entry::name);
    let unused = unused_by(source, tensors).into_iter().map(Entry::name);
    let unused = Vec::from_iter(unused.filter(|&name| Some(name) != head));
    if let Some(first) = unused.first() {
        notes.push(format!(
            "left out {} that the text model does not use, such as {first:?}",
            counted(unused.len(), "tensor")
        ));
    }
    if embedding.shape() != whole_embedding.shape() {
        notes.push(format!("the embedding was cut to gemma.cpp's {} rows", embedding.shape()[0]));
    }
    notes
}
