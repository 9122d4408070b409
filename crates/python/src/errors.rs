//! Our errors as Python's exceptions.

use std::io;

use packmat_console::text::visible;
use packmat_tensor::ErrorKind;
use pyo3::PyErr;
use pyo3::exceptions::PyValueError;

pyo3::create_exception!(
    packmat,
    Error,
    PyValueError,
    "A file, an array or an option that packmat cannot work with."
);

/// A failure of the operating system becomes the `OSError` of its kind, and all else an [`Error`].
pub(crate) fn to_python(error: impl Into<anyhow::Error>) -> PyErr {
    let error = error.into();
    let message = visible(&format!("{error:#}"));
    match error.downcast_ref().map(packmat_tensor::Error::kind) {
        Some(ErrorKind::Io(cause)) => io::Error::new(cause.kind(), message).into(),
        _ => Error::new_err(message),
    }
}
