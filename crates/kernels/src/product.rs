//! Y = X·Wᵀ.

use packmat_simd::{Columns, Target};
use packmat_tensor::{BlockSparse, Entry, Layout, Matrix};

use crate::finish::Finish;
use crate::{Error, Precision, dense, sparse};

/// Y = X·Wᵀ, with an optional bias and ReLU. It borrows the weights, and costs nothing to build.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    weights: Weights<'a>,
    finish: Finish<'a>,
    precision: Precision,
    target: Target,
}

#[derive(Clone, Copy, Debug)]
enum Weights<'a> {
    Dense(Matrix<'a>),
    Sparse(&'a BlockSparse),
}

impl<'a> Product<'a> {
    /// A product with dense weights in any codec.
    pub fn new(weights: Matrix<'a>) -> Self {
        Self::with(Weights::Dense(weights), None)
    }

    /// A product with a block-sparse layer, and its bias if it has one. It is always exact; for
    /// fixed-point inputs see [`FixedProduct`](crate::FixedProduct).
    pub fn sparse(layer: &'a BlockSparse) -> Self {
        Self::with(Weights::Sparse(layer), layer.bias())
    }

    /// A product with a tensor of a model, dense or block-sparse.
    pub fn of(entry: &'a Entry) -> Result<Self, Error> {
        Ok(if entry.layout() == Layout::BlockSparse {
            Self::sparse(entry.block_sparse()?)
        } else {
            Self::new(entry.matrix()?)
        })
    }

    fn with(weights: Weights<'a>, bias: Option<&'a [f32]>) -> Self {
        Self {
            weights,
            finish: Finish { bias, relu: false },
            precision: Precision::Exact,
            target: Target::default(),
        }
    }

    /// Adds `bias`, one value for each row of the weights, to each row of the output. It takes
    /// the place of any earlier one, a sparse layer's own included.
    #[must_use]
    pub fn bias(self, bias: &'a [f32]) -> Self {
        Self { finish: Finish { bias: Some(bias), ..self.finish }, ..self }
    }

    /// Whether negative results become 0, after the bias.
    #[must_use]
    pub fn relu(self, relu: bool) -> Self {
        Self { finish: Finish { relu, ..self.finish }, ..self }
    }

    /// Trades exactness for speed.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Uses another target than the default.
    #[must_use]
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// The weights' rows and columns: the width of the output and of the input.
    pub fn shape(&self) -> [usize; 2] {
        match self.weights {
            Weights::Dense(matrix) => [matrix.rows(), matrix.cols()],
            Weights::Sparse(layer) => [layer.rows(), layer.cols()],
        }
    }

    /// Multiplies `x`, row-major `[batch, cols]`, and overwrites `y`, `[batch, rows]`.
    pub fn apply(&self, x: &[f32], y: &mut [f32]) -> Result<(), Error> {
        let [rows, cols] = self.shape();
        Error::check_length("the bias", rows, self.finish.bias.map_or(rows, <[f32]>::len))?;
        Error::check_batch([rows, cols], x.len(), y.len())?;
        if x.is_empty() || y.is_empty() {
            y.fill(0.0);
            self.finish.apply(0, &mut Columns::new(y, rows));
            return Ok(());
        }
        let Self { weights, finish, precision, target } = *self;
        match weights {
            Weights::Dense(matrix) => {
                dense::Multiply { target, matrix, precision, finish, x, y }.run()
            }
            Weights::Sparse(layer) => sparse::multiply(target, layer, finish, x, y),
        }
        Ok(())
    }
}

/// Decodes the given rows of an embedding table, one after another, into `out`.
pub fn look_up_rows(
    target: Target,
    table: Matrix<'_>,
    rows: &[u32],
    out: &mut [f32],
) -> Result<(), Error> {
    Error::check_length("the output", rows.len().saturating_mul(table.cols()), out.len())?;
    rows.iter().try_for_each(|&row| table.row(row as usize).map(drop))?;
    for (&row, out) in rows.iter().zip(out.chunks_mut(table.cols().max(1))) {
        table.row(row as usize)?.decode(target, out)?;
    }
    Ok(())
}
