//! Reading a header, field by field.

use bytemuck::Pod;
use packmat_tensor::MAX_METADATA_BYTES;

use crate::{Error, ErrorKind};

pub(in crate::gguf) struct Cursor<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Cursor<'a> {
    pub(in crate::gguf) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    /// Fails unless the header has room for `count` more things of `size` bytes.
    pub(super) fn expect_room(&self, count: u64, size: usize) -> Result<usize, Error> {
        let end = count.saturating_mul(size as u64).saturating_add(self.position as u64);
        if end > self.bytes.len() as u64 {
            let len = self.bytes.len();
            let message = format!("it ends after {len} bytes, but its header needs at least {end}");
            return Err(ErrorKind::Truncated(message).into());
        }
        Error::check_limit("the size of the header", end, MAX_METADATA_BYTES)?;
        Ok(count as usize)
    }

    pub(in crate::gguf) fn take(&mut self, count: u64, size: usize) -> Result<&'a [u8], Error> {
        let start = self.position;
        self.position += self.expect_room(count, size)? * size;
        Ok(&self.bytes[start..self.position])
    }

    pub(in crate::gguf) fn number<T: Pod>(&mut self) -> Result<T, Error> {
        self.take(1, size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// A length and so many bytes, which are meant to be UTF-8.
    pub(super) fn string(&mut self) -> Result<&'a [u8], Error> {
        let len = self.number()?;
        self.take(len, 1)
    }

    /// A string that names something, and so must be exact.
    pub(super) fn name(&mut self) -> Result<&'a str, Error> {
        let bytes = self.string()?;
        Error::check_limit(
            "the length of a name",
            bytes.len() as u64,
            packmat_tensor::MAX_NAME_BYTES,
        )?;
        str::from_utf8(bytes).map_err(|_| {
            Error::invalid(format!("the name {:?} is not UTF-8", String::from_utf8_lossy(bytes)))
        })
    }
}

pub(super) fn put_string(text: &str, out: &mut Vec<u8>) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}
