//! Whole models: from a checkpoint or an old file to a current one, and back.

use std::collections::HashSet;

use packmat_tensor::{Bytes, Codec, DType, Encoding, Entry, Key, PackOptions, Store};
use serde_json::json;

use super::hf_config::Settings;
use super::tensors::Anatomy;
use super::{CONFIG_KEY, ModelConfig, NO_TOKENIZER, TOKENIZER_KEY, WeightType};
use crate::chat::Chat;
use crate::{Conversion, Error};

const CONFIG_FILE: &str = "config.json";
const TOKENIZER_FILE: &str = "tokenizer.model";

/// gemma.cpp's types and the bits by which it ranks them.
const WEIGHT_TYPES: [(DType, WeightType, u8); 5] = [
    (DType::Nuq, WeightType::Nuq, 4),
    (DType::Sfp, WeightType::Sfp, 8),
    (DType::I8, WeightType::I8, 8),
    (DType::Bf16, WeightType::Bf16, 16),
    (DType::F32, WeightType::F32, 32),
];

/// Prepares a Gemma 2 or 3 text model for current gemma.cpp.
///
/// `source` is a Hugging Face checkpoint with its `config.json`, whose matrices become `sfp` and
/// whose embedding becomes `bf16`, or a gemma.cpp file of any era, whose streams are copied.
/// `options` overrides that, and matches gemma.cpp's tensor names.
///
/// The tokenizer is the side file `tokenizer.model`, or else the old file's.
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
    let migrated = ModelConfig::of(source)?;
    let mut notes = Vec::new();
    let (mut config, parts) = match &migrated {
        Some(old) => (modernized(old)?, anatomy(old)?.split(source)?),
        None => {
            let file = source.file(CONFIG_FILE)?.ok_or_else(|| {
                Error::unsupported("it has no config.json; give the model's folder")
            })?;
            let settings = Settings::parse(&file)?;
            let Chat { end_tokens, is_instruction_tuned, notes: ignored } = Chat::of(source)?;
            let config = settings.config(is_instruction_tuned, &end_tokens)?;
            notes.extend(ignored);
            notes.extend(settings.note_on_scaling());
            if let [_, _, further @ ..] = &end_tokens[..]
                && !further.is_empty()
            {
                notes.push(format!(
                    "gemma.cpp has two end tokens, so it will not stop at {further:?}"
                ));
            }
            let parts = anatomy(&config)?.split_from_hf(source, settings.vocabulary()? as usize)?;
            (config, parts)
        }
    };
    notes.extend(left_out(source, &parts)?);
    let mut options = options.clone();
    let mut entries = Vec::new();
    let mut requantized = 0;
    for (entry, sources) in parts {
        let stored = sources[0].dtype();
        let entry = if entry.shape().len() == 1 { plain_vector(entry)? } else { entry };
        if entry.shape().len() == 2 && options.override_for(&entry).is_none() {
            let kept = stored.codec().filter(|_| migrated.is_some() || stored.is_compressed());
            // `Anatomy` lists the embedding first.
            let is_embedding = entries.is_empty();
            let preset = match (options.named_codec(), kept) {
                // The embedding is also the output matrix, where sfp's error shows most.
                (None | Some(Encoding::Codec(Codec::Sfp)), None) if is_embedding => {
                    Some(Codec::Bf16)
                }
                (None, _) => Some(kept.unwrap_or(Codec::Sfp)),
                (Some(_), _) => None,
            };
            if let Some(codec) = preset {
                requantized += usize::from(stored.is_compressed() && entry.dtype() != stored);
                options.preset(entry.name(), codec.into());
            }
        }
        entries.push(entry);
    }
    options = anatomy(&config)?
        .names()
        .fold(options, |options, (key, hf_name)| options.calibrated_as(&key, &hf_name));
    if requantized > 0 {
        notes.push(format!("{requantized} tensors were requantized, because their groups do not survive the split form"));
    }
    config.weight = check_types(&entries, &options, &mut notes)?;
    if !config.vocab_size.is_multiple_of(32) {
        notes.push(
            "the vocabulary is not a multiple of 32, which gemma.cpp's greedy sampling may need"
                .into(),
        );
    }

    let mut store = source.with_entries(entries)?;
    let stored_tokenizer = source.blob(TOKENIZER_KEY)?.filter(|blob| **blob != *NO_TOKENIZER);
    let tokenizer =
        store.remove_file(TOKENIZER_FILE)?.map(check_tokenizer).transpose()?.or(stored_tokenizer);
    // Such a model starts with the tag of its first piece.
    if tokenizer.as_ref().is_some_and(|bytes| !bytes.starts_with(b"\n")) {
        notes.push(
            "the tokenizer does not look like a SentencePiece model; gemma.cpp aborts on any other"
                .into(),
        );
    }
    if tokenizer.is_none() {
        notes.push(
            "there is no tokenizer.model, so gemma.cpp needs its --tokenizer option for text"
                .into(),
        );
    }
    store.insert_blob(
        Key::new(TOKENIZER_KEY)?,
        tokenizer.unwrap_or_else(|| Bytes::new(NO_TOKENIZER)),
    );
    store.insert_blob(Key::new(CONFIG_KEY)?, Bytes::new(config.to_bytes()?));
    Ok(Conversion { store, options, notes })
}

