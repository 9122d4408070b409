#![doc = include_str!("../README.md")]

mod error;
mod field;
mod reader;
mod writer;

pub use error::Error;
pub use field::{Enum, Field, Record, Text, Visitor};
pub use reader::{Message, read};
pub use writer::write;

/// The most elements in a vector.
const MAX_ELEMENTS: usize = 65_536;
/// The most bytes in a string.
const MAX_STRING: usize = 256;
