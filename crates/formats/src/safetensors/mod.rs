//! Hugging Face's safetensors: single files, shards and model folders.

mod choice;
mod file;
mod names;
mod read_folder;
mod sets;
mod shards;
mod survey;
mod write_folder;

#[doc(hidden)]
pub use file::write_header;
pub use file::{read, write};
pub(crate) use read_folder::{read_folder, read_index, read_lone_file};
pub(crate) use sets::WeightSet;
#[doc(hidden)]
pub use survey::MAX_SIDE_FILE_BYTES;
pub use write_folder::write_folder;
#[doc(hidden)]
pub use write_folder::{StagedFolder, stage_folder};
