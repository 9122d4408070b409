#![doc = include_str!("../README.md")]

#[doc(hidden)]
pub mod output;
#[doc(hidden)]
pub mod signals;
#[doc(hidden)]
pub mod text;

/// The most that `--threads` takes.
#[doc(hidden)]
pub const MOST_THREADS: u16 = 1024;
