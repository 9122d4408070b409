//! From llama.cpp's form to Hugging Face's files.

use std::collections::HashSet;

use packmat_tensor::{Bytes, DType, Entry, Store, Tensor};

use super::anatomy::{
    GEMMA_NORM_BASE, Item, Part, ROUTER, Role, STACKS, items, shifted_vector, with_rows_for,
};
use super::pooling::Pooling;
use super::{EMBEDDING, ROPE_DIVISORS, description, read_settings};
use crate::gguf::{Metadata, tokenizer};
use crate::side_files::{CONFIG_FILE, TOKENIZER_FILE};
use crate::transformer::{Config, Experts, Projection, RopePairs, Stack};
use crate::{Error, gather};

/// A llama, qwen2, qwen3, qwen3moe, granite, granitemoe or gemma3 model from a GGUF file, as Hugging Face
/// has it: with that world's names and order of rows, a `config.json`, and the tokenizer's files. The matrices stay quantized.
///
/// A tokenizer that it does not know is left out, with a note.
///
/// # Errors
///
/// It fails for any other model, if the keys or the tensors do not fit the architecture, and if a
/// checksum does not match.
pub fn to_hugging_face(store: &Store) -> Result<Store, Error> {
    convert(store, Purpose::Checkpoint).map(|(store, _)| store).map_err(|error| store.locate(error))
}

/// The same for an engine. No matrix is copied, because the rows stay in the file's order, and the
/// config says so.
///
/// # Errors
///
/// It fails as [`to_hugging_face`] does.
#[doc(hidden)]
pub fn in_place(store: &Store) -> Result<(Store, Config), Error> {
    convert(store, Purpose::Engine).map_err(|error| store.locate(error))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Checkpoint,
    Engine,
}

fn convert(source: &Store, purpose: Purpose) -> Result<(Store, Config), Error> {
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
    if purpose == Purpose::Engine {
        config.pairs = config.architecture.gguf_pairs;
    }
    Pooling::restore(&metadata, config.model_dim, &mut store)?;

    source.verify_checksums()?;
    tensors(source, &config, purpose)?.into_iter().try_for_each(|tensor| store.insert(tensor))?;
    Ok((store.with_notes(notes), config))
}

/// Only the tensors of [`in_place`], for the `config` that it has given. That is quick.
///
/// # Errors
///
/// It fails if the tensors do not fit the config.
#[doc(hidden)]
pub fn tensors_in_place(store: &Store, config: &Config) -> Result<Store, Error> {
    Store::default().with_entries(tensors(store, config, Purpose::Engine)?)
}

fn tensors(source: &Store, config: &Config, purpose: Purpose) -> Result<Vec<Entry>, Error> {
    let mut finder = Finder { source, config, used: HashSet::from([ROPE_DIVISORS.into()]) };
    let mut tensors = Vec::new();
    for item in items(config) {
        tensors.extend(match (item, config.architecture.experts) {
            (Item::Tensor(part), _) => vec![finder.restore(part, purpose)?],
            (Item::ExpertsOfLayer(layer), Some(names)) => match purpose {
                Purpose::Checkpoint => finder.experts(layer)?.published(names, layer)?,
                Purpose::Engine => finder.experts(layer)?.in_place(names, layer),
            },
            (Item::ExpertsOfLayer(_), None) => unreachable!("a mixture has names"),
        });
    }
    if let Some(stray) = source.entries().iter().find(|entry| !finder.used.contains(entry.name())) {
        let message =
            "its architecture has no such tensor, so this is a variant that is not implemented";
        return Err(stray.locate(Error::unsupported(message)));
    }
    Ok(tensors)
}

/// Finds the parts of a model among a file's tensors.
struct Finder<'a> {
    source: &'a Store,
    config: &'a Config,
    used: HashSet<String>,
}

impl<'a> Finder<'a> {
    fn restore(&mut self, part: Part, purpose: Purpose) -> Result<Entry, Error> {
        let mut entry = self.find(&part)?;
        entry.expect_known()?;
        if part.role == Role::Norm && self.config.architecture.is_gemma {
            entry = shifted_vector(&entry, -GEMMA_NORM_BASE)?;
        }
        if part.is_reordered && purpose == Purpose::Checkpoint {
            entry = with_rows_for(RopePairs::Halves, &entry, self.config.head_dim)?;
        }
        Ok(entry.renamed(part.hugging_face))
    }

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
        let Some(scale) = self.take_scales(module) else { return Ok(entry) };
        scaled(entry, scale.clone().reshaped([])?.to_f32()?[0])
    }

    /// Matrices of small floats may have two kinds of scales beside them. That of the inputs serves only an
    /// engine that rounds those as coarsely.
    fn take_scales(&mut self, module: &str) -> Option<&'a Entry> {
        self.used.insert(format!("{module}.input_scale"));
        self.take(&format!("{module}.scale")).ok()
    }

    fn experts(&mut self, layer: usize) -> Result<Experts, Error> {
        let experts = self.config.mixture.map_or(0, |mixture| mixture.experts);
        let router = self.take(&format!("blk.{layer}.{ROUTER}.weight"))?;
        let router = router.expect_shape([experts, self.config.model_dim])?.clone();
        let [gate, up, down] =
            Projection::ALL.map(|projection| self.stack(layer, experts, projection));
        Ok(Experts { router, stacks: [gate?, up?, down?] })
    }

    /// A file may have each expert's gate rows and up rows in one tensor.
    fn stack(
        &mut self,
        layer: usize,
        experts: usize,
        projection: Projection,
    ) -> Result<Stack, Error> {
        let [rows, cols] = projection.shape(self.config);
        let fused = format!("blk.{layer}.ffn_gate_up_exps");
        let is_fused =
            projection != Projection::Down && self.source.get(&format!("{fused}.weight")).is_ok();
        let (module, height) = if is_fused {
            (fused, 2 * rows)
        } else {
            (format!("blk.{layer}.{}", STACKS[projection as usize]), rows)
        };
        let tensor =
            self.take(&format!("{module}.weight"))?.expect_shape([experts, height, cols])?.clone();
        tensor.expect_known()?;
        let stack = if is_fused { Stack::half(tensor, projection) } else { Stack::whole(tensor) };
        let Some(scales) = self.take_scales(&module) else { return Ok(stack) };
        let scaled_experts =
            stack.matrices()?.into_iter().zip(scales.expect_shape([experts])?.to_f32()?);
        scaled_experts
            .map(|(expert, scale)| scaled(expert, scale))
            .collect::<Result<_, _>>()
            .map(Stack::Apart)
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

fn scaled(matrix: Entry, factor: f32) -> Result<Entry, Error> {
    let scale = matrix.scale() * factor;
    matrix.with_scale(scale)
}
