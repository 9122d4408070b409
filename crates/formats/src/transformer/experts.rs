//! The experts of a layer, in any of the forms that checkpoints have them in.
//!
//! | Form | Its tensors, in the experts' module |
//! | --- | --- |
//! | Apart | `experts.N.gate_proj.weight` and so on, for each expert |
//! | Fused | `experts.gate_up_proj`, with each expert's gate rows and then its up rows, and `experts.down_proj` |
//! | Stacked | `experts.gate_proj.weight` and so on, which is how a GGUF file's are read in place |
//!
//! An architecture may have [other names](ExpertNames) for them too.

use std::ops::Range;

use packmat_tensor::{Calibration, Entry, Store};

use super::{Architecture, Config, ExpertMatrices, ExpertNames};
use crate::gather::{self, gather};
use crate::{Error, text_model};

/// The names that Transformers uses in memory.
const USUAL_BLOCK: &str = "mlp";
const USUAL_APART: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
const USUAL_FUSED: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

/// One of an expert's three matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are those of any gated network")]
pub enum Projection {
    Gate,
    Up,
    Down,
}

impl Projection {
    /// In the order of [`Experts::stacks`].
    pub const ALL: [Self; 3] = [Self::Gate, Self::Up, Self::Down];

    /// That of one expert's matrix.
    pub fn shape(self, config: &Config) -> [usize; 2] {
        match self {
            Self::Gate | Self::Up => [config.hidden_dim, config.model_dim],
            Self::Down => [config.model_dim, config.hidden_dim],
        }
    }

    /// Each name that its stack has within a layer, in any architecture and form.
    pub fn stack_names(self) -> impl Iterator<Item = String> {
        let all = Architecture::ALL.into_iter().filter_map(|architecture| architecture.experts);
        all.flat_map(move |names| names.spellings(self)).map(|spelling| match spelling {
            Spelling::Apart { block, matrix } => stacked_name(block, matrix),
            Spelling::Fused(name) => name,
        })
    }
}

/// Where a layer may have a projection.
enum Spelling {
    Apart { block: &'static str, matrix: &'static str },
    Fused(String),
}

fn stacked_name(block: &str, matrix: &str) -> String {
    format!("{block}.experts.{matrix}.weight")
}

fn expert_name(layer: usize, block: &str, expert: usize, matrix: &str) -> String {
    format!("model.layers.{layer}.{block}.experts.{expert}.{matrix}.weight")
}

impl ExpertNames {
    /// The published one comes first.
    fn spellings(self, projection: Projection) -> impl Iterator<Item = Spelling> {
        let forms =
            [self.matrices, ExpertMatrices::Fused(USUAL_FUSED), ExpertMatrices::Apart(USUAL_APART)];
        [self.block, USUAL_BLOCK].into_iter().flat_map(move |block| {
            forms.map(|form| match form {
                ExpertMatrices::Apart(names) => {
                    Spelling::Apart { block, matrix: names[projection as usize] }
                }
                ExpertMatrices::Fused(names) => Spelling::Fused(format!(
                    "{block}.{}",
                    names[usize::from(projection == Projection::Down)]
                )),
            })
        })
    }
}

/// One projection of all the experts of a layer.
#[derive(Clone, Debug)]
pub enum Stack {
    /// A tensor for each expert.
    Apart(Vec<Entry>),
    /// Some rows of each matrix of one tensor.
    #[allow(missing_docs, reason = "that says it")]
    Together { tensor: Entry, rows: Range<usize> },
}

impl Stack {
    /// All of a tensor of `[experts, rows, cols]`.
    pub fn whole(tensor: Entry) -> Self {
        Self::Together { rows: 0..tensor.shape()[1], tensor }
    }

    /// The gate's or the up projection's half of a tensor of `[experts, 2 · rows, cols]`.
    pub fn half(tensor: Entry, projection: Projection) -> Self {
        let rows = tensor.shape()[1] / 2;
        let first = if projection == Projection::Up { rows } else { 0 };
        Self::Together { tensor, rows: first..first + rows }
    }

    /// The tensors that it lies in.
    pub fn tensors(&self) -> &[Entry] {
        match self {
            Self::Apart(experts) => experts,
            Self::Together { tensor, .. } => std::slice::from_ref(tensor),
        }
    }

