//! Reading a container.

use std::collections::HashMap;

use crate::layout::{BLOB_ALIGN, ENTRY_BYTES, HEADER_BYTES, Header, MAGIC};
use crate::{Bytes, Error, Key, MAX_BLOBS, Version};

/// A container whose directory has been checked.
#[derive(Clone, Debug)]
pub struct BlobStore {
    version: Version,
    blobs: Vec<(Key, Bytes)>,
    positions: HashMap<Key, usize>,
}

impl BlobStore {
    /// Checks the header and the directory, and touches no blob. Bytes at an address that is not
    /// a multiple of 8 are copied first, so that blobs can be viewed as numbers.
    ///
    /// # Errors
    ///
    /// It fails if the bytes are no container, or one that is truncated, damaged or has too many
    /// blobs.
    pub fn new(file: Bytes) -> Result<Self, Error> {
        let file = file.aligned()?;
        let (version, count) = read_header(&file)?;
        let directory_bytes = ENTRY_BYTES * count;
        let (directory_at, mut next, end) = match version {
            Version::V1 => (HEADER_BYTES, HEADER_BYTES + directory_bytes, file.len()),
            Version::V2 => {
                let at = file.len().saturating_sub(HEADER_BYTES + directory_bytes);
                (at, HEADER_BYTES, at)
            }
        };
        if next > end {
            return Err(Error::Damaged(format!(
                "{count} blobs cannot be listed in {} bytes",
                file.len()
            )));
        }
        let (keys, ranges) = file[directory_at..][..directory_bytes].split_at(directory_bytes / 2);

        let mut store = Self {
            version,
            blobs: Vec::with_capacity(count),
            positions: HashMap::with_capacity(count),
        };
        for (key, range) in keys.chunks(16).zip(ranges.as_chunks().0) {
            let key = Key::from_padded(key).map_err(|error| Error::Damaged(error.to_string()))?;
            let range = u128::from_le_bytes(*range);
            let offset = range as u64;
            let size = (range >> 64) as u64;
            let expected = (next as u64).next_multiple_of(BLOB_ALIGN);
            if offset != expected {
                return Err(Error::Damaged(format!(
                    "blob {key:?} starts at byte {offset}, not {expected}"
                )));
            }
            let inside = offset.checked_add(size).filter(|&blob_end| blob_end <= end as u64);
            let Some(blob) =
                inside.and_then(|blob_end| file.slice(offset as usize..blob_end as usize))
            else {
                return Err(Error::Damaged(format!(
                    "blob {key:?} of {size} bytes runs past byte {end}"
                )));
            };
            next = (offset + size) as usize;
            if store.positions.insert(key, store.blobs.len()).is_some() {
                return Err(Error::DuplicateKey(key));
            }
            store.blobs.push((key, blob));
        }
        Ok(store)
    }

    /// The container's version.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The blob with this key.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Option<Bytes> {
        let position = self.positions.get(&Key::new(key).ok()?)?;
        Some(self.blobs[*position].1.clone())
    }

    /// Every blob, in the file's order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Key, &Bytes)> {
        self.blobs.iter().map(|(key, blob)| (*key, blob))
    }
}

fn read_header(file: &[u8]) -> Result<(Version, usize), Error> {
    let len = file.len() as u64;
    if !file.starts_with(MAGIC) && !MAGIC.starts_with(file) {
        return Err(Error::NotAContainer);
    }
    let parse = |bytes: Option<_>| bytes.and_then(Header::parse).ok_or(Error::Truncated { len });
    let (version, header) = match parse(file.first_chunk())? {
        Header { blobs: 0, .. } => (Version::V2, parse(file.last_chunk())?),
        header => (Version::V1, header),
    };
    if header.blobs as usize > MAX_BLOBS {
        return Err(Error::TooManyBlobs(header.blobs.into()));
    }
    if header.file_bytes > len {
        return Err(Error::Truncated { len });
    }
    if header.file_bytes < len {
        return Err(Error::Damaged(format!(
            "the header says {} bytes, but the file has {len}",
            header.file_bytes
        )));
    }
    Ok((version, header.blobs as usize))
}
