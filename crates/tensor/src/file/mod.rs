//! Tensors in an `.sbs` file: gemma.cpp's `toc`, and a manifest of our own for all it cannot say.

#[cfg(feature = "files")]
mod encode;
#[cfg(feature = "files")]
mod form;
mod manifest;
#[cfg(feature = "files")]
mod overhead;
mod read;
pub mod toc;
#[cfg(feature = "files")]
mod write;

#[cfg(feature = "files")]
pub use write::StoreWriter;
#[cfg(feature = "files")]
pub(crate) use {
    encode::{Flat, FlatEncoder, FlatStatistics},
    form::Form,
    overhead::most_overhead,
    write::{Sink, check_foreign_blobs},
};
