//! Writing an `.sbs` or a GGUF file and reporting on it, for `Pack` and `Average`.

mod calibrating;
mod notes;
mod summary;

use std::io::Write;
use std::path::{Path, PathBuf};

use calibrating::Calibrating;
pub(crate) use calibrating::Calibration;
use packmat_console::output::StagedFile;
use packmat_formats::gguf;
use packmat_llm::Calibrator;
use packmat_tensor::{
    Error, ErrorKind, PackOptions, PackPlan, PackReport, Progress, Store, plan_sbs, write_sbs,
};
pub use summary::{CodecTotals, Divergence, PackSummary, PackedTensor};

use crate::origin::Origin;
use crate::output::{Output, extension};
use crate::{Interface, Job, Staged};

/// The program that a file is made for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Consumer {
    Packmat,
    GemmaCpp,
    LlamaCpp,
}

impl Consumer {
    /// As far as the file's name tells.
    pub(crate) fn of(output: &Path) -> Self {
        if extension(output).as_deref() == Some("gguf") { Self::LlamaCpp } else { Self::Packmat }
    }

    fn plan<'a>(
        self,
        store: &'a Store,
        options: &PackOptions,
        progress: &'a dyn Progress,
    ) -> Result<PackPlan<'a>, Error> {
        match self {
            Self::LlamaCpp => gguf::plan(store, options, progress),
            Self::Packmat | Self::GemmaCpp => plan_sbs(store, options, progress),
        }
    }

    fn write(self, plan: &PackPlan<'_>, out: &mut dyn Write) -> Result<PackReport, Error> {
        match self {
            Self::LlamaCpp => gguf::write(plan, out),
            Self::Packmat | Self::GemmaCpp => write_sbs(plan, out),
        }
    }
}

pub(crate) struct Packing {
    pub(crate) store: Store,
    pub(crate) options: PackOptions,
    /// Without one it is a dry run.
    pub(crate) output: Option<PathBuf>,
    /// What `store` was converted for.
    pub(crate) consumer: Consumer,
    pub(crate) calibration: Calibration,
    /// Those of reading and converting the source.
    pub(crate) notes: Vec<String>,
    pub(crate) interface: Interface,
}

impl Packing {
    pub(crate) fn into_job(self) -> Result<Job<PackSummary>, Error> {
        if let Some(other @ ("safetensors" | "npy" | "fcv1")) =
            self.output.as_deref().and_then(extension).as_deref()
        {
            return Err(Error::invalid(format!(
                "the result is an .sbs file, so it cannot be named .{other}; `unpack` writes those"
            )));
        }
        Ok(Job::new(self.notes.clone(), self.store.value_count(), |progress| self.run(progress)))
    }

    fn run(self, progress: &dyn Progress) -> Result<Staged<PackSummary>, Error> {
        let mut found = Vec::new();
        let written = match &self.calibration {
            Calibration::Own(calibrator) => {
                self.calibrate_and_write(calibrator, progress, &mut found)
            }
            _ => self.write(progress),
        };
        let Self { store, output, consumer, calibration, mut notes, interface, .. } = self;
        let Written { file, packed, divergence } =
            written.map_err(|error| with_way_out(error, interface))?;

        found.extend(notes::about(&packed, &calibration, interface));
        let changed = packed.tensors.iter().any(|tensor| tensor.distortion.is_some());
        if changed && consumer == Consumer::Packmat && Origin::GemmaCpp.is_of(&store) {
            let switch = interface.switch("gemma", true);
            found
                .push(format!("gemma.cpp will load the result only if it is packed with {switch}"));
        }
        notes.extend_from_slice(&found);
        let report = PackSummary::new(&packed, output, divergence, notes);
        Ok(Staged { report, notes: found, output: file.map(Output::File) })
    }

    fn write(&self, progress: &dyn Progress) -> Result<Written, Error> {
        let Self { store, options, consumer, .. } = self;
        let write =
            |out: &mut dyn Write| consumer.write(&consumer.plan(store, options, progress)?, out);
        let (file, packed) = match &self.output {
            Some(path) => StagedFile::write(path, |file| write(file))
                .map(|(file, packed)| (Some(file), packed))?,
            None => (None, write(&mut std::io::sink())?),
        };
        Ok(Written { file, packed, divergence: None })
    }

    fn calibrate_and_write(
        &self,
        calibrator: &Calibrator,
        progress: &dyn Progress,
        notes: &mut Vec<String>,
    ) -> Result<Written, Error> {
        // The result is run in the end, so even a dry run has a file. That is never committed.
        let path =
            self.output.clone().unwrap_or_else(|| std::env::temp_dir().join("packmat-dry-run"));
        let absolute =
            std::path::absolute(&path).map_err(|error| Error::from(error).in_file(&path))?;
        let Self { consumer, interface, .. } = *self;
        let folder = absolute.parent().unwrap_or(&absolute);
        let steps = Calibrating { model: &self.store, consumer, folder, progress, interface };
        let (file, (packed, baseline)) =
            StagedFile::write(&path, |file| steps.write(calibrator, &self.options, file))?;
        let divergence = steps.judge(&baseline, file.temporary_path(), notes)?;
        Ok(Written { file: self.output.is_some().then_some(file), packed, divergence })
    }
}

struct Written {
    /// A dry run has none.
    file: Option<StagedFile>,
    packed: PackReport,
    divergence: Option<Divergence>,
}

fn with_way_out(error: Error, interface: Interface) -> Error {
    match (error.kind(), error.tensor()) {
        (ErrorKind::Codec(_), Some(name)) if interface != Interface::C => {
            let rule = interface.codec_for(name, "keep");
            error.with_advice(format_args!("to store this tensor as it is, pack with {rule}"))
        }
        _ => error,
    }
}
