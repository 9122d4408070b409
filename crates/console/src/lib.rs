#![doc = include_str!("../README.md")]

#[doc(hidden)]
pub mod output;
#[doc(hidden)]
pub mod signals;
#[doc(hidden)]
pub mod text;
