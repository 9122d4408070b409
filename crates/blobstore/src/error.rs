//! What can go wrong with a container.

use crate::{Key, MAX_BLOBS};

/// A container that cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The bytes are something else.
    #[error("not an .sbs file: it does not start with \"SBS\\n\"")]
    NotAContainer,
    /// The end of the file is missing.
    #[error("the file is truncated: it ends after {len} bytes; copy or download it again")]
    Truncated {
        /// The bytes present.
        len: u64,
    },
    /// The header or the directory contradicts itself.
    #[error("the directory is damaged: {0}")]
    Damaged(String),
    /// More than [`MAX_BLOBS`].
    #[error("{0} blobs are more than the limit of {MAX_BLOBS}")]
    TooManyBlobs(u64),
    /// A name cannot be a [`Key`].
    #[error("{0:?} is not a key: keys have 1 to 16 bytes and no NUL")]
    InvalidKey(String),
    /// Two blobs share a key.
    #[error("two blobs have the key {0:?}")]
    DuplicateKey(Key),
    /// gemma.cpp refuses files with an empty blob, so none is written.
    #[error("the blob {0:?} is empty")]
    EmptyBlob(Key),
    /// Bytes came before any key, or the file was finished without a blob.
    #[error("no blob has been started")]
    NoBlob,
}
