#![doc = include_str!("../README.md")]

mod atomic;
mod bytes;
mod error;
mod key;
mod layout;
mod store;
mod writer;

pub use atomic::AtomicFile;
#[doc(hidden)]
pub use atomic::{Caveat, SyncedFile};
pub use bytes::Bytes;
pub use error::Error;
pub use key::Key;
pub use layout::{MAX_BLOBS, Version};
pub use store::BlobStore;
pub use writer::BlobWriter;
