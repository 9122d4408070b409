//! Writing a container as a stream.

use std::collections::HashSet;
use std::io::{self, Read, Write};

use crate::layout::{BLOB_ALIGN, ENTRY_BYTES, FILE_ALIGN, HEADER_BYTES, Header};
use crate::{Error, Key, MAX_BLOBS};

/// Writes a V2 container, blob after blob, without seeking or holding any blob in memory.
#[derive(Debug)]
pub struct BlobWriter<W> {
    out: W,
    position: u64,
    /// Each blob's key, offset and size.
    directory: Vec<(Key, u64, u64)>,
    keys: HashSet<Key>,
}

impl<W: Write> BlobWriter<W> {
    /// Starts a container. Give it an [`AtomicFile`](crate::AtomicFile) to write a file.
    ///
    /// # Errors
    ///
    /// It fails if writing does.
    pub fn new(mut out: W) -> Result<Self, Error> {
        out.write_all(&Header { blobs: 0, file_bytes: FILE_ALIGN }.to_bytes())?;
        Ok(Self { out, position: HEADER_BYTES as u64, directory: Vec::new(), keys: HashSet::new() })
    }

    /// Writes a whole blob.
    ///
    /// # Errors
    ///
    /// It fails if `bytes` is empty, and as [`start`](Self::start) does.
    pub fn add(&mut self, key: Key, bytes: &[u8]) -> Result<(), Error> {
        if bytes.is_empty() {
            return Err(Error::EmptyBlob(key));
        }
        self.start(key)?;
        self.append(bytes)
    }

    /// Starts a blob that [`append`](Self::append) then fills.
    ///
    /// # Errors
    ///
    /// It fails if the key is taken, if the blob before is empty, if there are too many, and if
    /// writing fails.
    pub fn start(&mut self, key: Key) -> Result<(), Error> {
        if self.directory.len() == MAX_BLOBS {
            return Err(Error::TooManyBlobs(MAX_BLOBS as u64 + 1));
        }
        self.end_blob()?;
        if !self.keys.insert(key) {
            return Err(Error::DuplicateKey(key));
        }
        self.directory.push((key, self.position, 0));
        Ok(())
    }

    /// Adds to the blob that was started last.
    ///
    /// # Errors
    ///
    /// It fails if none was started, and if writing fails.
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let (_, _, size) = self.directory.last_mut().ok_or(Error::NoBlob)?;
        self.out.write_all(bytes)?;
        *size += bytes.len() as u64;
        self.position += bytes.len() as u64;
        Ok(())
    }

    /// The destination.
    #[doc(hidden)]
    pub fn get_ref(&self) -> &W {
        &self.out
    }

    /// Writes the directory and gives back the destination.
    ///
    /// # Errors
    ///
    /// It fails if there is no blob, if the last is empty, and if writing fails.
    pub fn finish(mut self) -> Result<W, Error> {
        if self.directory.is_empty() {
            return Err(Error::NoBlob);
        }
        self.end_blob()?;
        let trailer = (HEADER_BYTES + ENTRY_BYTES * self.directory.len()) as u64;
        let file_bytes = (self.position + trailer).next_multiple_of(FILE_ALIGN);
        self.pad_to(file_bytes - trailer)?;

        let mut bytes: Vec<u8> = self.directory.iter().flat_map(|(key, ..)| key.0).collect();
        for (_, offset, size) in &self.directory {
            bytes.extend(offset.to_le_bytes());
            bytes.extend(size.to_le_bytes());
        }
        bytes.extend(Header { blobs: self.directory.len() as u32, file_bytes }.to_bytes());
        self.out.write_all(&bytes)?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn end_blob(&mut self) -> Result<(), Error> {
        if let Some(&(key, _, 0)) = self.directory.last() {
            return Err(Error::EmptyBlob(key));
        }
        Ok(self.pad_to(self.position.next_multiple_of(BLOB_ALIGN))?)
    }

    fn pad_to(&mut self, position: u64) -> io::Result<()> {
        io::copy(&mut io::repeat(0).take(position - self.position), &mut self.out)?;
        self.position = position;
        Ok(())
    }
}
