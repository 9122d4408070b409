//! An open model.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use packmat_console::text::visible;
use packmat_files::Interface;
use packmat_formats::{checkpoint, tying};
use packmat_tensor::{self as tensor, Target};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arrays::numpy_name;
use crate::entry::Entry;
use crate::errors::to_python;
use crate::options::Reading;
use crate::threads::in_pool;
use crate::watching::{note_all, watch};

#[pyclass(frozen, module = "packmat._native")]
pub(crate) struct Store(Arc<Contents>);

pub(crate) struct Contents {
    pub(crate) stored: tensor::Store,
    /// An error waits until an FP8 tensor is read, so that a file with damaged scales still opens.
    with_fp8_decoded: Result<tensor::Store, String>,
    /// Those that read its tensors. Without a number, there is one for each core.
    pub(crate) threads: Option<NonZeroUsize>,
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
        Ok(self.with_fp8_decoded()?.get(entry.name()).unwrap_or(entry))
    }

    fn with_fp8_decoded(&self) -> Result<&tensor::Store, tensor::Error> {
        self.with_fp8_decoded.as_ref().map_err(tensor::Error::invalid)
    }
}

impl Store {
    pub(crate) fn stored(&self) -> &tensor::Store {
        &self.0.stored
    }
}

#[pymethods]
impl Store {
    #[new]
    fn open(path: PathBuf, reading: Reading, watcher: &Bound<'_, PyAny>) -> PyResult<Self> {
        Target::from_env().context("PACKMAT_TARGET").map_err(to_python)?;
        let options = reading.into_options()?;
        let open = || {
            let stored = packmat_files::open(&path, &options, Interface::Python)?;
            let with_fp8_decoded =
                checkpoint::with_fp8_decoded(&stored).map_err(|error| error.to_string());
            Ok(Contents { stored, with_fp8_decoded, threads: None })
        };
        let contents = watch(watcher, 0, |_| in_pool(None, open)?)?;
        note_all(watcher, contents.stored.notes())?;
        note_all(watcher, contents.with_fp8_decoded.as_ref().map_or(&[], tensor::Store::notes))?;
        Ok(Self(Arc::new(contents)))
    }

    fn as_transformers_has_it(
        &self,
        threads: NonZeroUsize,
        watcher: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let threads = Some(threads);
        let source = self.0.with_fp8_decoded().map_err(to_python)?;
        let is_decoded = |old: &tensor::Entry| {
            source.get(old.name()).is_ok_and(|new| new.dtype() != old.dtype())
        };
        if self.stored().entries().iter().any(is_decoded) {
            let note = "FP8 weights are decoded into memory; `pack` with a codec avoids that";
            note_all(watcher, &[note.into()])?;
        }
        let convert = || packmat_files::in_hugging_face_form(source);
        let mut stored = watch(watcher, 0, |_| Ok(in_pool(threads, convert)??))?;
        note_all(watcher, stored.notes())?;
        stored.add_sources(self.stored().sources().to_vec());
        let with_fp8_decoded = Ok(stored.clone());
        Ok(Self(Arc::new(Contents { stored, with_fp8_decoded, threads })))
    }

    #[staticmethod]
    fn from_bytes(file: Vec<u8>) -> PyResult<Self> {
        let stored = tensor::Store::from_bytes(tensor::Bytes::new(file)).map_err(to_python)?;
        let with_fp8_decoded = Ok(stored.clone());
        Ok(Self(Arc::new(Contents { stored, with_fp8_decoded, threads: None })))
    }

    fn tensors_of_tied_places(
        &self,
        py: Python<'_>,
        names: Vec<Option<String>>,
    ) -> PyResult<Option<Vec<&str>>> {
        let stored =
            names.iter().map(|name| name.as_ref().map(|name| self.stored().get(name)).transpose());
        let stored = stored.collect::<Result<Vec<_>, _>>().map_err(to_python)?;
        let found = py.detach(|| tying::tensors_of_places(&stored)).map_err(to_python)?;
        Ok(found.map(|entries| entries.into_iter().map(tensor::Entry::name).collect()))
    }

    fn file<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Option<Bound<'py, PyBytes>>> {
        Ok(self.stored().file(name).map_err(to_python)?.map(|bytes| PyBytes::new(py, &bytes)))
    }

    fn names(&self) -> Vec<&str> {
        self.0.stored.entries().iter().map(tensor::Entry::name).collect()
    }

    fn entry(&self, name: &str) -> PyResult<Entry> {
        match packmat_files::find_tensor(&self.0.stored, name, Interface::Python) {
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
            files.extend(self.file(py, name)?.map(|bytes| (name, bytes)));
        }
        Ok(files)
    }
}
