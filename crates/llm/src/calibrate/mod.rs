//! The statistics that `pack` takes as a calibration.
//!
//! All texts go through one layer before any goes through the next, and each layer's statistics
//! are written at once. So only one layer's statistics are in memory at a time.

mod backward;
mod matrices;
mod moments;
mod samples;
mod sensitivity;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::Write;

pub use moments::Detail;
use moments::Moments;
use packmat_formats::safetensors;
use packmat_kernels::Linear;
use packmat_tensor::{DType, ErrorKind, Progress, counted};
pub use samples::write_samples;

use crate::layer::Layer;
use crate::{Model, Result, finite, invalid};

/// Each matrix's sensitivity and the moments of its inputs, for a
/// [`Calibration`](packmat_tensor::Calibration).
///
/// ```
/// use packmat_llm::{Detail, Model, Precision, Statistics, write_samples};
///
/// let model = Model::open("tests/data/tiny_gemma3_bf16.sbs", Precision::Exact)?;
/// let texts = write_samples(&model, None, 2)?;
/// let mut file = Vec::new();
/// Statistics::new(&model, &texts, Detail::Full)?.write(&mut file, &())?;
/// # Ok::<(), packmat_llm::Error>(())
/// ```
#[derive(Debug)]
pub struct Statistics<'a> {
    model: &'a Model,
    texts: &'a [Vec<u32>],
    detail: Detail,
    sensitivities: BTreeMap<String, f32>,
}

impl<'a> Statistics<'a> {
    /// Measures the sensitivities. The moments are large, so they are made as they are written.
    ///
    /// # Errors
    ///
    /// It fails if there is no text, or one that the model cannot read, and if NaN or infinity arises.
    pub fn new(model: &'a Model, texts: &'a [Vec<u32>], detail: Detail) -> Result<Self> {
        if texts.is_empty() {
            return Err(invalid("there is no text to calibrate on"));
        }
        texts.iter().try_for_each(|text| model.check_tokens(0, text))?;
        let sensitivities = sensitivity::measure(model, texts)?;
        for (name, &sensitivity) in &sensitivities {
            finite::check(&[sensitivity], format_args!("the sensitivity of {name:?}"), [])?;
        }
        Ok(Self { model, texts, detail, sensitivities })
    }

    /// What a user should know: that the texts are too short for their statistics to be trusted.
    pub fn notes(&self) -> Vec<String> {
        /// In the smallest models, the variety of the text sets the limit, and not their width.
        const LEAST_TOKENS: usize = 256;
        let tokens: usize = self.texts.iter().map(Vec::len).sum();
        let needed = self.model.config.model_dim.max(LEAST_TOKENS);
        let note = || {
            format!(
                "a calibration on only {} fits those and little else; this model needs at least {needed}, and gains from several thousand",
                counted(tokens, "token")
            )
        };
        Vec::from_iter((tokens < needed).then(note))
    }

    /// How many matrices it describes.
    #[doc(hidden)]
    pub fn matrices(&self) -> usize {
        self.sensitivities.len() + 1
    }

    /// Writes a safetensors file. `progress` counts each token once in every layer.
    ///
    /// # Errors
    ///
    /// It fails if writing does, if NaN or infinity arises, or if `progress` asks to stop.
    pub fn write(&self, mut out: impl Write, progress: &dyn Progress) -> Result<()> {
        let model = self.model;
        self.write_header(&mut out)?;
        let mut write = |values: &[f32]| {
            out.write_all(bytemuck::cast_slice(values)).map_err(packmat_tensor::Error::from)
        };
        write(&Vec::from_iter(self.sensitivities.values().copied()))?;

        let mut streams =
            self.texts.iter().map(|text| model.embed(text)).collect::<Result<Vec<_>>>()?;
        for layer in &model.layers {
            let all = self.read_layer(layer, &mut streams, progress)?;
            for (moments, (_, matrices)) in all.into_iter().zip(layer.products()) {
                write(&finished(moments, matrices[0])?)?;
            }
        }
        let mut moments = self.moments_for(&model.output);
        for mut x in streams {
            model.final_norm.apply(&mut x)?;
            moments.add(&x)?;
        }
        Ok(write(&finished(moments, &model.output)?)?)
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
            let name = matrices[0].weights().name();
            tensors.push((name.to_string(), self.detail.shape(matrices[0].product().shape()[1])));
            sharers.extend(
                matrices[1..].iter().map(|other| (other.weights().name().into(), name.to_string())),
            );
        }
        let tensors = tensors.iter().map(|(name, shape)| (&name[..], DType::F32, &shape[..]));
        Ok(safetensors::write_header(tensors, &sharers, out)?)
    }

    /// Takes each text's residual stream through `layer`, and gives the moments of its products.
    fn read_layer(
        &self,
        layer: &Layer,
        streams: &mut [Vec<f32>],
        progress: &dyn Progress,
    ) -> Result<Vec<Moments>> {
        let mut all =
            layer.products().map(|(stage, matrices)| (stage, self.moments_for(matrices[0])));
        for (x, text) in streams.iter_mut().zip(self.texts) {
            if progress.advance(text.len() as u64).is_break() {
                return Err(packmat_tensor::Error::from(ErrorKind::Interrupted).into());
            }
            let seen = layer
                .read(x, text.len(), |stage| all.iter().any(|(wanted, _)| *wanted == stage))?;
            all.iter_mut().try_for_each(|(stage, moments)| moments.add(&seen[stage]))?;
        }
        Ok(all.into_iter().map(|(_, moments)| moments).collect())
    }

    fn moments_for(&self, matrix: &Linear) -> Moments {
        Moments::new(self.detail, matrix.product().shape()[1])
    }
}

fn finished(moments: Moments, matrix: &Linear) -> Result<Vec<f32>> {
    let means = moments.finish()?;
    finite::check(&means, format_args!("the statistics of {:?}", matrix.weights().name()), [])?;
    Ok(means)
}
