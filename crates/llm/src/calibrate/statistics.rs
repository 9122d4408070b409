//! The statistics that `pack` takes as a calibration.
//!
//! All texts go through one layer before any goes through the next, and each layer's statistics
//! are written at once. So only one layer's statistics are in memory at a time.

use std::collections::BTreeMap;
use std::io::Write;

use packmat_calibration::matrices::rows_of;
use packmat_calibration::{Detail, Moments, advance};
use packmat_formats::{gguf, safetensors};
use packmat_tensor::{DType, Entry, Progress, Store, Tensor, counted};

use super::sensitivity;
use crate::layer::{Layer, Stage};
use crate::parts::Matrix;
use crate::router::Choices;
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
    sensitivities: BTreeMap<String, Vec<f32>>,
}

impl<'a> Statistics<'a> {
    /// Measures the sensitivities. The moments are large, so they are made as they are written.
    ///
    /// # Errors
    ///
    /// It fails if there is no text, or one that the model cannot read, if NaN or infinity arises, and if the
    /// system's temporary folder has no room for the layers' inputs.
    pub fn new(model: &'a Model, texts: &'a [Vec<u32>], detail: Detail) -> Result<Self> {
        if texts.is_empty() {
            return Err(invalid("there is no text to calibrate on"));
        }
        texts.iter().try_for_each(|text| model.check_tokens(0, text))?;
        let sensitivities = sensitivity::measure(model, texts)?;
        for (name, sensitivity) in &sensitivities {
            finite::check(sensitivity, format_args!("the sensitivity of {name:?}"), [])?;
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
        self.write_header(&mut out)?;
        let mut write = |values: &[f32]| {
            Ok(out.write_all(bytemuck::cast_slice(values)).map_err(packmat_tensor::Error::from)?)
        };
        write(&Vec::from_iter(self.sensitivities.values().flatten().copied()))?;
        self.for_each_input(self.detail, progress, |_, means| write(&means))
    }

    /// Writes the diagonals as an importance matrix of llama.cpp. `weights` are those that the model was made
    /// from, and `sources` say what the texts are.
    ///
    /// # Errors
    ///
    /// It fails as [`write`](Self::write) does.
    pub fn write_imatrix(
        &self,
        weights: &Store,
        sources: Vec<String>,
        out: impl Write,
        progress: &dyn Progress,
    ) -> Result<()> {
        let mut entries = Vec::new();
        self.for_each_input(Detail::Diagonal, progress, |matrices, means| {
            let [_, cols] = matrices[0].product().shape();
            let means = Tensor::from_values([means.len() / cols, cols], means)?.into_shared();
            entries.extend(matrices.iter().map(|matrix| Entry::new(&matrix.name, means.clone())));
            Ok(())
        })?;
        let chunks = [self.texts.len(), self.texts.iter().map(Vec::len).max().unwrap_or(0)];
        Ok(gguf::write_imatrix(weights, &entries, sources, chunks.map(|count| count as u32), out)?)
    }

    /// Shows `take` the moments of each input in the order of the forward pass, with the matrices that it is for.
    fn for_each_input(
        &self,
        detail: Detail,
        progress: &dyn Progress,
        mut take: impl FnMut(&[&Matrix], Vec<f32>) -> Result<()>,
    ) -> Result<()> {
        let model = self.model;
        let mut streams =
            self.texts.iter().map(|text| model.embed(text)).collect::<Result<Vec<_>>>()?;
        for layer in &model.layers {
            let all = self.read_layer(layer, detail, &mut streams, progress)?;
            for (moments, (_, matrices)) in all.into_iter().zip(layer.products()) {
                take(&matrices, finished(moments, matrices[0])?)?;
            }
        }
        let mut moments = moments_for(detail, &model.output, None);
        for mut x in streams {
            model.final_norm.apply(&mut x)?;
            moments[0].add(&x)?;
        }
        take(&[&model.output], finished(moments, &model.output)?)
    }

    /// Lists the sensitivities, and then the moments in the order of the forward pass.
    fn write_header(&self, out: &mut impl Write) -> Result<()> {
        let of_sensitivities = self.sensitivities.iter().map(|(name, all)| {
            (format!("{name}.sensitivity"), Vec::from_iter(Some(all.len()).filter(|&len| len > 1)))
        });
        let mut tensors = Vec::from_iter(of_sensitivities);
        let mut sharers = BTreeMap::new();
        let in_layers = self.model.layers.iter().flat_map(Layer::products);
        let in_layers = in_layers.map(|(stage, matrices)| (self.experts_of(stage), matrices));
        for (experts, matrices) in in_layers.chain([(None, vec![&self.model.output])]) {
            let name = &matrices[0].name;
            tensors
                .push((name.clone(), self.detail.shape(matrices[0].product().shape()[1], experts)));
            let others = matrices.iter().filter(|other| other.name != *name);
            sharers.extend(others.map(|other| (other.name.clone(), name.clone())));
        }
        let tensors = tensors.iter().map(|(name, shape)| (&name[..], DType::F32, &shape[..]));
        Ok(safetensors::write_header(tensors, &sharers, out)?)
    }

    /// Takes each text's residual stream through `layer`, and gives the moments of its products.
    fn read_layer(
        &self,
        layer: &Layer,
        detail: Detail,
        streams: &mut [Vec<f32>],
        progress: &dyn Progress,
    ) -> Result<Vec<Vec<Moments>>> {
        let mut all = layer.products().map(|(stage, matrices)| {
            (
                stage,
                matrices[0].product().shape()[1],
                moments_for(detail, matrices[0], self.experts_of(stage)),
            )
        });
        let choices = &mut Choices::default();
        for (x, text) in streams.iter_mut().zip(self.texts) {
            advance(progress, text.len() as u64)?;
            let seen = layer
                .read(x, text.len(), |stage| all.iter().any(|(wanted, ..)| *wanted == stage))?;
            if let Some(router) = &layer.network.router {
                router.choose(&seen[&Stage::FeedForwardInput], choices)?;
            }
            for (stage, cols, moments) in &mut all {
                if self.experts_of(*stage).is_none() {
                    moments[0].add(&seen[stage])?;
                    continue;
                }
                let choices_per_row = if *stage == Stage::Gated { 1 } else { choices.per_token };
                for (expert, moments) in moments.iter_mut().enumerate() {
                    let rows = choices
                        .of_expert(expert)
                        .into_iter()
                        .map(|choice| choice / choices_per_row);
                    moments.add(&rows_of(&seen[stage], *cols, rows))?;
                }
            }
        }
        Ok(all.into_iter().map(|(.., moments)| moments).collect())
    }

    /// How many experts the inputs of a stage are divided among, if they are.
    fn experts_of(&self, stage: Stage) -> Option<usize> {
        let is_routed = matches!(stage, Stage::FeedForwardInput | Stage::Gated);
        self.model.config.mixture.filter(|_| is_routed).map(|mixture| mixture.experts)
    }
}

fn moments_for(detail: Detail, matrix: &Matrix, experts: Option<usize>) -> Vec<Moments> {
    let [_, cols] = matrix.product().shape();
    (0..experts.unwrap_or(1)).map(|_| Moments::new(detail, cols)).collect()
}

fn finished(moments: Vec<Moments>, matrix: &Matrix) -> Result<Vec<f32>> {
    let means = Moments::finish(moments)?;
    finite::check(&means, format_args!("the statistics of {:?}", matrix.name), [])?;
    Ok(means)
}
