//! From Hugging Face's files to llama.cpp's form.

use std::collections::HashSet;

use packmat_tensor::{DType, Entry, Store, Tensor};

use super::anatomy::{
    GEMMA_NORM_BASE, Item, Part, ROUTER, Role, STACKS, items, shifted_vector, with_rows_for,
};
use super::pooling::Pooling;
use super::{EMBEDDING, OUTPUT, ROPE_DIVISORS, description, write_settings};
use crate::Error;
use crate::conversion::listed;
use crate::gguf::tokenizer;
use crate::side_files::{CONFIG_FILE, GENERATION_FILE};
use crate::text_model::{self, Tables};
use crate::transformer::{Config, Experts, RopePairs, Scaling, Stack};

pub(in crate::gguf) struct Converted {
    /// With its metadata, and without side files.
    pub(in crate::gguf) store: Store,
    /// The new name of each matrix, and the old one.
    pub(in crate::gguf) renamed: Vec<(String, String)>,
    /// The side files that the metadata was made from.
    pub(in crate::gguf) absorbed: Vec<String>,
    pub(in crate::gguf) notes: Vec<String>,
}

/// The tensors of a checkpoint, on their way to llama.cpp's form.
struct Tensors<'a> {
    config: &'a Config,
    store: Store,
    renamed: Vec<(String, String)>,
    used: HashSet<String>,
}

impl Tensors<'_> {
    fn add(&mut self, part: Part, original: &Entry) -> Result<(), Error> {
        self.take(original.expect_shape(&part.shape)?)?;
        let mut entry = match part.role {
            Role::Matrix => original.clone(),
            Role::Norm if self.config.architecture.is_gemma => {
                shifted_vector(original, GEMMA_NORM_BASE)?
            }
            Role::Norm | Role::Bias => shifted_vector(original, 0.0)?,
        };
        if part.is_reordered {
            entry = with_rows_for(RopePairs::Neighbours, &entry, self.config.head_dim)?;
        }
        if part.role == Role::Matrix {
            self.renamed.push((part.gguf.clone(), original.name().to_owned()));
        }
        self.store.insert(entry.renamed(part.gguf))
    }

    fn add_experts(
        &mut self,
        layer: usize,
        Experts { router, stacks }: Experts,
    ) -> Result<(), Error> {
        self.take(&router)?;
        self.store
            .insert(router.decoded(DType::F32)?.renamed(format!("blk.{layer}.{ROUTER}.weight")))?;
        for (stack, module) in stacks.iter().zip(STACKS) {
            stack.tensors().iter().try_for_each(|tensor| self.take(tensor))?;
            let name = format!("blk.{layer}.{module}.weight");
            self.store.insert(Stack::joined(&name, &[stack])?)?;
            self.renamed.push((name, stack.name()));
        }
        Ok(())
    }

    fn take(&mut self, original: &Entry) -> Result<(), Error> {
        self.used.insert(original.name().into());
        if original.is_real() {
            return Ok(());
        }
        let message = format!("it is {}, so the checkpoint is quantized already", original.dtype());
        Err(original.locate(Error::unsupported(message)))
    }
}

/// Its architecture has a name in llama.cpp.
pub(in crate::gguf) fn from_checkpoint(source: &Store) -> Result<Converted, Error> {
    let mut config = Config::of(source)?;
    let mut notes = Vec::new();
    let mut metadata = write_settings::metadata(&config, &mut notes)?;
    // A tensor that is gathered from another could not check that one's checksum.
    source.verify_checksums()?;

    let pooling = Pooling::of_checkpoint(source)?;
    // A model that embeds texts has no use for an output matrix, and is often saved without one.
    let lacks_head = pooling.is_some() && text_model::find(source, text_model::OUTPUT).is_none();
    let tables = Tables::of(source, config.tied_output || lacks_head)?;
    config.tied_output = tables.are_tied();

    let stored_tables =
        [text_model::EMBEDDING, text_model::OUTPUT].map(|name| text_model::find(source, name));
    let used = stored_tables.into_iter().flatten().map(|table| table.name().into()).collect();
    let mut tensors =
        Tensors { config: &config, store: Store::default(), renamed: Vec::new(), used };
    for item in items(&config) {
        match item {
            Item::Tensor(part) => {
                let original = match part.gguf.as_str() {
                    EMBEDDING => tables.embedding,
                    OUTPUT => tables.output,
                    _ => text_model::tensor(source, &part.hugging_face)?,
                };
                tensors.add(part, original)?;
            }
            Item::ExpertsOfLayer(layer) => {
                tensors.add_experts(layer, Experts::find(source, &config, layer)?)?
            }
        }
    }
    let Tensors { mut store, renamed, used, .. } = tensors;
    if let Scaling::Divisors(divisors) = &config.layers[0].rope.scaling {
        store.insert(Entry::new(
            ROPE_DIVISORS,
            Tensor::from_values([divisors.len()], divisors.to_vec())?,
        ))?;
    }

    let unused = source.entries().iter().map(Entry::name).filter(|&name| !used.contains(name));
    // These follow from the config.
    let unused: Vec<&str> = unused.filter(|name| !name.ends_with("rotary_emb.inv_freq")).collect();
    if !unused.is_empty() {
        notes.push(format!(
            "left out (llama.cpp's text model has no use for them): {}",
            listed(&unused)
        ));
    }
    let mut absorbed = tokenizer::describe(source, &config, &mut metadata, &mut notes)?;
    absorbed.push(CONFIG_FILE.into());
    if let Some((pooling, files)) = pooling {
        pooling.write(config.architecture, &mut metadata);
        absorbed.extend(files);
    }
    if source.file(GENERATION_FILE)?.is_some() {
        notes.push(format!("of {GENERATION_FILE}, only the end tokens are kept"));
        absorbed.push(GENERATION_FILE.into());
    }
    metadata.attach_to(&mut store);
    store.metadata_mut().extend(description(source));
    let keys = source.metadata().keys();
    let dropped = keys.filter(|&key| key != "format" && !store.metadata().contains_key(key));
    let dropped: Vec<&String> = dropped.collect();
    if !dropped.is_empty() {
        notes.push(format!(
            "left out (metadata whose keys do not start with \"general.\"): {}",
            listed(&dropped)
        ));
    }
    Ok(Converted { store, renamed, absorbed, notes })
}