fn anatomy(config: &ModelConfig) -> Result<Anatomy, Error> {
    config.outline().map(|(family, sizes)| Anatomy::new(family, sizes, config.vocab_size))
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

fn unused_by<'a>(source: &'a Store, parts: &[(Entry, Vec<&Entry>)]) -> Vec<&'a Entry> {
    let used: HashSet<&str> =
        parts.iter().flat_map(|(_, sources)| sources).map(|entry| entry.name()).collect();
    source.entries().iter().filter(|entry| !used.contains(entry.name())).collect()
}

/// Notes what the split form does not carry over.
fn left_out(source: &Store, parts: &[(Entry, Vec<&Entry>)]) -> Result<Vec<String>, Error> {
    let embedding = &parts[0].0;
    let whole_embedding = parts[0].1[0];
    let mut notes = Vec::new();
    let mut unused = Vec::new();
    for entry in unused_by(source, parts) {
        if !entry.name().ends_with("lm_head.weight") {
            unused.push(entry.name());
        } else if !entry.same_bytes(whole_embedding)? {
            return Err(entry.locate(Error::unsupported(
                "it differs from the embedding, but gemma.cpp supports only tie_word_embeddings",
            )));
        }
    }
    if let Some(first) = unused.first() {
        notes.push(format!(
            "{} tensors that the text model does not use were left out, such as {first:?}",
            unused.len()
        ));
    }
    if embedding.shape() != whole_embedding.shape() {
        notes.push(format!("the embedding was cut to gemma.cpp's {} rows", embedding.shape()[0]));
    }
    Ok(notes)
}

/// gemma.cpp ignores the scale of a norm's weights, and has no f16.
fn plain_vector(entry: Entry) -> Result<Entry, Error> {
    if entry.dtype() == DType::Bf16 && entry.scale() == 1.0 {
        return Ok(entry);
    }
    entry.decoded(DType::F32)?.with_source_dtype(entry.source_dtype())
}

