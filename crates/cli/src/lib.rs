//! The `packmat` command as a library, which its program and the Python package both run.
//!
//! It has no public API. From Rust, use `packmat-tensor`, `packmat-formats` and `packmat-kernels`.

mod arguments;
mod commands;
mod host;
mod names;
mod origin;
mod output;
mod precision;
mod report;
mod source;
mod terminal;
mod weights;

#[doc(hidden)]
pub use {
    arguments::{Arguments, GivenTensors},
    host::Host,
    names::get as find_tensor,
    origin::in_hugging_face_form,
    report::Report,
    source::open,
    terminal::run_in_terminal,
    weights::Weights,
};
