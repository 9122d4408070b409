//! Rounding the matrices in the order in which they run.
//!
//! Each text has two residual streams: that of the original model, and that of the model as it is rounded so
//! far. Each half of a layer, attention and the feed-forward network, takes three passes over them:
//!
//! ```text
//! compare the streams after the norm, and round the matrices that read them
//! run the half on both, compare what it gives, and round the matrix that adds to the stream
//! run that matrix, now rounded, on the rounded stream
//! ```

use packmat_calibration::{Drift, Fits, Moments, Spool, advance};
use packmat_tensor::{Entry, PackPlan, Progress, bf16};

use super::source::Source;
use super::stage::round_stage;
use super::survey::Survey;
use crate::layer::{Half, Layer, Workspace};
use crate::parts::{Matrix, Norm};
use crate::router::{Choices, Router};
use crate::{Model, Result};

/// The tokens that go through a layer at a time.
const TOKENS_AT_A_TIME: usize = 1024;
/// All tokens attend to a text's first, so it counts for so many in the layers.
const FIRST_TOKEN_WEIGHT: f32 = 20.0;

/// Some texts of the same length, with a row for each token in each stream.
struct Batch {
    len: usize,
    original: Vec<f32>,
    rounded: Vec<f32>,
    /// What the rounded stream gives the last matrix of the present half. With experts, the
    /// half is run again instead.
    last_inputs: Vec<bf16>,
}

pub(super) struct InOrder<'a> {
    source: &'a Source,
    plan: &'a PackPlan<'a>,
    survey: Survey,
    spool: Spool,
    batches: Vec<Batch>,
    /// The texts that nothing is fitted to. They have only the original stream.
    held_out: Vec<Batch>,
    /// The tensors of the present layer that are rounded so far.
    rounded: Vec<Entry>,
    work: [Workspace; 2],
    /// It counts each weight twice: when its inputs are known, and when it is rounded.
    progress: &'a dyn Progress,
}

impl<'a> InOrder<'a> {
    pub(super) fn new(
        source: &'a Source,
        plan: &'a PackPlan<'a>,
        survey: Survey,
        spool: Spool,
        progress: &'a dyn Progress,
    ) -> Self {
        let (batches, held_out, rounded) = Default::default();
        Self {
            source,
            plan,
            survey,
            spool,
            batches,
            held_out,
            rounded,
            work: Default::default(),
            progress,
        }
    }

    /// Rounds all matrices for `texts`. It also gives the original model's hidden states for `held_out`.
    pub(super) fn run(
        mut self,
        texts: &[Vec<u32>],
        held_out: &[Vec<u32>],
    ) -> Result<(Spool, Vec<f32>)> {
        let original = self.source.ends(&[])?;
        if let Some(fits) = self.survey.embedding.take() {
            self.round(&[&original.embedding], fits)?;
        }
        self.batches = batches(texts, &original, Some(&self.source.ends(&self.rounded)?))?;
        self.held_out = batches(held_out, &original, None)?;

        for index in 0..self.source.config.layers.len() {
            self.rounded.clear();
            let layer = self.source.layer(index, &[])?;
            for half in [Half::Attention, Half::FeedForward] {
                self.round_half(index, &layer, half)?;
            }
        }
        if original.output.name != original.embedding.name {
            self.round_readers(&original.final_norm, None, &[&original.output], 1.0)?;
        }
        let mut hidden = Vec::from_iter(self.held_out.into_iter().flat_map(|batch| batch.original));
        original.final_norm.apply(&mut hidden)?;
        Ok((self.spool, hidden))
    }

    fn round_half(&mut self, index: usize, layer: &Layer, half: Half) -> Result<()> {
        let (norm, readers, writer) = layer.parts_of(half);
        let router = layer.network.router.as_ref().filter(|_| half == Half::FeedForward);
        self.round_readers(norm, router, &readers, FIRST_TOKEN_WEIGHT)?;
        self.round_writer(layer, &self.source.layer(index, &self.rounded)?, half, writer)?;

        let rounded = self.source.layer(index, &self.rounded)?;
        let work = &mut self.work[0];
        let mut inputs = Vec::new();
        for batch in &mut self.batches {
            if router.is_some() {
                rounded.read_half(half, &mut batch.rounded, batch.len, work)?;
            } else {
                inputs.clear();
                inputs.extend(batch.last_inputs.iter().map(|input| input.to_f32()));
                rounded.finish_half(half, &inputs, &mut batch.rounded, work)?;
            }
            advance(self.progress, 0)?;
        }
        self.held_out
            .iter_mut()
            .try_for_each(|batch| layer.read_half(half, &mut batch.original, batch.len, work))
    }

    /// Rounds the `matrices` whose inputs are what `norm` makes of the stream. A text's first token counts
    /// `first_weight` times.
    fn round_readers(
        &mut self,
        norm: &Norm,
        router: Option<&Router>,
        matrices: &[&Matrix],
        first_weight: f32,
    ) -> Result<()> {
        let dim = self.source.config.model_dim;
        let mut sums = sums_for(router, dim, dim);
        let (mut inputs, mut drifts, mut choices) = (Vec::new(), Vec::new(), Choices::default());
        for batch in &self.batches {
            norm.apply_to_copy(&batch.rounded, &mut inputs)?;
            norm.apply_to_copy(&batch.original, &mut drifts)?;
            drifts.iter_mut().zip(&inputs).for_each(|(drift, input)| *drift -= input);
            let choices = router.map(|router| router.choose(&inputs, &mut choices)).transpose()?;
            for text in inputs.chunks_mut(batch.len * dim).chain(drifts.chunks_mut(batch.len * dim))
            {
                text[..dim].iter_mut().for_each(|value| *value *= first_weight.sqrt());
            }
            match choices {
                Some(choices) => {
                    add_by_expert(&mut sums, choices, |choice| {
                        let (token, weight) = (choice / choices.per_token, choices.weights[choice]);
                        [(row(&inputs, dim, token), weight), (row(&drifts, dim, token), weight)]
                    })?;
                }
                None => sums[0].add_with_drifts(&inputs, &drifts)?,
            }
            advance(self.progress, 0)?;
        }
        self.round(matrices, Fits::new(sums, Drift::OfInputs)?)
    }

