//! The `calibrate` command.
//!
//! All texts go through one layer before any goes through the next, and each layer's statistics
//! are written at once. So the memory does not grow with the number of layers.

mod backward;
mod matrices;
mod moments;
mod samples;
mod sensitivity;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use moments::{Detail, Moments};
use packmat_console::output::StagedFile;
use packmat_console::signals::Signals;
use packmat_console::text::visible;
use packmat_formats::safetensors;
use packmat_kernels::Precision;
use packmat_tensor::{DType, ErrorKind, Progress};
use serde_json::json;

use crate::Report;
use crate::layer::{Layer, Linear};
use crate::model::Model;
use crate::source::{self, Source};

/// Record each matrix's sensitivity and the statistics of its inputs, for `packmat pack --calibration`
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
    /// Record only each input's mean square, which makes a far smaller file
    #[arg(long)]
    diagonal: bool,
    /// The file to write
    #[arg(short, long, value_name = "STATS.safetensors")]
    output: PathBuf,
}

impl Calibrate {
    pub(crate) fn run(self, precision: Precision) -> Result<Report> {
        let (store, config) = self.source.open()?;
        let model = Model::new(&store, &config, precision)?;
        let tokenizer = self.source.tokenizer(&store)?;
        let mut texts = Vec::new();
        for path in &self.text {
            texts.extend(source::windows(tokenizer.as_ref(), path, self.tokens, &config)?);
        }
        // A path that cannot be written should fail now, not after minutes of work.
        drop(StagedFile::write(&self.output, |_| Ok(()))?);
        texts.extend(samples::write(
            &model,
            tokenizer.as_ref(),
            self.samples.map_or(0, usize::from),
        )?);

        let statistics = Statistics {
            model: &model,
            texts: &texts,
            detail: if self.diagonal { Detail::Diagonal } else { Detail::Full },
            sensitivities: sensitivity::measure(&model, &texts)?,
        };
        let (file, outcome) = StagedFile::write(&self.output, |file| Ok(statistics.write(file)))?;
        let output = self.output.to_string_lossy();
        outcome.with_context(|| output.to_string())?;
        file.commit()?;

        let matrices = statistics.sensitivities.len() + 1;
        let tokens: usize = texts.iter().map(Vec::len).sum();
        let json = json!({ "output": output, "matrices": matrices, "token_count": tokens });
        Ok(Report(format!("{}: {matrices} matrices, from {tokens} tokens", visible(&output)), json))
    }
}

/// The contents of the file.
struct Statistics<'a> {
    model: &'a Model<'a>,
    texts: &'a [Vec<u32>],
    detail: Detail,
    sensitivities: BTreeMap<String, f32>,
}

impl Statistics<'_> {
    fn write(&self, out: &mut impl Write) -> Result<()> {
        let model = self.model;
        self.write_header(out)?;
        let mut write = |values: &[f32]| out.write_all(bytemuck::cast_slice(values));
        write(&Vec::from_iter(self.sensitivities.values().copied()))?;

        let mut streams =
            self.texts.iter().map(|text| model.embed(text)).collect::<Result<Vec<_>>>()?;
        for layer in &model.layers {
            for moments in self.read_layer(layer, &mut streams)? {
                write(&moments.finish()?)?;
            }
        }
        let mut moments = self.moments_for(&model.output);
        for x in streams {
            moments.add(&model.final_norm.apply(x)?)?;
        }
        Ok(write(&moments.finish()?)?)
    }

    /// Lists the sensitivities, and then the moments in the order of the forward pass.
    fn write_header(&self, out: &mut impl Write) -> Result<()> {
        let mut tensors: Vec<(String, Vec<usize>)> = self
            .sensitivities
            .keys()
            .map(|name| (format!("{name}.sensitivity"), Vec::new()))
            .collect();
        let mut sharers = BTreeMap::new();
        let in_layers =
            self.model.layers.iter().flat_map(Layer::products).map(|(_, matrices)| matrices);
        for matrices in in_layers.chain([vec![&self.model.output]]) {
            let Linear { name, product, .. } = matrices[0];
            tensors.push((name.to_string(), self.detail.shape(product.shape()[1])));
            sharers.extend(matrices[1..].iter().map(|other| (other.name.into(), name.to_string())));
        }
        let tensors = tensors.iter().map(|(name, shape)| (&name[..], DType::F32, &shape[..]));
        Ok(safetensors::write_header(tensors, &sharers, out)?)
    }

    /// Takes each text's residual stream through `layer`, and gives the moments of its products.
    fn read_layer(&self, layer: &Layer<'_>, streams: &mut [Vec<f32>]) -> Result<Vec<Moments>> {
        let mut all =
            layer.products().map(|(stage, matrices)| (stage, self.moments_for(matrices[0])));
        for (x, text) in streams.iter_mut().zip(self.texts) {
            ensure!(Signals.advance(0).is_continue(), ErrorKind::Interrupted);
            layer.read(x, text.len(), &mut |stage, inputs| {
                let wanted = all.iter_mut().find(|(wanted, _)| *wanted == stage);
                wanted.map_or(Ok(()), |(_, moments)| moments.add(inputs))
            })?;
        }
        Ok(all.into_iter().map(|(_, moments)| moments).collect())
    }

    fn moments_for(&self, matrix: &Linear<'_>) -> Moments {
        Moments::new(self.detail, matrix.product.shape()[1])
    }
}
