//! `packmat._native`, which the Python files beside it wrap. `_native.pyi` describes it.

#![cfg(feature = "extension")]

mod arrays;
mod buffers;
mod entry;
mod errors;
mod jobs;
mod linear;
mod moments;
mod openmp;
mod options;
mod store;
mod threads;
mod watching;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        arrays::{check_writable, write_safetensors},
        entry::{Entry, Weights},
        errors::Error,
        jobs::{average, diff, pack, unpack, verify},
        linear::Linear,
        moments::Moments,
        openmp::find_openmp,
        store::Store,
    };

    #[pyo3::pyfunction]
    fn run_in_terminal(py: pyo3::Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| packmat_cli::run_in_terminal(arguments))
    }

    #[pymodule_export]
    const MOST_THREADS: u16 = packmat_console::MOST_THREADS;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
