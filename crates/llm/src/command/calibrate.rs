//! The `calibrate` command.

use std::path::PathBuf;

use anyhow::{Context, Result};
use packmat_console::output::{StagedFile, spare_inputs};
use packmat_console::signals::Signals;
use packmat_console::text::{note, visible};
use packmat_llm::{Detail, Precision, Statistics, write_samples};
use packmat_tensor::Store;
use serde_json::json;

use crate::Report;
use crate::source::{Opened, Source, needed};

/// Record each matrix's sensitivity and the statistics of its inputs, for `packmat pack --calibration`
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("reading").required(true).multiple(true),
    after_help = "Examples:\n  packmat-llm calibrate exact.sbs --samples 64 -o stats.safetensors\n  packmat-llm calibrate model.gguf --samples 64 -o imatrix.gguf"
)]
pub(crate) struct Calibrate {
    #[command(flatten)]
    source: Source,
    /// A text to read; it can be given several times
    #[arg(long, value_name = "FILE", group = "reading")]
    text: Vec<PathBuf>,
    /// The most tokens to read of each text
    #[arg(long, value_name = "N", default_value_t = 8192)]
    tokens: usize,
    /// Also read this many texts of 256 tokens that the model writes itself
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..), group = "reading")]
    samples: Option<u16>,
    /// Record only each input's mean square, which makes a far smaller file
    #[arg(long)]
    diagonal: bool,
    /// The file to write: an importance matrix for llama-quantize if its name ends in .gguf, and otherwise a safetensors file
    #[arg(short, long, value_name = "STATS")]
    output: PathBuf,
}

impl Calibrate {
    pub(crate) fn run(self, precision: Precision) -> Result<Report> {
        let Opened { store, model, tokenizer } = self.source.open(precision)?;
        spare_inputs(&self.output, without_statistics(&store).chain(&self.text))?;
        let mut texts = Vec::new();
        for path in &self.text {
            texts.extend(needed(&tokenizer)?.windows(path, self.tokens, model.window())?);
        }
        // A path that cannot be written should fail now, not after minutes of work.
        drop(StagedFile::write(&self.output, |_| Ok(()))?);
        texts.extend(write_samples(
            &model,
            tokenizer.as_ref(),
            self.samples.map_or(0, usize::from),
        )?);

        let detail = if self.diagonal { Detail::Diagonal } else { Detail::Full };
        let statistics = Statistics::new(&model, &texts, detail)?;
        statistics.notes().iter().for_each(|text| note(text));
        let is_imatrix =
            self.output.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"));
        let (file, outcome) = StagedFile::write(&self.output, |file| {
            Ok(if is_imatrix {
                statistics.write_imatrix(&store, self.sources(), file, &Signals)
            } else {
                statistics.write(file, &Signals)
            })
        })?;
        let output = self.output.to_string_lossy();
        outcome.with_context(|| output.to_string())?;
        file.commit()?.iter().for_each(|text| note(text));

        let matrices = statistics.matrices();
        let tokens: usize = texts.iter().map(Vec::len).sum();
        let json = json!({ "output": output, "matrices": matrices, "token_count": tokens });
        Ok(Report(format!("{}: {matrices} matrices, from {tokens} tokens", visible(&output)), json))
    }

    /// What it reads, without the folders of this computer.
    fn sources(&self) -> Vec<String> {
        let names =
            self.text.iter().filter_map(|path| Some(path.file_name()?.to_string_lossy().into()));
        names.chain(self.samples.map(|_| "the model's own samples".into())).collect()
    }
}

/// The files of `model`. Statistics that lie in its folder are read as weights, but may be replaced.
fn without_statistics(model: &Store) -> impl Iterator<Item = &PathBuf> {
    let holds_statistics = |prefix: &str| {
        !prefix.is_empty() && !model.only(&[format!("{prefix}*.sensitivity")]).entries().is_empty()
    };
    let files = model.weight_files().iter().filter(|file| holds_statistics(&file.prefix));
    let statistics = Vec::from_iter(files.map(|file| &file.path));
    model.sources().iter().filter(move |path| !statistics.iter().any(|file| path.ends_with(file)))
}
