//! NumPy's arrays as tensors.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use packmat_console::output::{StagedFile, spare_inputs};
use packmat_formats::safetensors;
use packmat_tensor::{Bytes, DType, Entry, Error, Store};
use pyo3::prelude::*;

use crate::buffers::Lent;
use crate::errors::to_python;
use crate::store::Contents;
use crate::threads::in_pool;
use crate::watching::{note_all, watch};

const NUMPY_TYPES: [(&str, DType); 13] = [
    ("bool", DType::Bool),
    ("uint8", DType::UInt8),
    ("int8", DType::Int8),
    ("uint16", DType::UInt16),
    ("int16", DType::Int16),
    ("uint32", DType::UInt32),
    ("int32", DType::Int32),
    ("uint64", DType::UInt64),
    ("int64", DType::Int64),
    ("float16", DType::F16),
    ("float32", DType::F32),
    ("float64", DType::F64),
    ("complex64", DType::Complex64),
];

pub(crate) fn numpy_name(dtype: DType) -> Option<&'static str> {
    NUMPY_TYPES.iter().find(|(_, known)| *known == dtype).map(|(name, _)| *name)
}

fn dtype_named(name: &str) -> Result<DType, Error> {
    // NumPy lacks this one, but torch and ml_dtypes agree on its name.
    let mut types = NUMPY_TYPES.into_iter().chain([("bfloat16", DType::Bf16)]);
    let (_, dtype) = types.find(|(known, _)| *known == name).ok_or_else(|| {
        Error::unsupported(format!("its type {name} is not a number type that packmat takes"))
    })?;
    Ok(dtype)
}

/// The two classes of Python's `_arrays`.
#[derive(FromPyObject)]
pub(crate) enum Given {
    Array { name: String, dtype: String, shape: Vec<usize>, data: Lent },
    Stored { name: String, entry: Py<crate::entry::Entry> },
}

impl Given {
    fn into_entry(self) -> Result<Entry, Error> {
        match self {
            Self::Array { name, dtype, shape, data } => {
                let dtype = dtype_named(&dtype).map_err(|error| error.in_tensor(&name))?;
                Entry::from_bytes(&name, dtype, shape, Bytes::new(data))
            }
            Self::Stored { name, entry } => Ok(entry.get().stored.clone().renamed(&name)),
        }
    }
}

/// Nothing is copied. The store's sources are those of the models that it holds only a part of.
pub(crate) fn to_store(arrays: Vec<Given>) -> Result<Store, Error> {
    let mut store = Store::default();
    let mut models: Vec<Arc<Contents>> = Vec::new();
    for given in arrays {
        if let Given::Stored { entry, .. } = &given
            && !models.iter().any(|model| Arc::ptr_eq(model, &entry.get().model))
        {
            models.push(Arc::clone(&entry.get().model));
        }
        store.insert(given.into_entry()?)?;
    }
    for model in models.iter().map(|model| &model.stored) {
        let has_all = model.entries().iter().all(|entry| store.get(entry.name()).is_ok());
        if !has_all || model.files().next().is_some() || model.blobs().next().is_some() {
            store.add_sources(model.sources().to_vec());
        }
    }
    Ok(store.with_inputs_first_marked(|_| None))
}

#[pyfunction]
pub(crate) fn write_safetensors(
    path: PathBuf,
    arrays: Vec<Given>,
    metadata: BTreeMap<String, String>,
    watcher: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let mut store = to_store(arrays).map_err(to_python)?;
    *store.metadata_mut() = metadata;
    // In two steps, so that an exception during the first leaves an old file as it was.
    let (file, ()) = watch(watcher, store.value_count(), |progress| {
        let write = || StagedFile::write(&path, |file| safetensors::write(&store, file, progress));
        Ok(in_pool(None, write)??)
    })?;
    note_all(watcher, &watcher.py().detach(|| file.commit()).map_err(to_python)?)
}

#[pyfunction]
pub(crate) fn check_writable(path: PathBuf, inputs: Vec<PathBuf>) -> PyResult<()> {
    spare_inputs(&path, inputs).map_err(to_python)?;
    StagedFile::write(&path, |_| Ok(())).map(drop).map_err(to_python)
}
