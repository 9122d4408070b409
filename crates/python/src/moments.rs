//! The statistics of a matrix's inputs.

use packmat_calibration::Detail;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::buffers::Lent;
use crate::errors::to_python;
use crate::threads::in_pool;

/// It is empty once it is finished.
#[pyclass(module = "packmat._native")]
pub(crate) struct Moments(Option<packmat_calibration::Moments>);

#[pymethods]
impl Moments {
    #[new]
    fn new(cols: usize, diagonal: bool) -> Self {
        Self(Some(packmat_calibration::Moments::new(
            if diagonal { Detail::Diagonal } else { Detail::Full },
            cols,
        )))
    }

    fn add(&mut self, py: Python<'_>, inputs: Lent) -> PyResult<()> {
        let moments = self.0.as_mut().expect("it is not finished");
        let inputs = inputs.values()?;
        py.detach(|| in_pool(None, || moments.add(inputs))).map_err(to_python)?.map_err(to_python)
    }

    fn finish<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyByteArray>> {
        let moments = self.0.take();
        let means = py.detach(|| in_pool(None, || packmat_calibration::Moments::finish(moments)));
        Ok(PyByteArray::new(
            py,
            bytemuck::cast_slice(&means.map_err(to_python)?.map_err(to_python)?),
        ))
    }
}
