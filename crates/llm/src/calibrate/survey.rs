//! What must be known of all matrices before the first is rounded.
//!
//! That is how much each one's errors matter, which decides its type, and how the errors of its rows can
//! cancel. Both take gradients, which run from the last layer to the first.

use std::collections::HashMap;
use std::path::Path;

use packmat_calibration::matrices::{add, energy};
use packmat_calibration::{Detail, Fits, MOST_ENERGY, Moments, OutputMoments, OutputSums, limited};
use packmat_formats::transformer::Config;
use packmat_kernels::Target;
use packmat_kernels::reduce::{Accumulation, sum};
use packmat_tensor::{Calibration, Entry, Progress, Store, Tensor};
use rayon::prelude::*;

use super::backward::Visit;
use super::sensitivity::BackwardPass;
use super::source::{Source, Stored};
use crate::feed_forward::FeedForward;
use crate::layer::Layer;
use crate::parts::Matrix;
use crate::{Model, Result, finite};

/// The errors of a head's queries or keys can cancel better than those of other rows, since only a few of
/// their directions move the scores. In texts of some hundred tokens, about these shares of their harm are left.
const HARM_OF_QUERIES: f64 = 0.7;
const HARM_OF_KEYS: f64 = 0.5;
/// No token's harm counts for more than this many times the median one's. In some layers, a text's first token
/// seems to have nearly all of it. But the feedback cancels most of that, and the divergence of one
/// prediction stops growing long before its estimate does.
const MOST_HARM: f64 = 300.0;
/// The most rows that make up for each other. Their moments grow with the square of that.
const MOST_BLOCK_ROWS: usize = 2048;

pub(super) struct Survey {
    /// For each tensor of the file: the mean squares of its inputs, and its sensitivity.
    statistics: Store,
    /// By the name of the matrix in the model.
    pub(super) outputs: HashMap<String, OutputMoments>,
    pub(super) embedding: Option<Fits>,
}

/// Sums over the visits to one matrix.
struct Usage {
    /// Each row's sum of squares, relative to the mean. A rounding's errors are in proportion to those.
    row_sizes: Vec<f32>,
    diagonal: Moments,
    outputs: Option<OutputSums>,
    /// For each input: its expert, its sum of squares, and that of its gradient weighted by the rows' sizes.
    visits: Vec<(usize, f64, f64)>,
}

/// What is kept of a [`Usage`].
struct Harm {
    mean_squares: Vec<f32>,
    /// For each expert: the divergence that its outputs' errors add, if each has a mean square of 1.
    of_experts: Vec<f64>,
}

impl Survey {
    /// `model` is `source`, or near enough to it. What is large lies in `folder`.
    pub(super) fn new(
        source: &Source,
        model: &Model,
        texts: &[Vec<u32>],
        most_texts: usize,
        folder: &Path,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let mut survey =
            Self { statistics: Store::default(), outputs: HashMap::new(), embedding: None };
        let dim = model.config.model_dim;
        let mut output = Usage::new(&model.output, None)?;
        let mut as_output = Moments::for_rounding(dim, 0);
        let mut visit = |visit: Visit<'_>| {
            let known = output.visits.len();
            output.add(visit)?;
            let factors = output.visits[known..].iter().map(|&(_, _, slope)| slope.sqrt() as f32);
            as_output.add(&scaled_rows(visit.inputs, dim, factors))
        };
        let mut pass = BackwardPass::start(model, texts, most_texts, folder, &mut visit, progress)?;
        let tokens = pass.tokens.len();
        for layer in model.layers.iter().rev() {
            let mut usages = usages(layer)?;
            pass.step(&mut |visit| {
                usages.get_mut(&visit.matrix.name).expect("all have one").add(visit)
            })?;
            let mut harms = HashMap::new();
            for (name, usage) in usages {
                let share = match &name {
                    name if *name == layer.query.name => HARM_OF_QUERIES,
                    name if *name == layer.key.name => HARM_OF_KEYS,
                    _ => 1.0,
                };
                let (harm, outputs) = usage.finish(tokens, share, folder)?;
                survey.outputs.extend(outputs.map(|outputs| (name.clone(), outputs)));
                harms.insert(name, harm);
            }
            for (_, matrices) in layer.products() {
                survey.describe_all(source, &matrices, &harms)?;
            }
        }

