//! Products and look-ups, from one array into another.

use std::num::{NonZeroU16, NonZeroUsize};

use packmat_kernels::{Engine, Product, Rows, RowsMut, on_this_thread};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

use crate::buffers::{Lent, Output};
use crate::errors::to_python;
use crate::openmp;
use crate::threads::in_pool;

/// Fewer multiply-adds than this take less time than waking a pool does.
const LEAST_FOR_A_POOL: usize = 1 << 22;
/// The multiply-adds between two looks for Ctrl-C, which take about a second on one core.
const PIECE: usize = 1 << 35;
/// A smaller batch would make the product slower.
const LEAST_ROWS_IN_A_PIECE: usize = 256;

#[pyclass(frozen, module = "packmat._native")]
pub(crate) struct Linear(pub(crate) packmat_kernels::Linear);

#[pymethods]
impl Linear {
    #[getter]
    fn outputs(&self) -> usize {
        self.0.product().shape()[0]
    }

    fn apply(
        &self,
        py: Python<'_>,
        x: Lent,
        bias: Option<Lent>,
        mut y: Output,
        threads: Option<NonZeroU16>,
        in_openmp: bool,
    ) -> PyResult<()> {
        let mut product = self.0.product();
        if let Some(bias) = &bias {
            product = product.bias(bias.values()?);
        }
        let threads = Threads { count: threads.map(NonZeroUsize::from), in_openmp };
        let mut x: &[f32] = x.values()?;
        let mut y: &mut [f32] = y.values()?;

        let [rows, cols] = product.shape();
        let batch = (PIECE / (rows * cols).max(1)).max(LEAST_ROWS_IN_A_PIECE);
        while x.len() > batch * cols && y.len() > batch * rows {
            let (inputs, outputs);
            (inputs, x) = x.split_at(batch * cols);
            (outputs, y) = y.split_at_mut(batch * rows);
            py.detach(|| threads.multiply(&product, inputs, outputs)).map_err(to_python)?;
            py.check_signals()?;
        }
        py.detach(|| threads.multiply(&product, x, y)).map_err(to_python)
    }

    fn look_up_rows(&self, py: Python<'_>, indices: Lent, mut out: Output) -> PyResult<()> {
        let product = self.0.product();
        let [rows, _] = product.shape();
        let to_row = |&index: &i64| {
            u32::try_from(index).ok().filter(|&row| (row as usize) < rows).ok_or_else(|| {
                let name = self.0.weights().name();
                PyIndexError::new_err(format!("row {index} is not among the {rows} of {name:?}"))
            })
        };
        let wanted = indices.values()?.iter().map(to_row).collect::<PyResult<Vec<_>>>()?;
        let out = out.values()?;
        py.detach(|| product.look_up_rows(&wanted, out)).map_err(to_python)
    }
}

struct Threads {
    /// Without one, there is a thread for each core.
    count: Option<NonZeroUsize>,
    in_openmp: bool,
}

impl Threads {
    fn multiply(&self, product: &Product<'_>, x: &[f32], y: &mut [f32]) -> anyhow::Result<()> {
        let [rows, cols] = product.shape();
        let is_small = x.len().saturating_mul(rows) < LEAST_FOR_A_POOL;
        let team =
            self.count.filter(|_| self.in_openmp && !x.is_empty()).and_then(openmp::Team::of);
        let apply = || product.apply(x, y);
        match team.filter(|_| rows > 0) {
            Some(team) => {
                let output = product.to(RowsMut::new(y, rows)?);
                Engine::new().threads(&team).multiply(Rows::new(x, cols)?, &mut [output])?;
            }
            None if is_small || self.count == Some(NonZeroUsize::MIN) => on_this_thread(apply)?,
            None => in_pool(self.count, apply)??,
        }
        Ok(())
    }
}
