//! Keeping encoded tensors on the disk until their turn in the file comes.
//!
//! They are encoded in the order in which they run, and a file has them in the order of its source.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use packmat_tensor::{Bytes, EncodedTensor, Error};

use crate::{Result, scratch_file};

/// The tensors so far.
pub struct Spool {
    folder: PathBuf,
    file: File,
    /// Each without its bytes, and with their place in the file.
    tensors: Vec<(EncodedTensor, Range<usize>)>,
}

impl Spool {
    /// It takes its room in `folder`.
    pub fn new(folder: &Path) -> Result<Self> {
        Ok(Self { folder: folder.into(), file: scratch_file(folder)?, tensors: Vec::new() })
    }

    /// Moves a tensor's bytes to the disk.
    pub fn push(&mut self, mut tensor: EncodedTensor) -> Result<()> {
        let bytes = std::mem::replace(&mut tensor.bytes, Bytes::new([]));
        self.file.write_all(&bytes).map_err(|error| self.locate(error))?;
        let start = self.tensors.last().map_or(0, |(_, place)| place.end);
        self.tensors.push((tensor, start..start + bytes.len()));
        Ok(())
    }

    /// All of them, with their bytes mapped.
    pub fn finish(self) -> Result<Vec<EncodedTensor>> {
        let bytes = Bytes::map_file(&self.file).map_err(|error| self.locate(error))?;
        let restored = |(mut tensor, place): (EncodedTensor, Range<usize>)| {
            tensor.bytes = bytes.slice(place).expect("it has been written");
            tensor
        };
        Ok(self.tensors.into_iter().map(restored).collect())
    }

    fn locate(&self, error: io::Error) -> Error {
        Error::from(error).in_file(&self.folder)
    }
}
