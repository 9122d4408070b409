//! A file that is a bare array, perhaps gzipped.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use packmat_tensor::{AtomicFile, Bytes};

use crate::{Error, ErrorKind};

/// The most bytes that a gzipped file may hold, as in Lyra. Larger layers can be stored raw.
const MAX_INFLATED_BYTES: usize = 1 << 27;

/// How a layer's files are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// As they are.
    Raw,
    /// Gzipped, with `.gz` after their names.
    Gzip,
}

pub(super) struct Array {
    path: PathBuf,
    compression: Compression,
}

impl Array {
    pub(super) fn to_write(folder: &Path, name: &str, compression: Compression) -> Self {
        let ending = if compression == Compression::Gzip { ".gz" } else { "" };
        Self { path: folder.join(format!("{name}{ending}")), compression }
    }

    pub(super) fn find(folder: &Path, name: &str) -> Self {
        let [raw, zipped] =
            [Compression::Raw, Compression::Gzip].map(|form| Self::to_write(folder, name, form));
        if !raw.exists() && zipped.exists() { zipped } else { raw }
    }

    pub(super) fn exists(&self) -> bool {
        self.path.exists()
    }

    pub(super) fn remove(&self) -> Result<(), Error> {
        if self.exists() {
            std::fs::remove_file(&self.path).map_err(|error| self.locate(error))
        } else {
            Ok(())
        }
    }

    pub(super) fn locate(&self, error: impl Into<Error>) -> Error {
        error.into().in_file(&self.path)
    }

    pub(super) fn read<T: Pod>(&self) -> Result<Vec<T>, Error> {
        self.read_unlocated().map_err(|error| self.locate(error))
    }

    fn read_unlocated<T: Pod>(&self) -> Result<Vec<T>, Error> {
        let file = Bytes::read(&self.path)?;
        let inflated_len = match file.starts_with(b"\x1F\x8B\x08").then(|| inflated_len(&file)) {
            // Raw numbers can begin like a gzip header.
            Some(Err(_)) if self.compression == Compression::Raw => None,
            measured => measured.transpose()?,
        };
        if let Some(len) = inflated_len {
            Error::check_limit("its inflated size", len, MAX_INFLATED_BYTES)?;
        }
        let len = inflated_len.map_or(file.len(), |len| len as usize);
        if len == 0 {
            return Err(Error::invalid("the file is empty"));
        }
        if len % size_of::<T>() != 0 {
            return Err(ErrorKind::Truncated(format!(
                "{len} bytes are not a whole number of {}-byte values",
                size_of::<T>()
            ))
            .into());
        }
        let mut values = vec![T::zeroed(); len / size_of::<T>()];
        match inflated_len {
            Some(_) => {
                GzDecoder::new(&file[..]).read_exact(bytemuck::cast_slice_mut(&mut values))?
            }
            None => bytemuck::cast_slice_mut(&mut values).copy_from_slice(&file),
        }
        Ok(values)
    }

    /// Writes the rows, and leaves it to the caller to put the file in place.
    pub(super) fn write<T: Pod>(
        &self,
        rows: impl IntoIterator<Item = Vec<T>>,
    ) -> Result<AtomicFile, Error> {
        let write = || -> Result<AtomicFile, Error> {
            let mut file = AtomicFile::create(&self.path)?;
            if self.compression == Compression::Raw {
                rows.into_iter().try_for_each(|row| file.write_all(bytemuck::cast_slice(&row)))?;
                return Ok(file);
            }
            let mut zipped = GzEncoder::new(file, flate2::Compression::default());
            let mut len = 0;
            for row in rows {
                len += size_of_val(&row[..]) as u64;
                Error::check_limit("its inflated size", len, MAX_INFLATED_BYTES)?;
                zipped.write_all(bytemuck::cast_slice(&row))?;
            }
            Ok(zipped.finish()?)
        };
        write().map_err(|error| self.locate(error))
    }
}

/// Inflates into nothing, and stops just past the limit.
fn inflated_len(zipped: &[u8]) -> Result<u64, Error> {
    let mut decoder = GzDecoder::new(zipped);
    let len = io::copy(&mut decoder.by_ref().take(MAX_INFLATED_BYTES as u64 + 1), &mut io::sink())
        .map_err(|error| {
            if error.kind() == io::ErrorKind::UnexpectedEof {
                ErrorKind::Truncated("its gzip stream ends early".into()).into()
            } else {
                Error::invalid(format!("its gzip stream is damaged: {error}"))
            }
        })?;
    if len <= MAX_INFLATED_BYTES as u64 && !decoder.into_inner().is_empty() {
        return Err(Error::invalid("more follows its first gzip member"));
    }
    Ok(len)
}
