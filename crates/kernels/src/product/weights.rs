//! The weights of a product, in each layout. This is the one place that tells the layouts apart.

use std::ops::Range;

#[cfg(feature = "gguf")]
use packmat_codecs::ggml::GgmlMatrix;
use packmat_codecs::trellis::TrellisMatrix;
use packmat_simd::{Core, Target};
use packmat_tensor::{BlockSparse, Entry, Matrix, TensorLayout};

use crate::finish::Finish;
use crate::{Error, Precision, dense, sparse, trellis, untransposed};

#[derive(Clone, Copy, Debug)]
pub(super) enum Weights<'a> {
    Dense(Matrix<'a>),
    /// `[in, out]`.
    Untransposed(Matrix<'a>),
    Sparse(&'a BlockSparse),
    Trellis {
        matrix: TrellisMatrix<'a>,
        first_row: usize,
        rows: usize,
    },
    #[cfg(feature = "gguf")]
    Ggml(GgmlMatrix<'a>),
}

impl<'a> Weights<'a> {
    pub(super) fn of(entry: &'a Entry) -> Result<Self, Error> {
        Ok(match entry.layout() {
            TensorLayout::BlockSparse => Self::Sparse(entry.block_sparse()?),
            TensorLayout::Trellis => {
                let matrix = entry.trellis()?;
                Self::Trellis { matrix, first_row: 0, rows: matrix.geometry().rows }
            }
            _ => match entry.ggml()? {
                None => Self::Dense(entry.matrix()?),
                #[cfg(feature = "gguf")]
                Some(matrix) => Self::Ggml(matrix),
                #[cfg(not(feature = "gguf"))]
                Some(_) => {
                    let message = "ggml's types need the feature `gguf` of packmat-kernels";
                    return Err(entry.locate(packmat_tensor::Error::unsupported(message)).into());
                }
            },
        })
    }

    /// The width of the output and of the input.
    pub(super) fn shape(self) -> [usize; 2] {
        match self {
            Self::Dense(matrix) => [matrix.rows(), matrix.cols()],
            Self::Untransposed(matrix) => [matrix.cols(), matrix.rows()],
            Self::Sparse(layer) => [layer.rows(), layer.cols()],
            Self::Trellis { matrix, rows, .. } => [rows, matrix.geometry().cols],
            #[cfg(feature = "gguf")]
            Self::Ggml(matrix) => matrix.shape(),
        }
    }

    /// The bias that is stored with them.
    pub(super) fn bias(self) -> Option<&'a [f32]> {
        if let Self::Sparse(layer) = self { layer.bias() } else { None }
    }

    pub(super) fn slice_rows(self, rows: Range<usize>) -> Result<Self, Error> {
        let [all, _] = self.shape();
        if rows.start > rows.end || rows.end > all {
            let message = format!("the rows {rows:?} are not among the matrix's {all}");
            return Err(Error::Invalid(message));
        }
        Ok(match self {
            Self::Dense(matrix) => Self::Dense(matrix.slice_rows(rows)?),
            Self::Untransposed(matrix) => {
                let stream = matrix.stream();
                let rest = stream.slice(rows.start.min(stream.len())..stream.len())?;
                let stride = if rows.is_empty() { 0 } else { matrix.stride() };
                Self::Untransposed(Matrix::strided(rest, matrix.rows(), rows.len(), stride)?)
            }
            Self::Sparse(_) => {
                let message = "a block-sparse layer cannot be cut into rows";
                return Err(packmat_tensor::Error::unsupported(message).into());
            }
            Self::Trellis { matrix, first_row, .. } => {
                Self::Trellis { matrix, first_row: first_row + rows.start, rows: rows.len() }
            }
            #[cfg(feature = "gguf")]
            Self::Ggml(matrix) => Self::Ggml(matrix.slice_rows(rows)),
        })
    }

    /// `row` exists, and `out` is as long as it.
    pub(super) fn decode_row(
        self,
        target: Target,
        row: usize,
        out: &mut [f32],
    ) -> Result<(), Error> {
        let cols = out.len();
        match self {
            Self::Dense(matrix) => matrix.row(row)?.decode(target, out)?,
            Self::Untransposed(matrix) => {
                for (col, out) in out.chunks_mut(1).enumerate() {
                    matrix.row(col)?.slice(row..row + 1)?.decode(target, out)?;
                }
            }
            Self::Sparse(layer) => {
                out.fill(0.0);
                layer.row(row).for_each(|(col, weight)| out[col] = weight);
            }
            Self::Trellis { matrix, first_row, .. } => {
                matrix.decode(target, (first_row + row) * cols, out)?
            }
            #[cfg(feature = "gguf")]
            Self::Ggml(matrix) => matrix.decode(target, row * cols, out)?,
        }
        Ok(())
    }

    /// The lengths have been checked, and none is zero.
    pub(super) fn multiply(
        self,
        target: Target,
        precision: Precision,
        finish: Finish<'_>,
        x: &[f32],
        y: &mut [f32],
    ) -> Result<(), Error> {
        match self {
            Self::Dense(matrix) => {
                dense::Multiply { target, matrix, precision, finish, x, y }.run()
            }
            Self::Untransposed(matrix) => {
                untransposed::Multiply { target, matrix, finish }.run(x, y)
            }
            Self::Sparse(layer) => sparse::multiply(target, layer, finish, x, y),
            Self::Trellis { ref matrix, first_row, rows } => {
                let rows = first_row..first_row + rows;
                let core = Core::detect();
                trellis::Multiply { target, core, matrix, rows, precision, finish }.run(x, y)?
            }
            #[cfg(feature = "gguf")]
            Self::Ggml(matrix) => {
                crate::ggml::Multiply { target, matrix, precision, finish }.run(x, y)
            }
        }
        Ok(())
    }
}
