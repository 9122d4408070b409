//! Output files, which Ctrl-C does not leave behind.

use std::path::Path;

use packmat_tensor::{AtomicFile, Error, ErrorKind};

use crate::progress::{catch_interrupts, interrupted};

/// Replaces the file at `path` with what `write` writes, or leaves it as it was.
pub(crate) fn write_file<T>(
    path: &Path,
    write: impl FnOnce(&mut AtomicFile) -> Result<T, Error>,
) -> anyhow::Result<T> {
    catch_interrupts()?;
    let replace = || -> Result<T, Error> {
        let mut file = AtomicFile::create(path)?;
        let result = write(&mut file)?;
        if interrupted() {
            return Err(ErrorKind::Interrupted.into());
        }
        file.commit()?;
        Ok(result)
    };
    Ok(replace().map_err(|error| {
        if matches!(error.kind(), ErrorKind::Io(_)) { error.in_file(path) } else { error }
    })?)
}
