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
    if let Some(wrong_usage) = error.downcast_ref::<clap::Error>() {
        return Error::new_err(without_usage(wrong_usage));
    }
    let message = visible(&format!("{error:#}"));
    match error.downcast_ref().map(packmat_tensor::Error::kind) {
        Some(ErrorKind::Io(cause)) => io::Error::new(cause.kind(), message).into(),
        _ => Error::new_err(message),
    }
}

/// After its first paragraph, clap tells how to use a command line.
fn without_usage(error: &clap::Error) -> String {
    let text = error.to_string();
    let paragraph = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    visible(&paragraph.map(str::trim).collect::<Vec<_>>().join(" "))
}
