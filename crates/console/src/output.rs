//! Output files, which a signal does not leave behind.

use std::path::{Path, PathBuf};

use packmat_tensor::{AtomicFile, Error, ErrorKind, SyncedFile};

use crate::signals::Deferral;

/// A file that is whole on the disk, under a temporary name.
pub struct StagedFile {
    path: PathBuf,
    // Dropped before the deferral, so that it is gone when a signal can end the process again.
    file: SyncedFile,
    deferral: Deferral,
}

impl StagedFile {
    /// Has `write` make what is to replace the file at `path`.
    pub fn write<T>(
        path: &Path,
        write: impl FnOnce(&mut AtomicFile) -> Result<T, Error>,
    ) -> Result<(Self, T), Error> {
        let stage = || {
            let deferral = Deferral::start()?;
            let mut file = AtomicFile::create(path)?;
            let result = write(&mut file)?;
            Ok((Self { path: path.into(), file: file.sync()?, deferral }, result))
        };
        stage().map_err(|error: Error| {
            if matches!(error.kind(), ErrorKind::Io(_)) { error.in_file(path) } else { error }
        })
    }

    /// Replaces the old file, unless a signal has come, and gives what the user should know of that.
    pub fn commit(self) -> Result<Vec<String>, Error> {
        self.deferral.check()?;
        let caveats = self.file.commit().map_err(|error| Error::from(error).in_file(&self.path))?;
        Ok(caveats.iter().map(|caveat| format!("{}: {caveat}", self.path.display())).collect())
    }
}
