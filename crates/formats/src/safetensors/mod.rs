//! Hugging Face's safetensors: single files, shards and model folders.

mod file;
mod folder;

pub use file::{read, write};
pub use folder::write_folder;
pub(crate) use folder::{read_folder, read_index};
