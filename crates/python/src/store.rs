//! An open model.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use packmat_console::text::visible;
use packmat_formats::checkpoint;
use packmat_tensor::{self as tensor, Target};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arrays::numpy_name;
use crate::entry::Entry;
use crate::errors::to_python;
use crate::threads::in_pool;
use crate::watching::watch;

#[pyclass(frozen, module = "packmat._native")]
pub(crate) struct Store(Arc<Contents>);

pub(crate) struct Contents {
    stored: tensor::Store,
    /// Made when an FP8 tensor is first read, so that a file with damaged scales still opens.
    with_fp8_decoded: OnceLock<tensor::Store>,
}

impl Contents {
    /// `entry`, or for FP8 weights the values that they have with their scales.
    pub(crate) fn with_real_values<'a>(
        &'a self,
        entry: &'a tensor::Entry,
    ) -> Result<&'a tensor::Entry, tensor::Error> {
        if entry.is_real() || numpy_name(entry.dtype()).is_some() {
            return Ok(entry);
        }
        let decoded = match self.with_fp8_decoded.get() {
            Some(decoded) => decoded,
            None => {
                let decoded = checkpoint::with_fp8_decoded(&self.stored)?.store;
                self.with_fp8_decoded.get_or_init(|| decoded)
            }
        };
        Ok(decoded.get(entry.name()).unwrap_or(entry))
    }
}

impl From<tensor::Store> for Store {
    fn from(stored: tensor::Store) -> Self {
        Self(Arc::new(Contents { stored, with_fp8_decoded: OnceLock::new() }))
    }
}

#[pymethods]
impl Store {
    #[new]
    fn open(path: PathBuf, flags: Vec<OsString>, watcher: &Bound<'_, PyAny>) -> PyResult<Self> {
        watch(watcher, |host| {
            Target::from_env().context("PACKMAT_TARGET")?;
            Ok(in_pool(None, || packmat::open(&path, &flags, host))??.into())
        })
    }

    fn as_transformers_has_it(&self, watcher: &Bound<'_, PyAny>) -> PyResult<Self> {
        watch(watcher, |host| {
            let convert = || {
                let renamed = packmat::in_hugging_face_form(&self.0.stored, host)?;
                checkpoint::with_fp8_decoded(&renamed)
            };
            Ok(host.tell(in_pool(None, convert)??).into())
        })
    }

    fn names(&self) -> Vec<&str> {
        self.0.stored.entries().iter().map(tensor::Entry::name).collect()
    }

    fn entry(&self, name: &str) -> PyResult<Entry> {
        match packmat::find_tensor(&self.0.stored, name) {
            Ok(stored) => Ok(Entry { stored: stored.clone(), model: Arc::clone(&self.0) }),
            Err(error) => Err(PyKeyError::new_err(visible(&error.to_string()))),
        }
    }

    fn metadata(&self) -> &BTreeMap<String, String> {
        self.0.stored.metadata()
    }

    fn files<'py>(&self, py: Python<'py>) -> PyResult<BTreeMap<&str, Bound<'py, PyBytes>>> {
        let mut files = BTreeMap::new();
        for (name, _) in self.0.stored.files() {
            let bytes = self.0.stored.file(name).map_err(to_python)?;
            files.extend(bytes.map(|bytes| (name, PyBytes::new(py, &bytes))));
        }
        Ok(files)
    }
}