        let is_tied = model.output.name == model.embedding.name;
        if !is_tied {
            let harms =
                HashMap::from([(model.output.name.clone(), output.finish(tokens, 1.0, folder)?.0)]);
            survey.describe_all(source, &[&model.output], &harms)?;
        }
        survey.describe_embedding(source, model, &pass, is_tied.then_some(as_output))?;
        Ok(survey)
    }

    /// An error `e` in a token's row costs `e·G·eᵀ`, where `G` comes from the gradients by the first layer's
    /// inputs. So `G` takes the place of the inputs' moments. If the embedding gives the logits too, the moments
    /// of its inputs there, `as_output`, are added.
    fn describe_embedding(
        &mut self,
        source: &Source,
        model: &Model,
        pass: &BackwardPass<'_>,
        as_output: Option<Moments>,
    ) -> Result<()> {
        let dim = model.config.model_dim;
        let sizes = row_sizes(&model.embedding)?;
        let factor = |&token: &u32| model.config.embedding_scale * sizes[token as usize].sqrt();
        let mut as_input = Moments::for_rounding(dim, 0);
        as_input.add(&scaled_rows(&pass.gradient, dim, pass.tokens.iter().map(factor)))?;
        let mut moments = Moments::finish([as_input])?;
        if let Some(as_output) = as_output {
            add(&mut moments, &Moments::finish([as_output])?);
        }
        finite::check(&moments, "the gradient of the embedding", [])?;
        let mean_squares = moments.iter().copied().step_by(dim + 1).collect();
        let harm = Harm { mean_squares, of_experts: vec![0.5] };
        let harms = HashMap::from([(model.embedding.name.clone(), harm)]);
        self.describe_all(source, &[&model.embedding], &harms)?;
        self.embedding = Some(Fits::of_moments(moments, pass.tokens.len())?);
        Ok(())
    }

    /// Adds the statistics of the tensors that hold `matrices`.
    fn describe_all(
        &mut self,
        source: &Source,
        matrices: &[&Matrix],
        harms: &HashMap<String, Harm>,
    ) -> Result<()> {
        source.stored(matrices)?.iter().try_for_each(|stored| self.describe(source, stored, harms))
    }

    fn describe(
        &mut self,
        source: &Source,
        stored: &Stored<'_>,
        harms: &HashMap<String, Harm>,
    ) -> Result<()> {
        let mut names = Vec::from_iter(stored.matrices.iter().map(|matrix| &matrix.name));
        names.dedup();
        let expert = Calibration::stack_of(&stored.name).map(|(_, expert)| expert);
        let of_matrix = |&name: &&String| match (&harms[name].of_experts, expert) {
            (all, Some(expert)) => all.get(expert).copied().unwrap_or(0.0),
            (all, None) => all.iter().sum(),
        };
        let [rows, _] = source.store.get(&stored.name)?.shape().rows_and_cols();
        let sensitivity = (names.iter().map(of_matrix).sum::<f64>() / rows as f64) as f32;
        finite::check(&[sensitivity], format_args!("the sensitivity of {:?}", stored.name), [])?;
        let mean_squares = harms[names[0]].mean_squares.clone();
        let mean_squares = Tensor::from_values([mean_squares.len()], mean_squares)?;
        self.statistics.insert(Entry::new(&stored.name, mean_squares))?;
        let sensitivity = Tensor::from_values([], vec![sensitivity])?;
        Ok(self
            .statistics
            .insert(Entry::new(format!("{}.sensitivity", stored.name), sensitivity))?)
    }

    pub(super) fn calibration(&self) -> Calibration {
        Calibration::new(self.statistics.clone())
    }
}

