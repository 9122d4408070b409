//! A model's named tensors, wherever they come from, and the ways to see one model as another.

pub(crate) mod average;
mod convert;
#[cfg(feature = "files")]
pub(crate) mod diff;
pub(crate) mod entry;
mod inputs_first;
pub(crate) mod store;
mod stored_bytes;
pub(crate) mod transpose;
pub(crate) mod trellis;
mod unpack;
#[cfg(feature = "files")]
pub(crate) mod verify;
mod views;
pub(crate) mod weight_file;
