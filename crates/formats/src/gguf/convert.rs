//! Preparing any store for a GGUF file.

use packmat_tensor::{Codec, DType, Encoding, Entry, Ggml, PackOptions, Store, TensorLayout};

use super::container::has_type;
use super::model::{self, Converted, EMBEDDING, OUTPUT};
use super::{Metadata, describes_tensors, file_type, unquantized};
use crate::conversion::listed;
use crate::side_files::{CONFIG_FILE, GGUF_METADATA_FILE};
use crate::transformer::Architecture;
use crate::{Conversion, Error, json};

const USUAL_CODEC: Ggml = Ggml::Q8_0;

/// Prepares `source` for [`pack`](super::pack).
///
/// A Hugging Face checkpoint of Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE, Granite, Granite-MoE or
/// Gemma 3 becomes a model that llama.cpp runs,
/// with its tokenizer, and `options` then matches llama.cpp's names. Anything else keeps its names,
/// and its [`Metadata`] if it has some. Without a codec, matrices get `q8_0` unless they have one
/// of ggml's block types already.
///
/// # Errors
///
/// It fails if GGUF lacks the codec, or cannot describe the model or its tokenizer.
pub fn convert(source: &Store, options: &PackOptions) -> Result<Conversion, Error> {
    convert_unlocated(source, options).map_err(|error| source.locate(error))
}

fn convert_unlocated(source: &Store, given: &PackOptions) -> Result<Conversion, Error> {
    let mut options = given.clone();
    options.mix_ggml_types();
    let codec = options.named_codec().unwrap_or(USUAL_CODEC.into());
    check_codec(codec)?;
    let options = if given.is_mix() { options } else { options.codec(codec) };
    let Conversion { store: source, mut options, mut notes } = plain(source, options)?;
    let mut store = if is_convertible(&source, &mut notes)? {
        let Converted { store, renamed, absorbed, notes: more } = model::from_checkpoint(&source)?;
        notes.extend(more);
        notes.extend(left_out(&source, &absorbed));
        for (name, old_name) in renamed {
            options = options.calibrated_as(&name, &old_name);
        }
        store
    } else {
        notes.extend(left_out(&source, &[GGUF_METADATA_FILE.to_owned()]));
        source
    };

    if given.named_codec().is_none() {
        let quantized =
            store.entries().iter().filter(|entry| matches!(entry.dtype(), DType::Ggml(_)));
        quantized.for_each(|entry| options.preset(entry.name(), Encoding::Keep));
    }
    // An embedding that does not give the logits too bears as much rounding as the other matrices.
    let has_one_type = given.named_codec().is_some() && !given.is_mix();
    if has_one_type && store.get(EMBEDDING).is_ok() && store.get(OUTPUT).is_ok() {
        options.preset(EMBEDDING, codec);
    }
    if unquantized::architecture(&store)?.is_some() {
        keep_unquantized(&store, &mut options)?;
    }
    store = store.with_entries(without_scales(&store, &options)?)?;
    if let Some(metadata) = Metadata::of(&store)?.filter(|_| model::is_model(&store)) {
        finish_model(metadata, &mut store, &options)?;
    }
    Ok(Conversion { store, options, notes })
}

/// Keeps what llama.cpp never quantizes, and refuses the types that it aborts on.
fn keep_unquantized(store: &Store, options: &mut PackOptions) -> Result<(), Error> {
    unquantized::spare_unquantized(store, options)?;
    for entry in store.entries() {
        entry.expect_untransposed()?;
        let needs_f32 = unquantized::needs_f32(entry);
        // Whatever wrote the source may have rounded it.
        if needs_f32 && entry.dtype() != DType::F32 || !has_type(options.dtype_for(entry)?) {
            options.preset(entry.name(), Codec::F32.into());
        }
        let dtype = options.dtype_for(entry)?;
        if needs_f32 && dtype != DType::F32 {
            let message = format!(
                "it cannot be {dtype}: llama.cpp needs filters, norms, biases and such parameters in f32"
            );
            return Err(entry.locate(Error::unsupported(message)));
        }
    }
    Ok(())
}

