//! Packing a model that calibrates itself.

use std::io::Write;
use std::path::{Path, PathBuf};

use packmat_calibration::Portion;
use packmat_formats::OpenOptions;
use packmat_llm::{Baseline, Calibrator};
use packmat_tensor::{Error, ErrorKind, PackOptions, PackReport, Progress, Store};

use super::{Consumer, Divergence};
use crate::{CalibrationChoice, Interface};

/// About the share of the time that each step takes, in hundredths. Rounding has the rest.
const SURVEY: u64 = 32;
const WRITING: u64 = 1;
const JUDGING: u64 = 3;

/// Where the statistics come from.
pub(crate) enum Calibration {
    /// The options have them.
    Given,
    /// The model is run for them.
    Own(Box<Calibrator>),
    Missing,
    /// They are missing, and a note has said why.
    Impossible,
}

impl Calibration {
    /// For a `model` as it will be packed. Bare arrays are not expected to be a model that can be run.
    pub(crate) fn new(
        choice: &CalibrationChoice,
        texts: &[PathBuf],
        model: &Store,
        options: &PackOptions,
        is_only_arrays: bool,
        interface: Interface,
        notes: &mut Vec<String>,
    ) -> Result<Self, Error> {
        match choice {
            CalibrationChoice::File(_) => Ok(Self::Given),
            CalibrationChoice::Automatic if !is_only_arrays || !texts.is_empty() => {
                own_calibration(model, options, texts, interface, notes)
            }
            _ => Ok(Self::Missing),
        }
    }
}

/// It runs `model`, if its `options` need that and it can be run. If it cannot, a note says what to do.
fn own_calibration(
    model: &Store,
    options: &PackOptions,
    texts: &[PathBuf],
    interface: Interface,
    notes: &mut Vec<String>,
) -> Result<Calibration, Error> {
    let text_option = interface.option("calibration_text");
    // Packing itself refuses what does not suit the options.
    let needy = Vec::from_iter(
        model.entries().iter().filter(|entry| options.needs_calibration(entry).unwrap_or(false)),
    );
    let needless = || {
        let message = format!(
            "{text_option} serves only the codecs below 8 bits, and no matrix of the model gets one"
        );
        if texts.is_empty() { Ok(Calibration::Missing) } else { Err(Error::invalid(message)) }
    };
    if needy.is_empty() {
        return needless();
    }
    match Calibrator::new(model).map_err(as_tensor_error) {
        Ok(calibrator) if !needy.iter().any(|entry| calibrator.rounds(entry.name())) => needless(),
        Ok(mut calibrator) => {
            calibrator.read_texts(texts).map_err(as_tensor_error)?;
            Ok(Calibration::Own(Box::new(calibrator)))
        }
        Err(cause) if texts.is_empty() => {
            notes.push(format!(
                "packmat cannot run this model to calibrate it ({}), so it will be harmed several times as much; \
                 {} takes the statistics of `packmat.torch.calibrate` in Python, or an importance matrix of llama-imatrix",
                cause.kind(),
                interface.option("calibration")
            ));
            Ok(Calibration::Impossible)
        }
        Err(cause) => {
            Err(cause.with_advice(format_args!("{text_option} needs a model that packmat can run")))
        }
    }
}

/// The steps of one run.
pub(super) struct Calibrating<'a> {
    pub(super) model: &'a Store,
    pub(super) consumer: Consumer,
    /// Where the files lie that it needs for a while.
    pub(super) folder: &'a Path,
    pub(super) progress: &'a dyn Progress,
    pub(super) interface: Interface,
}

impl Calibrating<'_> {
    pub(super) fn write(
        &self,
        calibrator: &Calibrator,
        options: &PackOptions,
        out: &mut dyn Write,
    ) -> Result<(PackReport, Baseline), Error> {
        let Self { model, consumer, folder, progress, .. } = *self;
        // A size that cannot be met should be refused now, not after minutes of work.
        if options.is_mix() {
            consumer.plan(model, options, progress)?;
        }
        let surveyed = calibrator.survey(model, options, folder, progress, self.worth(SURVEY));
        let surveyed = surveyed.map_err(|error| self.with_way_out(error))?;
        let writing = Portion::new(progress, self.worth(WRITING), model.value_count());
        let mut plan =
            consumer.plan(model, &options.clone().calibration(surveyed.calibration()), &writing)?;
        let rest = model.value_count()
            - [SURVEY, WRITING, JUDGING].map(|share| self.worth(share)).iter().sum::<u64>();
        let baseline = surveyed
            .round(&mut plan, folder, progress, rest)
            .map_err(|error| self.with_way_out(error))?;
        Ok((consumer.write(&plan, out)?, baseline))
    }

    /// Runs the file that has been written. It has taken long, so it is kept even if that fails.
    pub(super) fn judge(
        &self,
        baseline: &Baseline,
        file: &Path,
        notes: &mut Vec<String>,
    ) -> Result<Option<Divergence>, Error> {
        let judging = Portion::new(self.progress, self.worth(JUDGING), self.worth(JUDGING));
        let packed =
            packmat_formats::open(file, &OpenOptions::default()).map_err(packmat_llm::Error::from);
        let evaluation =
            packed.and_then(|packed| baseline.judge(&packed, &judging, self.worth(JUDGING)));
        judging.finish().map_err(as_tensor_error)?;
        match evaluation.map_err(as_tensor_error) {
            Ok(evaluation) => Ok(evaluation.kl.zip(evaluation.top1).map(|(kl, top1)| Divergence {
                kl,
                top1,
                predictions: evaluation.predictions,
            })),
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted) => Err(error),
            Err(error) => {
                notes.push(format!(
                    "the packed model could not be run to measure it: {}",
                    error.kind()
                ));
                Ok(None)
            }
        }
    }

    fn worth(&self, hundredths: u64) -> u64 {
        self.model.value_count() / 100 * hundredths
    }

    fn with_way_out(&self, error: packmat_llm::Error) -> Error {
        let error = as_tensor_error(error);
        match error.kind() {
            ErrorKind::Invalid(_) | ErrorKind::NotFound | ErrorKind::WrongShape { .. } => error
                .with_advice(format_args!(
                    "{} packs it without running it",
                    self.interface.no_calibration()
                )),
            _ => error,
        }
    }
}

fn as_tensor_error(error: packmat_llm::Error) -> Error {
    match error {
        packmat_llm::Error::Tensor(error) => error,
        other => Error::invalid(other),
    }
}
