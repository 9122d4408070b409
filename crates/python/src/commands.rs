//! The commands. Their options come as flags, so that each is defined and checked in one place.

use std::ffi::OsString;

use clap::Parser;
use packmat_cli::{Arguments, GivenTensors};
use pyo3::prelude::*;

use crate::arrays::{Given, to_store};
use crate::errors::to_python;
use crate::store::Store;
use crate::watching::watch;

#[derive(FromPyObject)]
pub(crate) enum Tensors {
    Model(Py<Store>),
    Arrays(Vec<Given>),
}

#[pyfunction]
pub(crate) fn run(
    arguments: Vec<OsString>,
    tensors: Option<Tensors>,
    watcher: &Bound<'_, PyAny>,
) -> PyResult<String> {
    let mut arguments = Arguments::try_parse_from(arguments).map_err(to_python)?;
    if let Some(tensors) = tensors {
        arguments.give_tensors(match tensors {
            Tensors::Model(model) => GivenTensors::Model(model.get().stored().clone()),
            Tensors::Arrays(arrays) => GivenTensors::Choice(to_store(arrays).map_err(to_python)?),
        });
    }
    // In two steps, so that an exception during the first leaves an old output as it was.
    let mut report = watch(watcher, |host| arguments.run(host))?;
    watch(watcher, |host| Ok(report.commit(host)?))?;
    Ok(report.json)
}

#[pyfunction]
pub(crate) fn run_in_terminal(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| packmat_cli::run_in_terminal(arguments))
}
