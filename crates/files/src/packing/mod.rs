//! Writing an `.sbs` or a GGUF file and reporting on it, for `Pack` and `Average`.

mod notes;
mod summary;

use std::io::Write;
use std::path::{Path, PathBuf};

use packmat_console::output::StagedFile;
use packmat_formats::gguf;
use packmat_tensor::{Error, ErrorKind, PackOptions, Progress, Store, pack};
pub use summary::{CodecTotals, PackSummary, PackedTensor};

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
}

pub(crate) struct Packing {
    pub(crate) store: Store,
    pub(crate) options: PackOptions,
    /// Without one it is a dry run.
    pub(crate) output: Option<PathBuf>,
    /// What `store` was converted for.
    pub(crate) consumer: Consumer,
    /// Whether `options` have a calibration.
    pub(crate) is_calibrated: bool,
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
        let Self { store, options, output, consumer, is_calibrated, mut notes, interface } = self;
        let write = |out: &mut dyn Write| match consumer {
            Consumer::LlamaCpp => gguf::pack(&store, out, &options, progress),
            Consumer::Packmat | Consumer::GemmaCpp => pack(&store, out, &options, progress),
        };
        let outcome = match &output {
            Some(path) => StagedFile::write(path, |file| write(file))
                .map(|(file, packed)| (Some(file), packed)),
            None => write(&mut std::io::sink()).map(|packed| (None, packed)),
        };
        let (file, packed) = outcome.map_err(|error| with_way_out(error, interface))?;

        let mut found = notes::about(&packed, is_calibrated, interface);
        let changed = packed.tensors.iter().any(|tensor| tensor.distortion.is_some());
        if changed && consumer == Consumer::Packmat && Origin::GemmaCpp.is_of(&store) {
            let switch = interface.switch("gemma", true);
            found
                .push(format!("gemma.cpp will load the result only if it is packed with {switch}"));
        }
        notes.extend_from_slice(&found);
        let report = PackSummary::new(&packed, output, notes);
        Ok(Staged { report, notes: found, output: file.map(Output::File) })
    }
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
