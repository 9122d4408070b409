//! Writing an `.sbs` or a GGUF file and reporting on it, for `pack` and `average`.

mod notes;
mod summary;

use std::io::Write;
use std::path::Path;

use packmat_console::output::StagedFile;
use packmat_formats::gguf;
use packmat_tensor::{Error, ErrorKind, PackOptions, Store, pack};

use crate::Host;
use crate::origin::Origin;
use crate::output::{Output, extension};
use crate::report::Report;

/// The program that a file is made for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Consumer {
    Packmat,
    GemmaCpp,
    LlamaCpp,
}

impl Consumer {
    /// As far as the file's name tells.
    pub(super) fn of(output: Option<&Path>) -> Self {
        match output.and_then(extension).as_deref() {
            Some("gguf") => Self::LlamaCpp,
            _ => Self::Packmat,
        }
    }
}

pub(super) struct Packing<'a> {
    pub(super) store: &'a Store,
    pub(super) options: &'a PackOptions,
    /// Without one it is a dry run.
    pub(super) output: Option<&'a Path>,
    /// What `store` was converted for.
    pub(super) consumer: Consumer,
    /// Whether `options` have a calibration.
    pub(super) is_calibrated: bool,
    /// Those of reading and converting the source.
    pub(super) notes: Vec<String>,
}

impl Packing<'_> {
    pub(super) fn run(self, host: &dyn Host) -> anyhow::Result<Report> {
        let Self { store, options, output, consumer, is_calibrated, mut notes } = self;
        if let Some(other @ ("safetensors" | "npy" | "fcv1")) =
            output.and_then(extension).as_deref()
        {
            anyhow::bail!(
                "the result is an .sbs file, so it cannot be named .{other}; `unpack` writes those"
            );
        }
        // These come first, since they may be a reason to stop a long run.
        host.note_all(&notes);
        let bar = host.watch(store.value_count());
        let write = |out: &mut dyn Write| match consumer {
            Consumer::LlamaCpp => gguf::pack(store, out, options, &*bar),
            Consumer::Packmat | Consumer::GemmaCpp => pack(store, out, options, &*bar),
        };
        let outcome = match output {
            Some(path) => StagedFile::write(path, |file| write(file))
                .map(|(file, packed)| (Some(file), packed)),
            None => write(&mut std::io::sink()).map(|packed| (None, packed)),
        };
        drop(bar);
        let (file, packed) = outcome.map_err(with_advice)?;

        let mut found = notes::about(&packed, is_calibrated);
        let changed = packed.tensors.iter().any(|tensor| tensor.distortion.is_some());
        if changed && consumer == Consumer::Packmat && Origin::GemmaCpp.is_of(store) {
            found.push("gemma.cpp will load the result only if it is packed with --gemma".into());
        }
        host.note_all(&found);
        notes.extend(found);
        Ok(Report { output: file.map(Output::File), ..summary::describe(&packed, output, &notes)? })
    }
}

fn with_advice(error: Error) -> anyhow::Error {
    match (error.kind(), error.tensor()) {
        (ErrorKind::Codec(_), Some(name)) => {
            anyhow::anyhow!(
                "{error}; to store this tensor as it is, pack with --tensor '{name}=keep'"
            )
        }
        _ => error.into(),
    }
}