    /// What its statistics are called in a calibration.
    pub fn name(&self) -> String {
        let name = self.tensors()[0].name();
        Calibration::stack_of(name).map_or_else(|| name.into(), |(stack, _)| stack)
    }

    /// The experts, and the rows and the columns of each.
    fn shape(&self) -> [usize; 3] {
        match self {
            Self::Apart(experts) => [experts.len(), experts[0].shape()[0], experts[0].shape()[1]],
            Self::Together { tensor, rows } => [tensor.shape()[0], rows.len(), tensor.shape()[2]],
        }
    }

    /// The number of the tensor that has an expert's rows, and the first of them there.
    fn place(&self, expert: usize) -> (usize, usize) {
        match self {
            Self::Apart(_) => (expert, 0),
            Self::Together { tensor, rows } => (0, expert * tensor.shape()[1] + rows.start),
        }
    }

    /// Each expert's matrix. Bytes that lie in a file are not copied.
    ///
    /// # Errors
    ///
    /// It fails if the type is unknown.
    pub fn matrices(&self) -> Result<Vec<Entry>, Error> {
        let [experts, rows, cols] = self.shape();
        let Self::Together { tensor, .. } = self else { return Ok(self.tensors().to_vec()) };
        let matrix = |expert| {
            gather::rows(tensor.name(), tensor, self.place(expert).1, rows)?.reshaped([rows, cols])
        };
        (0..experts).map(matrix).collect()
    }

    /// One tensor, computed on demand, in which each expert has its rows of all the `stacks` in turn.
    ///
    /// # Errors
    ///
    /// It fails if a type is unknown.
    pub fn joined(name: &str, stacks: &[&Self]) -> Result<Entry, Error> {
        let [experts, rows, cols] = stacks[0].shape();
        if let [Self::Together { tensor, .. }] = stacks
            && tensor.shape()[1] == rows
        {
            return Ok(tensor.clone().renamed(name));
        }
        let sources = Vec::from_iter(stacks.iter().flat_map(|stack| stack.tensors()));
        let mut places = Vec::new();
        for expert in 0..experts {
            let mut earlier = 0;
            for stack in stacks {
                let (source, first_row) = stack.place(expert);
                places.push((earlier + source, first_row * cols));
                earlier += stack.tensors().len();
            }
        }
        let height = stacks.len() * rows;
        gather(name, [experts * height, cols], &sources, rows * cols, move |run| places[run])?
            .reshaped([experts, height, cols])
    }
}

/// The tensors of a mixture of experts.
#[derive(Clone, Debug)]
pub struct Experts {
    /// A row for each expert.
    pub router: Entry,
    /// One for each [`Projection`].
    pub stacks: [Stack; 3],
}

impl Experts {
    /// Those of one layer of a checkpoint. It panics unless the model has a [`mixture`](Config::mixture).
    ///
    /// # Errors
    ///
    /// It fails if a tensor is missing or has the wrong shape, and names it.
    pub fn find(store: &Store, config: &Config, layer: usize) -> Result<Self, Error> {
        let (mixture, names) =
            config.mixture.zip(config.architecture.experts).expect("it has experts");
        let routers = [[names.block, names.router], [USUAL_BLOCK, "gate"], [names.block, "router"]]
            .map(|[block, router]| format!("model.layers.{layer}.{block}.{router}.weight"));
        let found = routers.iter().find(|name| text_model::find(store, name).is_some());
        let router = text_model::tensor(store, found.unwrap_or(&routers[0]))?;
        let router = router.expect_shape([mixture.experts, config.model_dim])?.clone();
        let finder = StackFinder { store, config, layer, names, experts: mixture.experts };
        let [gate, up, down] = Projection::ALL.map(|projection| finder.find(projection));
        Ok(Self { router, stacks: [gate?, up?, down?] })
    }

