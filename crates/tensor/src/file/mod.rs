//! Tensors in an `.sbs` file: gemma.cpp's `toc`, and a manifest of our own for all it cannot say.

mod encode;
mod form;
mod manifest;
mod read;
pub mod toc;
mod write;

pub(crate) use encode::{Encoder, Flat};
pub use write::StoreWriter;
pub(crate) use write::{Sink, check_foreign_blobs};