fn usages(layer: &Layer) -> Result<HashMap<String, Usage>> {
    let Config { head_dim, model_dim, hidden_dim, .. } = *layer.config;
    let FeedForward { gate, up, down, .. } = &layer.network;
    let of_stream = Some(model_dim.div_ceil(model_dim.div_ceil(MOST_BLOCK_ROWS)));
    // The rows that make up for each other. Those of a gate gain nothing by it, since few are active at a time.
    let blocks = [
        (&layer.query, Some(head_dim)),
        (&layer.key, Some(head_dim)),
        (&layer.value, Some(head_dim)),
        (&layer.mix, of_stream),
        (gate, None),
        (up, Some(hidden_dim).filter(|&rows| rows <= MOST_BLOCK_ROWS && !up.is_stack)),
        (down, of_stream),
    ];
    let usage = |(matrix, block_rows): (&Matrix, _)| {
        Ok((matrix.name.clone(), Usage::new(matrix, block_rows)?))
    };
    blocks.into_iter().map(usage).collect()
}

impl Usage {
    fn new(matrix: &Matrix, block_rows: Option<usize>) -> Result<Self> {
        let [rows, cols] = matrix.product().shape();
        Ok(Self {
            row_sizes: if matrix.is_stack { vec![1.0; rows] } else { row_sizes(matrix)? },
            diagonal: Moments::new(Detail::Diagonal, cols),
            outputs: block_rows.map(|block_rows| OutputSums::new(rows, block_rows)),
            visits: Vec::new(),
        })
    }

    fn add(&mut self, Visit { matrix, expert, inputs, gradient }: Visit<'_>) -> Result<()> {
        let [rows, cols] = matrix.product().shape();
        self.diagonal.add(inputs)?;
        self.outputs.as_mut().map_or(Ok(()), |outputs| outputs.add(gradient))?;
        let visit = |(input, gradient): (&[f32], &[f32])| {
            let weighted = Vec::from_iter(
                gradient.iter().zip(&self.row_sizes).map(|(slope, size)| slope * slope * size),
            );
            (
                expert.unwrap_or(0),
                energy(input),
                sum(Target::default(), &weighted[..], Accumulation::F64),
            )
        };
        self.visits.par_extend(inputs.par_chunks(cols).zip(gradient.par_chunks(rows)).map(visit));
        Ok(())
    }

    /// `share` is what the feedback leaves of the harm, beside what it leaves of other matrices'.
    fn finish(
        self,
        tokens: usize,
        share: f64,
        folder: &Path,
    ) -> Result<(Harm, Option<OutputMoments>)> {
        let Self { row_sizes, diagonal, outputs, visits } = self;
        let outputs = outputs.map(|sums| sums.finish(tokens, &row_sizes, folder)).transpose()?;
        let energies = Vec::from_iter(visits.iter().map(|&(_, energy, _)| energy));
        let energies = limited(&energies, MOST_ENERGY);
        let mean_energy =
            (energies.iter().sum::<f64>() / energies.len() as f64).max(f64::MIN_POSITIVE);
        let of_visits = visits
            .iter()
            .zip(energies)
            .map(|(&(_, _, slope), energy)| slope * energy / mean_energy / 2.0);
        let mut of_experts = vec![0.0; 1];
        for (&(expert, ..), harm) in
            visits.iter().zip(limited(&Vec::from_iter(of_visits), MOST_HARM))
        {
            of_experts.resize(of_experts.len().max(expert + 1), 0.0);
            of_experts[expert] += share * harm / tokens as f64;
        }
        Ok((Harm { mean_squares: Moments::finish([diagonal])?, of_experts }, outputs))
    }
}

/// Each row's sum of squares, relative to the mean of those.
fn row_sizes(matrix: &Matrix) -> Result<Vec<f32>> {
    let [rows, cols] = matrix.product().shape();
    let of_row = |weights: &mut Vec<f32>, row: u32| {
        matrix.product().look_up_rows(&[row], weights).map(|()| energy(weights))
    };
    let sizes = (0..rows as u32)
        .into_par_iter()
        .map_init(|| vec![0.0; cols], of_row)
        .collect::<Result<Vec<_>>>()?;
    let mean = (sizes.iter().sum::<f64>() / rows as f64).max(f64::MIN_POSITIVE);
    Ok(sizes.iter().map(|size| (size / mean) as f32).collect())
}

fn scaled_rows(values: &[f32], cols: usize, factors: impl Iterator<Item = f32>) -> Vec<f32> {
    values
        .chunks(cols)
        .zip(factors)
        .flat_map(|(row, factor)| row.iter().map(move |value| value * factor))
        .collect()
}
