#![doc = include_str!("../README.md")]

#[cfg(feature = "files")]
mod atomic;
mod bytes;
mod error;
mod key;
mod layout;
#[cfg(feature = "files")]
mod load;
mod store;
mod writer;

#[cfg(feature = "files")]
pub use atomic::AtomicFile;
#[cfg(feature = "files")]
#[doc(hidden)]
pub use atomic::{Caveat, SyncedFile};
pub use bytes::Bytes;
pub use error::Error;
pub use key::Key;
pub use layout::{MAX_BLOBS, Version};
pub use store::BlobStore;
pub use writer::BlobWriter;
