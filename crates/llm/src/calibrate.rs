//! The `calibrate` command.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use packmat_console::output::StagedFile;
use packmat_console::signals::Signals;
use packmat_console::text::visible;
use packmat_kernels::{Precision, Product, Target, activation};
use packmat_tensor::{Entry, Matrix, Store, Tensor};
use serde_json::json;

use crate::Report;
use crate::attention::Cache;
use crate::model::{Model, Observer};
use crate::sample::Sampler;
use crate::source::{self, Source};

/// Samples are written this many at a time.
const SIDE_BY_SIDE: usize = 64;
const SAMPLE_TOKENS: usize = 256;
/// Inputs are collected until there are this many, so that their product is an efficient one.
const PENDING: usize = 256;

/// Record the statistics of each matrix's inputs, for `packmat pack --calibration`
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  packmat-llm calibrate exact.sbs --samples 64 -o stats.safetensors"
)]
pub(crate) struct Calibrate {
    #[command(flatten)]
    source: Source,
    /// A text to read; it can be given several times
    #[arg(long, value_name = "FILE", required_unless_present = "samples")]
    text: Vec<PathBuf>,
    /// The most tokens to read of each text
    #[arg(long, value_name = "N", default_value_t = 8192)]
    tokens: usize,
    /// Also read this many texts of 256 tokens that the model writes itself
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    samples: Option<u16>,
    /// Record only each input's mean square, which takes far less memory for a large model
    #[arg(long)]
    diagonal: bool,
    /// The file to write
    #[arg(short, long, value_name = "STATS.safetensors")]
    output: PathBuf,
}

/// The sum of `x·xᵀ` over the inputs of some matrices, or its diagonal.
struct Moments {
    sharers: Vec<String>,
    shape: Vec<usize>,
    sums: Vec<f32>,
    pending: Vec<f32>,
    count: usize,
}

impl Moments {
    /// `sums` is scratch memory, which is too large to be allocated anew each time.
    fn flush(&mut self, sums: &mut Vec<f32>) -> Result<()> {
        let (x, cols) = (std::mem::take(&mut self.pending), self.shape[0]);
        let count = x.len() / cols;
        sums.resize(self.sums.len(), 0.0);
        if self.shape.len() == 1 {
            sums.fill(0.0);
            x.chunks(cols)
                .for_each(|row| sums.iter_mut().zip(row).for_each(|(sum, x)| *sum += x * x));
        } else {
            let mut columns = vec![0.0; x.len()];
            for (col, column) in columns.chunks_mut(count.max(1)).enumerate() {
                column.iter_mut().zip(x.chunks(cols)).for_each(|(to, row)| *to = row[col]);
            }
            Product::new(Matrix::new(&columns[..], cols, count)?).apply(&columns, sums)?;
        }
        self.count += count;
        Ok(activation::scaled_add(Target::default(), &mut self.sums, 1.0, sums)?)
    }
}

/// Lets the model write, and so read, `count` texts.
fn read_samples(model: &Model<'_>, count: usize, observe: Observer<'_>) -> Result<()> {
    let config = model.config;
    let start =
        config.start_token.context("config.json has no bos_token_id to start samples from")?;
    let mut sampler = Sampler::new(1.0, 0);
    for first in (0..count).step_by(SIDE_BY_SIDE) {
        let mut tokens = vec![start; SIDE_BY_SIDE.min(count - first)];
        let mut cache = Cache::new(config, tokens.len());
        for _ in 0..SAMPLE_TOKENS.min(config.context) {
            let mut logits = model.logits(&model.forward(&mut cache, &tokens, observe)?)?;
            tokens =
                logits.chunks_mut(config.vocabulary).map(|logits| sampler.sample(logits)).collect();
        }
    }
    Ok(())
}

impl Calibrate {
    pub(crate) fn run(self, precision: Precision) -> Result<Report> {
        let (store, config) = self.source.open()?;
        let (model, tokenizer) =
            (Model::new(&store, &config, precision)?, self.source.tokenizer(&store)?);
        let windows =
            |path: &PathBuf| source::windows(tokenizer.as_ref(), path, self.tokens, &config);
        let texts = self.text.iter().map(windows).collect::<Result<Vec<_>>>()?;
        // A path that cannot be written should fail now, not after minutes of work.
        drop(StagedFile::write(&self.output, |_| Ok(()))?);

        let (mut all, mut scratch) = (BTreeMap::<String, Moments>::new(), Vec::new());
        let mut observe = |names: &[&str], x: &[f32]| {
            let [_, cols] = store.get(names[0])?.shape().rows_and_cols();
            let moments = all.entry(names[0].into()).or_insert_with(|| {
                let (sharers, shape) = (
                    names[1..].iter().map(|&name| name.into()).collect(),
                    vec![cols; 2 - usize::from(self.diagonal)],
                );
                Moments {
                    sharers,
                    sums: vec![0.0; shape.iter().product()],
                    shape,
                    pending: Vec::new(),
                    count: 0,
                }
            });
            moments.pending.extend(x);
            if self.diagonal || moments.pending.len() >= PENDING * cols {
                moments.flush(&mut scratch)
            } else {
                Ok(())
            }
        };
        for window in texts.iter().flatten() {
            model.forward(&mut Cache::new(&config, 1), window, &mut observe)?;
        }
        self.samples.map_or(Ok(()), |count| read_samples(&model, count.into(), &mut observe))?;

        let (mut statistics, mut tokens, mut matrices) = (Store::default(), 0, 0);
        for (name, mut moments) in all {
            moments.flush(&mut scratch)?;
            (tokens, matrices) = (moments.count, matrices + 1 + moments.sharers.len());
            moments.sums.iter_mut().for_each(|sum| *sum /= tokens as f32);
            statistics
                .metadata_mut()
                .extend(moments.sharers.into_iter().map(|sharer| (sharer, name.clone())));
            statistics
                .insert(Entry::new(name, Tensor::from_values(moments.shape, moments.sums)?))?;
        }
        let write = |file: &mut _| packmat_formats::safetensors::write(&statistics, file, &Signals);
        let (file, ()) = StagedFile::write(&self.output, write)?;
        file.commit()?;
        let output = self.output.to_string_lossy();
        let json = json!({ "output": output, "matrices": matrices, "token_count": tokens });
        Ok(Report(format!("{}: {matrices} matrices, from {tokens} tokens", visible(&output)), json))
    }
}
