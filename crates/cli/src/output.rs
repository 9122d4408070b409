//! What a command has written, and has yet to put in place.

use std::path::Path;

use packmat_console::output::StagedFile;
use packmat_console::signals::Deferral;
use packmat_formats::safetensors::StagedFolder;
use packmat_tensor::Error;

/// It is committed after the command has returned and so closed its inputs: Windows cannot replace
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
