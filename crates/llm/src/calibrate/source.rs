//! The model that is being packed, one layer at a time.
//!
//! Its tensors have the names and the layout of the file that they are for. Some may be computed on demand,
//! so the whole of it might not fit into memory.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use packmat_formats::transformer::Config;
use packmat_formats::{gemma, gguf, text_model};
use packmat_kernels::Precision;
use packmat_tensor::{Entry, Store};

use crate::layer::Layer;
use crate::model::under_usual_names;
use crate::parts::{Loader, Matrix};
use crate::{Model, Result};

/// What the original model runs in. Its errors are far below those of any rounding.
const ORIGINAL: Precision = Precision::Fast;

pub(super) struct Source {
    pub(super) store: Store,
    pub(super) config: Arc<Config>,
    /// As Hugging Face has them.
    side_files: Store,
    /// The name of a tied table, and that of a second copy of it. Both are rounded alike, so they stay tied.
    twin_tables: Option<[String; 2]>,
    /// The tensors that hold the model's matrices.
    pub(super) of_matrices: HashSet<String>,
}

/// A tensor of the file, with the matrices that it holds.
pub(super) struct Stored<'m> {
    pub(super) name: String,
    pub(super) matrices: Vec<&'m Matrix>,
}

impl Source {
    /// It fails unless the config is one that can be run, and the tensors fit it.
    pub(super) fn new(store: &Store) -> Result<Self> {
        let store = store.with_entries(store.entries().iter().map(Entry::detached))?;
        let (usual, config) = under_usual_names(&store)?;
        let side_files = usual.with_entries([])?;
        let mut of_matrices = HashSet::new();
        let mut source = Self {
            store,
            config: Arc::new(config),
            side_files,
            twin_tables: None,
            of_matrices: HashSet::new(),
        };

        let Model { embedding, output, .. } = &source.ends(&[])?;
        let tables = [text_model::EMBEDDING, text_model::OUTPUT]
            .map(|name| text_model::find(&source.store, name));
        let twin = tables
            .into_iter()
            .flatten()
            .find(|table| embedding.name == output.name && table.name() != output.name);
        source.twin_tables = twin.map(|twin| [output.name.clone(), twin.name().into()]);
        let mut add = |matrices: &[&Matrix]| {
            source
                .stored(matrices)
                .map(|all| of_matrices.extend(all.into_iter().map(|stored| stored.name)))
        };
        add(&[embedding, output])?;
        for index in 0..source.config.layers.len() {
            source
                .layer(index, &[])?
                .products()
                .iter()
                .try_for_each(|(_, matrices)| add(matrices))?;
        }
        Ok(Self { of_matrices, ..source })
    }

    /// The model without its layers, and with the `rounded` tensors in place of their sources.
    pub(super) fn ends(&self, rounded: &[Entry]) -> Result<Model> {
        let store =
            self.side_files.with_entries(self.under_usual_names(rounded)?.entries().to_vec())?;
        Model::without_layers(store, Arc::clone(&self.config), ORIGINAL)
    }

    /// The same for one layer. With any rounded tensors, it runs as the packed model will.
    pub(super) fn layer(&self, index: usize, rounded: &[Entry]) -> Result<Layer> {
        let store = &self.under_usual_names(rounded)?;
        let layer =
            Layer::new(&Loader { store, config: &self.config, precision: ORIGINAL }, index)?;
        Ok(if rounded.is_empty() {
            layer
        } else {
            layer.with_compressed_weights_in(Precision::Int8)
        })
    }

    fn under_usual_names(&self, rounded: &[Entry]) -> Result<Store> {
        let rounded: HashMap<&str, &Entry> =
            rounded.iter().map(|entry| (entry.name(), entry)).collect();
        let entries = self.store.entries().iter();
        let entries = entries.map(|entry| rounded.get(entry.name()).unwrap_or(&entry).detached());
        let store = self.store.with_entries(entries)?;
        Ok(if gguf::describes_tensors(&store) {
            gguf::tensors_in_place(&store, &self.config)?
        } else if gemma::ModelConfig::of(&store)?.is_some() {
            gemma::to_hugging_face(&store)?
        } else {
            store
        })
    }

    /// The tensors that hold some `matrices`. One whose rows do not run along their inputs is left out.
    pub(super) fn stored<'m>(&self, matrices: &[&'m Matrix]) -> Result<Vec<Stored<'m>>> {
        let mut all: Vec<Stored<'m>> = Vec::new();
        for &matrix in matrices {
            let names = if gguf::describes_tensors(&self.store) {
                gguf::stored_names(&self.store, &matrix.name)
            } else if let Some(name) = gemma::stored_name(&self.store, &matrix.name)? {
                vec![name]
            } else {
                let twins = self.twin_tables.iter().filter(|[table, _]| *table == matrix.name);
                let own = matrix.tensors.iter().map(|tensor| tensor.name().into());
                own.chain(twins.map(|[_, twin]| twin.clone())).collect()
            };
            for name in names {
                if self.store.get(&name)?.shape().last() != Some(&matrix.product().shape()[1]) {
                    continue;
                }
                match all.iter_mut().find(|stored| stored.name == name) {
                    Some(stored) => stored.matrices.push(matrix),
                    None => all.push(Stored { name, matrices: vec![matrix] }),
                }
            }
        }
        Ok(all)
    }
}
