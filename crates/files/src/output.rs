//! What a job has written, and has yet to put in place.

use std::path::Path;

use packmat_console::output::{StagedFile, is_same_place};
use packmat_console::signals::Deferral;
use packmat_formats::Format;
use packmat_formats::safetensors::StagedFolder;
use packmat_tensor::{Error, Store};

/// It is committed after the job has run and so closed its inputs: Windows cannot replace
/// a file that is mapped.
pub(crate) enum Output {
    File(StagedFile),
    Folder(StagedFolder, Deferral),
}

impl Output {
    /// Gives what the user should know of it.
    pub(crate) fn commit(self) -> Result<Vec<String>, Error> {
        match self {
            Self::File(file) => file.commit(),
            Self::Folder(folder, deferral) => {
                if let Err(interrupted) = deferral.check() {
                    drop(folder);
                    return Err(interrupted);
                }
                folder.commit()
            }
        }
    }
}

/// The extension of an output's name, in lower case. It chooses the format.
pub(crate) fn extension(path: &Path) -> Option<String> {
    Some(path.extension()?.to_str()?.to_ascii_lowercase())
}

/// Whether the file at `path` stands for all of `model`, and so may be replaced by another form of it.
/// Any part of a split GGUF file does.
pub(crate) fn is_whole_model(path: &Path, model: &Store) -> bool {
    let is_settings = |source: &Path| {
        model.weight_files().is_empty() && extension(source).as_deref() == Some("json")
    };
    let mut weights = model.sources().iter().filter(|source| !is_settings(source));
    weights.clone().all(|source| is_same_place(source, path))
        || weights.all(|source| matches!(Format::of(source), Ok(Format::Gguf)))
}
