//! The commands. Their options come as flags, so that each is defined and checked in one place.

use std::ffi::OsString;

use clap::Parser;
use packmat::Arguments;
use pyo3::prelude::*;

use crate::arrays::{Array, to_store};
use crate::errors::to_python;
use crate::watching::watch;

#[pyfunction]
pub(crate) fn run(
    arguments: Vec<OsString>,
    arrays: Option<Vec<Array>>,
    watcher: &Bound<'_, PyAny>,
) -> PyResult<String> {
    let mut arguments = Arguments::try_parse_from(arguments).map_err(to_python)?;
    if let Some(arrays) = arrays {
        arguments.give_tensors(to_store(arrays).map_err(to_python)?);
    }
    // In two steps, so that an exception during the first leaves an old output as it was.
    let mut report = watch(watcher, |host| arguments.run(host))?;
    watch(watcher, |host| Ok(report.commit(host)?))?;
    Ok(report.json)
}

#[pyfunction]
pub(crate) fn run_in_terminal(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| packmat::run_in_terminal(arguments))
}
