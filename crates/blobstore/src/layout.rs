//! The constants and the header that reader and writer share.

/// The most blobs in a file. gemma.cpp reads up to 16,383.
pub const MAX_BLOBS: usize = 1 << 20;

pub(crate) const MAGIC: &[u8; 4] = b"SBS\n";
pub(crate) const HEADER_BYTES: usize = 16;
/// A key, an offset and a size.
pub(crate) const ENTRY_BYTES: usize = 32;
pub(crate) const BLOB_ALIGN: u64 = 256;
/// gemma.cpp maps only files of whole pages, and this is the largest page it knows.
pub(crate) const FILE_ALIGN: u64 = 65_536;

/// Where a container keeps its directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Version {
    /// Before the blobs.
    V1,
    /// After the blobs, so that they can be written as a stream.
    V2,
}

pub(crate) struct Header {
    pub(crate) blobs: u32,
    pub(crate) file_bytes: u64,
}

impl Header {
    pub(crate) fn parse(bytes: &[u8; HEADER_BYTES]) -> Option<Self> {
        let (blobs, file_bytes) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        Some(Self {
            blobs: u32::from_le_bytes(*blobs),
            file_bytes: u64::from_le_bytes(*file_bytes.first_chunk()?),
        })
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        [&MAGIC[..], &self.blobs.to_le_bytes(), &self.file_bytes.to_le_bytes()].concat()
    }
}
