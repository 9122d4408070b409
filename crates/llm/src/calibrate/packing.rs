//! Calibrating a model while it is packed, with no file of statistics.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use packmat_calibration::{Portion, Spool, scratch_file};
use packmat_formats::transformer::Config;
use packmat_kernels::{Precision, with_ready_threads};
use packmat_tensor::{Bytes, Calibration, Encoding, PackOptions, PackPlan, Progress, Store, pack};

use super::in_order::InOrder;
use super::samples::Writer;
use super::sensitivity::BackwardPass;
use super::source::Source;
use super::survey::Survey;
use crate::eval::{HiddenStates, Score};
use crate::{CacheType, Evaluation, Model, Result, invalid};

/// Many short samples are more varied than a few long ones, and take less memory to write.
const SAMPLE_TOKENS: usize = 128;
/// The samples that only judge the result.
const HELD_OUT_SAMPLES: usize = 16;
/// The most tokens that are read of each text that the user gives.
const MOST_TOKENS_OF_TEXT: usize = 8192;

/// How many samples a model gets. Twice as many save a few percent of the divergence, and take half as long again.
#[derive(Clone, Copy)]
struct Effort {
    fitted: usize,
    /// Those of them that the backward pass reads.
    surveyed: usize,
}

impl Effort {
    /// `bits` are those of an average weight.
    fn of(config: &Config, bits: f64) -> Self {
        /// A model is small if a token meets fewer weights than this in its layers.
        const SMALL: usize = 500_000_000;
        /// With fewer bits, a small model diverges so far that more samples are worth the time.
        const NARROW: f64 = 4.0;
        let experts = config.mixture.map_or(1, |mixture| mixture.per_token);
        let per_column = 2 * (config.heads + config.kv_heads) * config.head_dim
            + 3 * experts * config.hidden_dim;
        let is_small = config.layers.len() * config.model_dim * per_column < SMALL;
        Self {
            fitted: if is_small && bits < NARROW { 512 } else { 256 },
            surveyed: if is_small { 128 } else { 48 },
        }
    }
}

/// A model that can be run, with the user's texts.
pub struct Calibrator {
    source: Source,
    texts: Vec<Vec<u32>>,
}

/// A model with the texts that it is fitted to, and with all that the choice of types needs.
pub struct Surveyed<'a> {
    source: &'a Source,
    texts: Vec<Vec<u32>>,
    held_out: Vec<Vec<u32>>,
    survey: Survey,
}

/// What the original model predicts for the samples that nothing was fitted to.
pub struct Baseline {
    /// Without its layers.
    model: Model,
    texts: Vec<Vec<u32>>,
    hidden: Vec<f32>,
}

impl Calibrator {
    /// For `model` as it will be packed, under the names of whichever program the file is for.
    ///
    /// # Errors
    ///
    /// It fails if that is no model that can be run.
    pub fn new(model: &Store) -> Result<Self> {
        Ok(Self { source: Source::new(model)?, texts: Vec::new() })
    }

    /// Whether the tensor `name` is among those that it rounds.
    pub fn rounds(&self, name: &str) -> bool {
        self.source.of_matrices.contains(name)
    }

    /// Reads the starts of some text files, which are added to the model's own samples.
    ///
    /// # Errors
    ///
    /// It fails if the model has no tokenizer, or if a file is no text.
    pub fn read_texts(&mut self, paths: &[PathBuf]) -> Result<()> {
        let model = self.source.ends(&[])?;
        for path in paths {
            let tokenizer = model.tokenizer()?;
            let tokenizer = tokenizer
                .ok_or_else(|| invalid("the model has no tokenizer.json to read a text with"))?;
            let windows = tokenizer.windows(path, MOST_TOKENS_OF_TEXT, model.window())?;
            windows.iter().try_for_each(|window| model.check_tokens(0, window))?;
            self.texts.extend(windows);
        }
        Ok(())
    }

    /// Has the model write its samples, and measures its matrices. `original` is the model that [`new`](Self::new)
    /// got, and `options` are what it will be packed with. A copy of it in 8 bits lies in `folder` until this returns,
    /// and some results until they are used. `progress` advances by `worth` in all.
    ///
    /// # Errors
    ///
    /// It fails if a tensor is missing or damaged, if NaN or infinity arises, if the copy cannot be written, and if
    /// `progress` asks to stop.
    pub fn survey(
        &self,
        original: &Store,
        options: &PackOptions,
        folder: &Path,
        progress: &dyn Progress,
        worth: u64,
    ) -> Result<Surveyed<'_>> {
        let source = &self.source;
        let [of_copy, of_samples] = [worth / 20, worth / 2];
        let draft = draft(
            source,
            original,
            folder,
            &Portion::new(progress, of_copy, original.value_count()),
        )?;

