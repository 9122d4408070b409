//! A tensor of an open model.

use std::path::PathBuf;
use std::sync::Arc;

use packmat_files::Interface;
use packmat_kernels::{Activation, Precision};
use packmat_tensor::{self as tensor, DType, Shape};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arrays::numpy_name;
use crate::buffers::{Memory, Output};
use crate::errors::to_python;
use crate::linear::Linear;
use crate::store::Contents;
use crate::threads::in_pool;

/// The values that are decoded between two looks for Ctrl-C.
const PIECE: usize = 1 << 24;

#[pyclass(frozen, module = "packmat._native")]
pub(crate) struct Entry {
    pub(crate) stored: tensor::Entry,
    pub(crate) model: Arc<Contents>,
}

impl Entry {
    fn real(&self) -> Result<&tensor::Entry, tensor::Error> {
        self.model.with_real_values(&self.stored)
    }

    /// Runs `work` on the real values, without the GIL.
    fn with_real<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&tensor::Entry) -> Result<T, tensor::Error> + Send,
    ) -> PyResult<T> {
        py.detach(|| in_pool(self.model.threads, || work(self.real()?)))
            .map_err(to_python)?
            .map_err(to_python)
    }

    /// The stored type, if NumPy has it and it needs no scale.
    fn plain_type(&self) -> Option<&'static str> {
        numpy_name(self.stored.dtype()).filter(|_| self.stored.scale() == 1.0)
    }
}

#[pymethods]
impl Entry {
    #[getter]
    fn name(&self) -> &str {
        self.stored.name()
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.stored.shape().to_vec()
    }

    #[getter]
    fn codec(&self) -> String {
        self.stored.dtype().to_string()
    }

    #[getter]
    fn stored_bytes(&self) -> usize {
        self.stored.stored_bytes()
    }

    #[getter]
    fn is_transposed(&self) -> bool {
        self.stored.is_transposed()
    }

    #[getter]
    fn bias(&self) -> Option<Vec<f32>> {
        self.stored.bias().map(<[f32]>::to_vec)
    }

    #[getter]
    fn numpy_type(&self) -> &str {
        self.plain_type().unwrap_or("float32")
    }

    #[getter]
    fn sources(&self) -> &[PathBuf] {
        self.model.stored.sources()
    }

    fn to_file<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let file = self.with_real(py, |real| {
            let mut writer = tensor::StoreWriter::new(Vec::new(), &())?;
            writer.add(real)?;
            writer.finish()
        })?;
        Ok(PyBytes::new(py, &file))
    }

    fn verify_checksum(&self, py: Python<'_>) -> PyResult<()> {
        self.with_real(py, |_| self.stored.verify_checksum())
    }

    fn memory(&self) -> Option<Memory> {
        self.plain_type().and(self.stored.stored()).cloned().map(Memory)
    }

    fn strings<'py>(&self, py: Python<'py>) -> PyResult<Option<Vec<Bound<'py, PyBytes>>>> {
        if self.stored.dtype() != DType::String {
            return Ok(None);
        }
        let tensor = self.stored.tensor().map_err(to_python)?;
        let strings = tensor.strings().map_err(to_python)?;
        Ok(Some(strings.map(|bytes| PyBytes::new(py, bytes)).collect()))
    }

    fn decode(&self, py: Python<'_>, mut out: Output) -> PyResult<()> {
        let dtype = if self.plain_type().is_some() { self.stored.dtype() } else { DType::F32 };
        let pieces = out.values::<u8>()?.chunks_mut(dtype.size_of(PIECE));
        for (start, piece) in (0..).step_by(PIECE).zip(pieces) {
            py.check_signals()?;
            self.with_real(py, |real| {
                if real.is_real() || real.dtype() == dtype {
                    real.decoded(dtype)?.read_bytes(start, piece)
                } else {
                    let values = bytemuck::try_cast_slice_mut(piece);
                    real.read_f32(start, values.map_err(tensor::Error::invalid)?)
                }
            })?;
        }
        Ok(())
    }

    fn weights(&self, py: Python<'_>) -> PyResult<Weights> {
        self.with_real(py, packmat_files::Weights::new).map(Weights)
    }
}

#[pyclass(frozen, module = "packmat._native")]
pub(crate) struct Weights(packmat_files::Weights);

#[pymethods]
impl Weights {
    fn unoriented(&self) -> Self {
        Self(self.0.unoriented())
    }

    fn layer(
        &self,
        width: usize,
        untransposed: Option<bool>,
        relu: bool,
        precision: &str,
    ) -> PyResult<Linear> {
        let precision: Precision = precision.parse().map_err(to_python)?;
        let x = Shape::new([width]).map_err(to_python)?;
        let layer =
            self.0.layer("each input", &x, untransposed, Interface::Python).map_err(to_python)?;
        Ok(Linear(layer.activation(relu.then_some(Activation::Relu)).precision(precision)))
    }
}