fn check_codec(codec: Encoding) -> Result<(), Error> {
    match codec {
        Encoding::Keep | Encoding::Ggml(_) => Ok(()),
        Encoding::Codec(codec) if has_type(codec.into()) => Ok(()),
        _ => {
            let floats = Codec::ALL
                .iter()
                .filter(|&&codec| has_type(codec.into()))
                .map(|codec| codec.name());
            let names: Vec<&str> =
                floats.chain(Ggml::WRITTEN.iter().map(|codec| codec.name())).collect();
            let lacking = if let Encoding::Trellis(_) = codec {
                "trellis codecs".into()
            } else {
                format!("type {codec}")
            };
            Err(Error::unsupported(format!(
                "GGUF has no {lacking}; choose one of {}",
                names.join(", ")
            )))
        }
    }
}

/// `source` with what GGUF cannot hold taken apart: gemma.cpp's stacks, FP8 and sparse tensors.
fn plain(source: &Store, options: PackOptions) -> Result<Conversion, Error> {
    let mut entries = Vec::new();
    for entry in source.entries() {
        if matches!(entry.layout(), TensorLayout::BlockSparse | TensorLayout::Sparse) {
            entries.extend_from_slice(
                Store::default().with_entries([entry.clone()])?.unpacked(None)?.entries(),
            );
        } else {
            entries.push(entry.clone());
        }
    }
    let store = source.with_entries(entries)?;
    #[cfg(feature = "gemma")]
    let store = match crate::gemma::ModelConfig::of(&store)? {
        Some(_) => crate::gemma::to_hugging_face(&store)?,
        None => store,
    };
    #[cfg(feature = "safetensors")]
    return crate::checkpoint::for_packing(&store, &options);
    #[cfg(not(feature = "safetensors"))]
    Ok(Conversion { store, options, notes: Vec::new() })
}

/// Whether it is a checkpoint that can become a model.
fn is_convertible(source: &Store, notes: &mut Vec<String>) -> Result<bool, Error> {
    if describes_tensors(source) {
        return Ok(false);
    }
    let config =
        source.file(CONFIG_FILE)?.map(|file| json::parse::<serde_json::Value>(CONFIG_FILE, &file));
    let model_type = config.transpose()?.unwrap_or_default()["model_type"].clone();
    let is_known =
        Architecture::of_model_type(&model_type).is_some_and(|known| known.gguf_name.is_some());
    if !is_known {
        let cause = if model_type.is_null() {
            "no config.json names its model_type".into()
        } else {
            format!("its model_type is {model_type}")
        };
        notes.push(format!(
            "{cause}, so the tensors keep their names and llama.cpp will not run them; packmat converts {}",
            model::known_names()
        ));
    }
    Ok(is_known)
}

fn left_out(source: &Store, absorbed: &[String]) -> Option<String> {
    let files =
        source.files().map(|(name, _)| name.to_owned()).filter(|name| !absorbed.contains(name));
    let names: Vec<String> = files.chain(source.blobs().map(|(key, _)| key.to_string())).collect();
    (!names.is_empty()).then(|| format!("left out (GGUF has no side files): {}", listed(&names)))
}

/// A tensor that is copied has nowhere to keep a scale, so that is multiplied in.
fn without_scales(store: &Store, options: &PackOptions) -> Result<Vec<Entry>, Error> {
    let without = |entry: &Entry| {
        let is_copied = options.dtype_for(entry)? == entry.dtype();
        if is_copied && entry.scale() != 1.0 {
            entry.verify_checksum()?;
            entry.decoded(DType::F32)
        } else {
            Ok(entry.clone())
        }
    };
    store.entries().iter().map(without).collect()
}

/// Labels the file if any matrix changes.
fn finish_model(
    mut metadata: Metadata,
    store: &mut Store,
    options: &PackOptions,
) -> Result<(), Error> {
    let types = store.entries().iter().map(|entry| Ok((entry, options.dtype_for(entry)?)));
    let types = types.collect::<Result<Vec<_>, Error>>()?;
    let is_changed = model::add_llama_cpps_bases(&mut metadata)
        || options.is_mix()
        || types.iter().any(|&(entry, dtype)| dtype != entry.dtype());
    if is_changed || metadata.get(file_type::KEY).is_none() {
        let mut metadata = file_type::labelled(&metadata, types.into_iter());
        metadata.insert("general.quantization_version", 2u32);
        file_type::attach(&metadata, store);
    }
    Ok(())
}
