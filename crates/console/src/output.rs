//! Output files, which neither replace an input nor are left behind by a signal.

use std::path::{Path, PathBuf};

use packmat_tensor::{AtomicFile, Error, ErrorKind, Store, SyncedFile};

use crate::signals::Deferral;

/// Whether both exist, and lead to the same file or folder.
pub fn is_same_place(first: &Path, second: &Path) -> bool {
    first
        .canonicalize()
        .is_ok_and(|first| second.canonicalize().is_ok_and(|second| first == second))
}

/// Refuses an output that would replace or hide one of `inputs`.
pub fn spare_inputs(
    output: &Path,
    inputs: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<(), Error> {
    // A whole file wins over the shard index beside it.
    let mut index = output.as_os_str().to_owned();
    index.push(".index.json");
    let replaced =
        Vec::from_iter([output, Path::new(&index)].into_iter().filter(|path| path.exists()));
    let is_replaced = |input: &Path| replaced.iter().any(|path| is_same_place(path, input));
    if inputs.into_iter().any(|input| is_replaced(input.as_ref())) {
        let message = "it is one of the inputs, and would be lost; write to another place";
        return Err(Error::invalid(message).in_file(output));
    }
    Ok(())
}

/// The files of `model` that an array of results must not replace. An array that lies in its folder
/// is no part of it, and may be the last run's.
pub fn without_side_arrays(model: &Store) -> impl Iterator<Item = &PathBuf> {
    let is_side_array =
        |path: &Path| model.files().any(|(name, _)| name.ends_with(".npy") && path.ends_with(name));
    model.sources().iter().filter(move |path| !is_side_array(path))
}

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

    /// Where it lies until it is committed.
    pub fn temporary_path(&self) -> &Path {
        self.file.temporary_path()
    }

    /// Replaces the old file, unless a signal has come, and gives what the user should know of that.
    pub fn commit(self) -> Result<Vec<String>, Error> {
        self.deferral.check()?;
        let caveats = self.file.commit().map_err(|error| Error::from(error).in_file(&self.path))?;
        Ok(caveats.iter().map(|caveat| format!("{}: {caveat}", self.path.display())).collect())
    }
}
