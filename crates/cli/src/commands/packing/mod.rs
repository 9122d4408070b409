//! Writing an `.sbs` file and reporting on it, for `pack` and `average`.

mod notes;
mod summary;

use std::path::Path;

use packmat_console::output::StagedFile;
use packmat_console::text::note;
use packmat_formats::gemma::ModelConfig;
use packmat_tensor::{Error, ErrorKind, PackOptions, Store, pack};

use crate::output::Output;
use crate::progress::Bar;
use crate::report::Report;

pub(super) struct Packing<'a> {
    pub(super) store: &'a Store,
    pub(super) options: &'a PackOptions,
    /// Without one it is a dry run.
    pub(super) output: Option<&'a Path>,
    /// Whether `store` was converted for gemma.cpp.
    pub(super) for_gemma: bool,
    /// Whether `options` have a calibration.
    pub(super) is_calibrated: bool,
    /// Those of reading and converting the source.
    pub(super) notes: Vec<String>,
}

impl Packing<'_> {
    pub(super) fn run(self) -> anyhow::Result<Report> {
        let Self { store, options, output, for_gemma, is_calibrated, mut notes } = self;
        if let Some(other @ ("safetensors" | "npy" | "fcv1")) =
            output.and_then(|path| path.extension()?.to_str())
        {
            anyhow::bail!(
                "the result is an .sbs file, so it cannot be named .{other}; `unpack` writes those"
            );
        }
        // These come first, since they may be a reason to stop a long run.
        notes.iter().for_each(|text| note(text));
        let bar = Bar::new(store.value_count())?;
        let outcome = match output {
            Some(path) => StagedFile::write(path, |file| pack(store, file, options, &bar))
                .map(|(file, packed)| (Some(file), packed)),
            None => pack(store, std::io::sink(), options, &bar).map(|packed| (None, packed)),
        };
        drop(bar);
        let (file, packed) = outcome.map_err(with_advice)?;

        let mut found = notes::on(&packed, is_calibrated);
        let changed = packed.tensors.iter().any(|tensor| tensor.distortion.is_some());
        if changed && !for_gemma && matches!(ModelConfig::of(store), Ok(Some(_))) {
            found.push("gemma.cpp will load the result only if it is packed with --gemma".into());
        }
        found.iter().for_each(|text| note(text));
        notes.extend(found);
        Ok(Report { output: file.map(Output::File), ..summary::describe(&packed, output, &notes)? })
    }
}

fn with_advice(error: Error) -> anyhow::Error {
    match (error.kind(), error.tensor()) {
        (ErrorKind::Codec(_), Some(name)) => {
            anyhow::anyhow!("{error}; to store this tensor as it is, add --tensor '{name}=keep'")
        }
        _ => error.into(),
    }
}
