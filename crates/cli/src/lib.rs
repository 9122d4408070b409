//! The `packmat` command, which its own program and the Python package both start.
//!
//! It has no public API. From Rust, use `packmat-files`.

mod arguments;
mod commands;
mod precision;
mod reading;
mod report;
mod terminal;

#[doc(hidden)]
pub use terminal::run_in_terminal;
