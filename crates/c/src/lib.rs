//! packmat's C interface. The comments on its public items become those of `include/packmat.h`.
//!
//! That header states once what every function demands of its pointers. Here, each `unsafe` function of the
//! interface relies on its caller for that, and `arguments` checks all that can be checked.

#![allow(unsafe_code)]
#![allow(clippy::missing_safety_doc, reason = "the header states it once for all functions")]

mod arguments;
pub mod attention;
pub mod engine;
pub mod model;
pub mod operands;
pub mod pack;
pub mod status;
pub mod weights;

use std::ffi::c_char;

/// The library's version, such as "0.2.0".
#[unsafe(no_mangle)]
pub extern "C" fn packmat_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