    /// The tensors as the architecture's published checkpoints have them.
    ///
    /// # Errors
    ///
    /// It fails if a type is unknown.
    pub fn published(&self, names: ExpertNames, layer: usize) -> Result<Vec<Entry>, Error> {
        let mut tensors = vec![self.named_router(names, layer)];
        match names.matrices {
            ExpertMatrices::Apart(matrices) => {
                for (stack, matrix) in self.stacks.iter().zip(matrices) {
                    tensors.extend(named_apart(stack.matrices()?, layer, names.block, matrix));
                }
            }
            ExpertMatrices::Fused(fused) => {
                let [gate, up, down] = &self.stacks;
                for (name, stacks) in fused.into_iter().zip([&[gate, up][..], &[down]]) {
                    tensors.push(Stack::joined(
                        &format!("model.layers.{layer}.{}.{name}", names.block),
                        stacks,
                    )?);
                }
            }
        }
        Ok(tensors)
    }

    /// The tensors under names that [`find`](Self::find) knows, without a copy of any.
    pub fn in_place(&self, names: ExpertNames, layer: usize) -> Vec<Entry> {
        let mut tensors = vec![self.named_router(names, layer)];
        for (stack, matrix) in self.stacks.iter().zip(USUAL_APART) {
            let (tensor, name) = match stack {
                Stack::Apart(experts) => {
                    tensors.extend(named_apart(experts.clone(), layer, USUAL_BLOCK, matrix));
                    continue;
                }
                Stack::Together { tensor, rows } if rows.len() == tensor.shape()[1] => {
                    (tensor, stacked_name(USUAL_BLOCK, matrix))
                }
                // The first half of a fused tensor stands for both.
                Stack::Together { tensor, rows } if rows.start == 0 => {
                    (tensor, format!("{USUAL_BLOCK}.{}", USUAL_FUSED[0]))
                }
                Stack::Together { .. } => continue,
            };
            tensors.push(tensor.clone().renamed(format!("model.layers.{layer}.{name}")));
        }
        tensors
    }

    fn named_router(&self, ExpertNames { block, router, .. }: ExpertNames, layer: usize) -> Entry {
        self.router.clone().renamed(format!("model.layers.{layer}.{block}.{router}.weight"))
    }
}

fn named_apart(
    experts: Vec<Entry>,
    layer: usize,
    block: &str,
    matrix: &str,
) -> impl Iterator<Item = Entry> {
    let experts = experts.into_iter().enumerate();
    experts.map(move |(expert, tensor)| tensor.renamed(expert_name(layer, block, expert, matrix)))
}

struct StackFinder<'a> {
    store: &'a Store,
    config: &'a Config,
    layer: usize,
    names: ExpertNames,
    experts: usize,
}

impl StackFinder<'_> {
    /// If there is no trace of it, the error names the published form.
    fn find(&self, projection: Projection) -> Result<Stack, Error> {
        let Self { store, layer, experts, .. } = *self;
        let [rows, cols] = projection.shape(self.config);
        let in_layer = |name: &str| format!("model.layers.{layer}.{name}");
        let exists = |name: &str| text_model::find(store, name).is_some();
        let is_there = |spelling: &Spelling| match spelling {
            Spelling::Apart { block, matrix } => {
                exists(&in_layer(&stacked_name(block, matrix)))
                    || (0..experts.min(2))
                        .any(|expert| exists(&expert_name(layer, block, expert, matrix)))
            }
            Spelling::Fused(name) => exists(&in_layer(name)),
        };
        let spellings = || self.names.spellings(projection);
        let tensor = |name: &str, shape: &[usize]| {
            text_model::tensor(store, name)?.expect_shape(shape).cloned()
        };
        match spellings().find(is_there).or_else(|| spellings().next()).expect("there are some") {
            Spelling::Apart { block, matrix } => {
                let stacked = in_layer(&stacked_name(block, matrix));
                if exists(&stacked) {
                    return tensor(&stacked, &[experts, rows, cols]).map(Stack::whole);
                }
                let of_expert =
                    |expert| tensor(&expert_name(layer, block, expert, matrix), &[rows, cols]);
                (0..experts).map(of_expert).collect::<Result<_, _>>().map(Stack::Apart)
            }
            Spelling::Fused(name) if projection == Projection::Down => {
                tensor(&in_layer(&name), &[experts, rows, cols]).map(Stack::whole)
            }
            Spelling::Fused(name) => tensor(&in_layer(&name), &[experts, 2 * rows, cols])
                .map(|tensor| Stack::half(tensor, projection)),
        }
    }
}