    /// Rounds the `matrix` whose outputs are added to the stream, and takes the original stream past it. In
    /// `partly_rounded`, the other matrices of that half are rounded.
    fn round_writer(
        &mut self,
        original: &Layer,
        partly_rounded: &Layer,
        half: Half,
        matrix: &Matrix,
    ) -> Result<()> {
        let [dim, cols] = matrix.product().shape();
        let router = original.network.router.as_ref().filter(|_| half == Half::FeedForward);
        let mut sums = sums_for(router, cols, dim);
        // A norm between the matrix and the stream hides how to make up for the stream's drift.
        let per_drift = if original.after_attention.is_some() {
            0.0
        } else {
            original.config.residual_scale.recip()
        };
        let (mut stream, mut drifts) = (Vec::new(), Vec::new());
        let [of_original, of_rounded] = &mut self.work;
        for batch in &mut self.batches {
            drifts.clear();
            drifts.extend(
                batch.original.iter().zip(&batch.rounded).map(|(a, b)| (a - b) * per_drift),
            );
            stream.clone_from(&batch.rounded);
            original.read_half(half, &mut batch.original, batch.len, of_original)?;
            partly_rounded.read_half(half, &mut stream, batch.len, of_rounded)?;
            let outputs = of_original.output.iter().zip(&of_rounded.output);
            drifts.iter_mut().zip(outputs).for_each(|(drift, (a, b))| *drift += a - b);

            let inputs = of_rounded.last_inputs(half);
            if router.is_some() {
                let choices = &of_rounded.feed_forward.choices;
                add_by_expert(&mut sums, choices, |choice| {
                    // A token's experts share its drift so that they change least.
                    let (token, weight) = (choice / choices.per_token, choices.weights[choice]);
                    let total: f32 =
                        row(&choices.weights, choices.per_token, token).iter().map(|w| w * w).sum();
                    let share = weight * weight / total.max(f32::MIN_POSITIVE);
                    [(row(inputs, cols, choice), weight), (row(&drifts, dim, token), share)]
                })?;
            } else {
                sums[0].add_with_drifts(inputs, &drifts)?;
                batch.last_inputs.clear();
                batch.last_inputs.extend(inputs.iter().copied().map(bf16::from_f32));
            }
            advance(self.progress, 0)?;
        }
        self.round(&[matrix], Fits::new(sums, Drift::OfOutputs)?)
    }

    /// Rounds the tensors that hold `matrices`, which have the same inputs.
    fn round(&mut self, matrices: &[&Matrix], fits: Fits) -> Result<()> {
        let weights = |matrix: &&Matrix| matrix.product().shape().iter().product::<usize>() as u64;
        advance(self.progress, fits.experts() as u64 * matrices.iter().map(weights).sum::<u64>())?;
        let stored = self.source.stored(matrices)?;
        for tensor in round_stage(self.plan, stored, fits, &self.survey.outputs, self.progress)? {
            self.rounded.push(tensor.entry()?);
            self.spool.push(tensor)?;
        }
        self.survey.outputs.retain(|name, _| matrices.iter().all(|matrix| matrix.name != *name));
        Ok(())
    }
}

/// Without a `rounded` model, they have only the original stream.
fn batches(texts: &[Vec<u32>], original: &Model, rounded: Option<&Model>) -> Result<Vec<Batch>> {
    let alike = texts.chunk_by(|a, b| a.len() == b.len());
    let groups = alike.flat_map(|texts| texts.chunks((TOKENS_AT_A_TIME / texts[0].len()).max(1)));
    let batch = |texts: &[Vec<u32>]| {
        let tokens = texts.concat();
        let rounded = rounded.map_or(Ok(Vec::new()), |model| model.embed(&tokens))?;
        Ok(Batch {
            len: texts[0].len(),
            original: original.embed(&tokens)?,
            rounded,
            last_inputs: Vec::new(),
        })
    };
    groups.map(batch).collect()
}

/// One for each expert, or one in all.
fn sums_for(router: Option<&Router>, cols: usize, drift_len: usize) -> Vec<Moments> {
    let experts = router.map_or(1, |router| router.mixture.experts);
    (0..experts).map(|_| Moments::for_rounding(cols, drift_len)).collect()
}

/// `of_choice` gives the input and the drift for one choice of an expert, each with a factor.
fn add_by_expert<'v>(
    sums: &mut [Moments],
    choices: &Choices,
    of_choice: impl Fn(usize) -> [(&'v [f32], f32); 2],
) -> Result<()> {
    let mut parts = [Vec::new(), Vec::new()];
    for (expert, sums) in sums.iter_mut().enumerate() {
        parts.iter_mut().for_each(Vec::clear);
        for choice in choices.of_expert(expert) {
            for (part, (values, factor)) in parts.iter_mut().zip(of_choice(choice)) {
                part.extend(values.iter().map(|value| value * factor));
            }
        }
        sums.add_with_drifts(&parts[0], &parts[1])?;
    }
    Ok(())
}

fn row(values: &[f32], len: usize, index: usize) -> &[f32] {
    &values[index * len..][..len]
}