/// Refuses types that gemma.cpp would abort on or misread, and gives the narrowest.
fn check_types(
    entries: &[Entry],
    options: &PackOptions,
    notes: &mut Vec<String>,
) -> Result<WeightType, Error> {
    let mut types = Vec::new();
    let mut note = |text: &str| {
        notes.extend((!notes.iter().any(|note| note == text)).then(|| text.to_owned()))
    };
    for (index, entry) in entries.iter().enumerate() {
        let dtype = options.dtype_for(entry)?;
        let refuse = |rule: &str| {
            Err(Error::unsupported(format!("it cannot be {dtype}: gemma.cpp {rule}"))
                .in_tensor(entry.name()))
        };
        let Some(known) = WEIGHT_TYPES.iter().find(|known| known.0 == dtype) else {
            return refuse("has no such type");
        };
        if options.prunes(entry) {
            return Err(
                Error::unsupported("gemma.cpp has no block-sparse tensors").in_tensor(entry.name())
            );
        }
        match dtype {
            _ if entry.shape().len() == 1 && dtype.is_compressed() => {
                return refuse("needs norms in bf16 or f32");
            }
            _ if entry.name().starts_with("gating2_w")
                && dtype != options.dtype_for(&entries[index - 1])? =>
            {
                return refuse("needs both gating matrices in one type");
            }
            DType::Nuq if index == 0 => return refuse("cannot look up a NUQ embedding"),
            DType::Nuq => note(
                "gemma.cpp reads nuq only if it was built with GEMMA_ENABLE_NUQ=1, and its commit 3ed403e \
                 decodes nuq wrongly on CPUs with AVX-512 VBMI (Ice Lake, Zen 4 and later); build it for AVX2 there",
            ),
            DType::I8 if entry.shape()[0] >= 1024 => note(
                "gemma.cpp cannot convert large i8 tensors to bf16 when loading; leave that mode off",
            ),
            _ => {}
        }
        if matches!(dtype, DType::F32 | DType::Nuq | DType::I8)
            && dtype.size_of(entry.shape().count()) >= 1 << 31
        {
            note("a tensor has 2 GiB or more, so gemma.cpp must memory-map the file");
        }
        types.push(known);
    }
    Ok(types.into_iter().min_by_key(|known| known.2).map_or(WeightType::Unknown, |known| known.1))
}

/// gemma.cpp aborts on a tokenizer that does not parse.
fn check_tokenizer(bytes: Bytes) -> Result<Bytes, Error> {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(32)]);
    let mistakes = ["{", "\u{FEFF}", "<", "version https://git-lfs"];
    if bytes.is_empty() || mistakes.iter().any(|start| text.starts_with(start)) {
        return Err(Error::unsupported(
            "the tokenizer is empty, JSON, HTML or a Git LFS pointer; gemma.cpp needs the SentencePiece tokenizer.model",
        ));
    }
    Ok(bytes)
}

/// A gemma.cpp model, stacked or split, under Hugging Face's names and layout, with a `config.json`
/// and its tokenizer as side files. The tensors stay compressed wherever their groups allow it.
///
/// Other tensors, such as a vision tower's, keep their names.
pub fn to_hugging_face(source: &Store) -> Result<Store, Error> {
    let config = ModelConfig::of(source)?.ok_or_else(|| {
        source.locate(Error::unsupported(
            "it is not a gemma.cpp model, so it has no other names to go back to",
        ))
    })?;
    let anatomy = anatomy(&config).map_err(|error| source.locate(error))?;
    let parts = anatomy.split(source)?;
    let others = unused_by(source, &parts).into_iter().cloned();
    let split: Vec<_> = parts.into_iter().map(|(entry, _)| entry).collect();
    let mut store = source.with_entries(anatomy.to_hf(split)?.into_iter().chain(others))?;

    // The original is kept unless it describes more than was converted.
    let original = source.file(CONFIG_FILE)?.and_then(|file| Settings::parse(&file).ok());
    let describes_this = |settings: &Settings| {
        settings.is_text_only() && settings.vocabulary().ok() == Some(config.vocab_size)
    };
    if !original.as_ref().is_some_and(describes_this) {
        let mut settings = config.hugging_face_settings()?;
        // The weights were trained with it, and Transformers can apply it.
        if let Some((_, scaling)) = original.as_ref().and_then(Settings::dropped_scaling) {
            settings["rope_scaling"] =
                json!({ "rope_type": "linear", "factor": scaling["factor"] });
        }
        store.insert_file(CONFIG_FILE, Bytes::new(format!("{settings:#}\n")));
    }
    if let Some(tokenizer) = source.blob(TOKENIZER_KEY)?.filter(|blob| **blob != *NO_TOKENIZER) {
        store.insert_file(TOKENIZER_FILE, tokenizer);
    }
    store.remove_blob(CONFIG_KEY);
    store.remove_blob(TOKENIZER_KEY);
    Ok(store)
}
