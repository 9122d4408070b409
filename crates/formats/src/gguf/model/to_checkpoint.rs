//! From llama.cpp's form to Hugging Face's files.

use std::collections::HashSet;

use packmat_tensor::{Bytes, DType, Entry, Store, Tensor};

use super::anatomy::{GEMMA_NORM_BASE, Part, Role, parts, shifted_vector, with_rows_for};
use super::pooling::Pooling;
use super::{EMBEDDING, ROPE_DIVISORS, description, read_settings};
use crate::gguf::{Metadata, tokenizer};
use crate::side_files::{CONFIG_FILE, TOKENIZER_FILE};
use crate::transformer::{Config, Family, RopePairs};
use crate::{Error, gather};

/// A llama, qwen2, qwen3 or gemma3 model from a GGUF file, as Hugging Face has it: with that world's
/// names and order of rows, a `config.json`, and the tokenizer's files. The matrices stay quantized.
///
/// A tokenizer that it does not know is left out, with a note.
///
/// # Errors
///
/// It fails for any other model, if the keys or the tensors do not fit the architecture, and if a
/// checksum does not match.
pub fn to_hugging_face(store: &Store) -> Result<Store, Error> {
    convert(store, RopePairs::Halves).map(|(store, _)| store).map_err(|error| store.locate(error))
}

/// The same for an engine. No matrix is copied, because the rows stay in the file's order, and the
/// config says so.
///
/// # Errors
///
/// It fails as [`to_hugging_face`] does.
#[doc(hidden)]
pub fn in_place(store: &Store) -> Result<(Store, Config), Error> {
    convert(store, RopePairs::Neighbours).map_err(|error| store.locate(error))
}

/// `pairs` is the order that a llama model's rows are to have.
fn convert(source: &Store, pairs: RopePairs) -> Result<(Store, Config), Error> {
    source.entries().iter().try_for_each(Entry::expect_untransposed)?;
    let metadata = Metadata::of(source)?
        .ok_or_else(|| Error::unsupported("it did not come from a GGUF file"))?;
    let mut settings = read_settings::config(&metadata, source)?;
    settings["torch_dtype"] = match source.get(EMBEDDING)?.source_dtype() {
        DType::F16 => "float16",
        DType::Bf16 => "bfloat16",
        _ => "float32",
    }
    .into();
    let mut store = Store::default();
    store.metadata_mut().extend(description(source));
    store.metadata_mut().insert("format".into(), "pt".into());
    let notes = tokenizer::restore(&metadata, &mut settings, &mut store)?;
    store.insert_file(CONFIG_FILE, Bytes::new(format!("{settings:#}\n")));
    // The end tokens are all in the configs, so the tokenizer need not be parsed for them.
    let mut configs = store.clone();
    configs.remove_file(TOKENIZER_FILE)?;
    let mut config = Config::of(&configs).map_err(|error| {
        Error::invalid(format!(
            "its keys do not describe a model; in Hugging Face's terms, {error}"
        ))
    })?;
    if config.family == Family::Llama {
        config.pairs = pairs;
    }
    Pooling::restore(&metadata, config.model_dim, &mut store)?;

    source.verify_checksums()?;
    let mut finder =
        Finder { source, config: &config, used: HashSet::from([ROPE_DIVISORS.into()]) };
    for part in parts(&config) {
        let mut entry = finder.find(&part)?;
        entry.expect_known()?;
        if part.role == Role::Norm && config.family.is_gemma() {
            entry = shifted_vector(&entry, -GEMMA_NORM_BASE)?;
        }
        if part.is_reordered && pairs == RopePairs::Halves {
            entry = with_rows_for(pairs, &entry, config.head_dim)?;
        }
        store.insert(entry.renamed(part.hugging_face))?;
    }
    if let Some(stray) = source.entries().iter().find(|entry| !finder.used.contains(entry.name())) {
        let message =
            "its architecture has no such tensor, so this is a variant that is not implemented";
        return Err(stray.locate(Error::unsupported(message)));
    }
    Ok((store.with_notes(notes), config))
}

/// Finds the parts of a model among a file's tensors.
struct Finder<'a> {
    source: &'a Store,
    config: &'a Config,
    used: HashSet<String>,
}

impl<'a> Finder<'a> {
    fn find(&mut self, part: &Part) -> Result<Entry, Error> {
        let entry = match (self.take(&part.gguf), part.role) {
            (Ok(entry), _) => entry.expect_shape(&part.shape)?.clone(),
            (Err(missing), role) => match (self.part_of_fused(part)?, role) {
                (Some(entry), _) => entry,
                // Transformers has one setting for several biases, and llama.cpp takes any of them.
                (None, Role::Bias) => Entry::new(
                    &part.gguf,
                    Tensor::from_values(&part.shape, vec![0f32; part.shape[0]])?,
                ),
                (None, _) => return Err(missing),
            },
        };
        let Some(module) = part.gguf.strip_suffix(".weight") else { return Ok(entry) };
        // Matrices of 4-bit floats may have two scales beside them. That of the inputs serves only an
        // engine that rounds those to 4 bits too.
        self.used.insert(format!("{module}.input_scale"));
        let Ok(scale) = self.take(&format!("{module}.scale")) else { return Ok(entry) };
        let scale = entry.scale() * scale.clone().reshaped([])?.to_f32()?[0];
        entry.with_scale(scale)
    }

    fn take(&mut self, name: &str) -> Result<&'a Entry, Error> {
        self.used.insert(name.into());
        self.source.get(name)
    }

    /// A file may have the rows of the queries, the keys and the values in one tensor.
    fn part_of_fused(&mut self, part: &Part) -> Result<Option<Entry>, Error> {
        let queries = self.config.heads * self.config.head_dim;
        let keys = self.config.kv_heads * self.config.head_dim;
        let starts = [(".attn_q.", 0), (".attn_k.", queries), (".attn_v.", queries + keys)];
        let Some((module, first)) =
            starts.into_iter().find(|(module, _)| part.gguf.contains(module))
        else {
            return Ok(None);
        };
        let Ok(fused) = self.take(&part.gguf.replace(module, ".attn_qkv.")) else {
            return Ok(None);
        };
        let all_rows = queries + 2 * keys;
        let cols = part.shape[1..].iter().product();
        let fused = fused.expect_shape([&[all_rows], &part.shape[1..]].concat())?.clone();
        let rows =
            gather::rows(&part.gguf, &fused.reshaped([all_rows, cols])?, first, part.shape[0])?;
        rows.reshaped(&part.shape).map(Some)
    }
}