        let Effort { fitted, surveyed } =
            Effort::of(&source.config, options.nominal_bits(original));
        let count = fitted + HELD_OUT_SAMPLES;
        let writing = Portion::new(progress, of_samples, (count * SAMPLE_TOKENS) as u64);
        // Without a tokenizer the samples are less varied, but that is no reason to give up.
        let tokenizer = draft.tokenizer().ok().flatten();
        let writer = Writer::new(&draft, tokenizer.as_ref(), SAMPLE_TOKENS);
        let mut samples = with_ready_threads(|| writer.write(count, &writing))?;
        writing.finish()?;
        let held_out = samples.split_off(fitted);
        let texts = [&samples[..], &self.texts].concat();

        let measuring =
            Portion::new(progress, worth - of_copy - of_samples, BackwardPass::steps(&draft));
        let survey = Survey::new(source, &draft, &texts, surveyed, folder, &measuring)?;
        measuring.finish()?;
        Ok(Surveyed { source, texts, held_out, survey })
    }
}

/// A copy in 8 bits. It writes samples several times as fast, and is near enough for that and for gradients.
fn draft(source: &Source, model: &Store, folder: &Path, progress: &Portion<'_>) -> Result<Model> {
    let mut options = PackOptions::default();
    let others = model.entries().iter().filter(|entry| !source.of_matrices.contains(entry.name()));
    others.for_each(|entry| options.preset(entry.name(), Encoding::Keep));
    let file = scratch_file(folder)?;
    let locate = |error: std::io::Error| packmat_tensor::Error::from(error).in_file(folder);
    let mut out = BufWriter::new(&file);
    pack(model, &mut out, &options, progress)?;
    out.flush().map_err(locate)?;
    progress.finish()?;
    Model::new(&Store::from_bytes(Bytes::map_file(&file).map_err(locate)?)?, Precision::Int8)
}

impl Surveyed<'_> {
    /// What the plan must be made with.
    pub fn calibration(&self) -> Calibration {
        self.survey.calibration()
    }

    /// Rounds the model's matrices to the types that `plan` gives them, and hands them to it. `folder` has them
    /// until the plan is dropped. `progress` advances by `worth` in all.
    ///
    /// # Errors
    ///
    /// It fails as [`Calibrator::survey`] does, and if a type cannot hold a value.
    pub fn round(
        self,
        plan: &mut PackPlan<'_>,
        folder: &Path,
        progress: &dyn Progress,
        worth: u64,
    ) -> Result<Baseline> {
        let Self { source, texts, held_out, survey } = self;
        let progress = Portion::new(progress, worth, 2 * source.store.value_count());
        let (spool, hidden) = InOrder::new(source, plan, survey, Spool::new(folder)?, &progress)
            .run(&texts, &held_out)?;
        plan.adopt(spool.finish()?);
        progress.finish()?;
        Ok(Baseline { model: source.ends(&[])?, texts: held_out, hidden })
    }
}

impl Baseline {
    /// How far the `packed` model is from the original, when it runs as `int8`. `progress` advances by `worth` in all.
    ///
    /// # Errors
    ///
    /// It fails if that cannot be run, and if `progress` asks to stop.
    pub fn judge(&self, packed: &Store, progress: &dyn Progress, worth: u64) -> Result<Evaluation> {
        let packed = Model::new(packed, Precision::Int8)?;
        let progress = Portion::new(progress, worth, self.texts.len() as u64);
        let mut scores = Vec::new();
        for (text, hidden) in
            self.texts.iter().zip(self.hidden.chunks(self.hidden.len() / self.texts.len()))
        {
            let baseline = HiddenStates { model: &self.model, hidden: hidden.to_vec() };
            scores.extend(Score::of_text(&packed, CacheType::F32, text, Some(&baseline))?);
            packmat_calibration::advance(&progress, 1)?;
        }
        Evaluation::of(&scores, true)
    }
}
