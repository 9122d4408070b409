//! Files that are needed only for a while.

use std::fs::File;
use std::io::Write;
use std::ops::Deref;
use std::path::Path;

use packmat_tensor::{Bytes, Error, bf16};

use crate::Result;

/// A file in `folder` that has no name, so that nothing is left however the process ends.
pub fn scratch_file(folder: &Path) -> Result<File> {
    Ok(tempfile::tempfile_in(folder).map_err(|error| Error::from(error).in_file(folder))?)
}

/// Values that wait in a file, in 16 bits. What is needed of each layer until its turn comes would
/// otherwise fill the memory in a deep model.
pub struct SetAside(Bytes);

impl SetAside {
    /// They take their room in `folder`.
    pub fn new(values: &[f32], folder: &Path) -> Result<Self> {
        let halves = Vec::from_iter(values.iter().copied().map(bf16::from_f32));
        let mut file = scratch_file(folder)?;
        let written = file.write_all(bytemuck::cast_slice(&halves));
        let bytes = written.and_then(|()| Bytes::map_file(&file));
        Ok(Self(bytes.map_err(|error| Error::from(error).in_file(folder))?))
    }
}

impl Deref for SetAside {
    type Target = [bf16];

    fn deref(&self) -> &[bf16] {
        bytemuck::cast_slice(&self.0)
    }
}
