//! The file itself: typed metadata, a list of tensors, and their bytes. It knows no model.

mod cursor;
mod metadata;
mod origins;
mod read;
mod split;
mod types;
mod value;
mod write;

pub(super) use cursor::Cursor;
pub use metadata::Metadata;
pub use read::read;
pub(crate) use split::open;
pub(super) use types::has_type;
pub use value::{Array, Value};
pub use write::{pack, plan, write};

const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;
const ALIGNMENT_KEY: &str = "general.alignment";
/// What a file without that key has. llama.cpp takes no less.
const USUAL_ALIGNMENT: usize = 32;
/// The keys that start so tie the parts of a split model together.
const SPLIT_PREFIX: &str = "split.";
