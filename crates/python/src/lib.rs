//! `packmat._native`, which the Python files beside it wrap. `_native.pyi` describes it.

#![cfg(feature = "extension")]

mod arrays;
mod buffers;
mod commands;
mod entry;
mod errors;
mod linear;
mod openmp;
mod store;
mod threads;
mod watching;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        arrays::{check_writable, write_safetensors},
        commands::{run, run_in_terminal},
        entry::{Entry, Weights},
        errors::Error,
        linear::Linear,
        openmp::find_openmp,
        store::Store,
    };

    #[pymodule_export]
    const MOST_THREADS: u16 = packmat_console::MOST_THREADS;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
