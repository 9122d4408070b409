//! Y = X·Wᵀ.

use std::ops::Range;

#[cfg(feature = "gguf")]
use packmat_codecs::ggml::GgmlMatrix;
use packmat_codecs::trellis::TrellisMatrix;
use packmat_simd::{Columns, Core, Target};
use packmat_tensor::{BlockSparse, Entry, Layout, Matrix};

use crate::activation::Activation;
use crate::finish::Finish;
use crate::staging::{self, Writing};
use crate::{Error, Precision, Rows, RowsMut, View, dense, sparse, trellis, untransposed};

/// Y = X·Wᵀ, with an optional bias and activation. It borrows the weights, and costs nothing to
/// build. To keep one in a struct beside its weights, use [`Linear`](crate::Linear).
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    weights: Weights<'a>,
    finish: Finish<'a>,
    precision: Precision,
    target: Target,
    /// The tensor, if its shape is not that of the product.
    viewed: Option<&'a Entry>,
}

#[derive(Clone, Copy, Debug)]
enum Weights<'a> {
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

impl<'a> Product<'a> {
    /// A product with dense weights in any codec.
    pub fn new(weights: Matrix<'a>) -> Self {
        Self::with(Weights::Dense(weights), None)
    }

    /// Y = X·W, for dense weights of `[in, out]` in any codec. Its [`shape`](Self::shape) and its
    /// rows are those of the transpose.
    ///
    /// It is always exact. A [`Precision`] gains only on weights of `[out, in]`, which
    /// [`Store::transposed`](packmat_tensor::Store::transposed) makes before they are packed.
    pub fn untransposed(weights: Matrix<'a>) -> Self {
        Self::with(Weights::Untransposed(weights), None)
    }

    /// A product with a block-sparse layer, and its bias if it has one. It is always exact; for
    /// fixed-point inputs see [`FixedProduct`](crate::FixedProduct).
    pub fn sparse(layer: &'a BlockSparse) -> Self {
        Self::with(Weights::Sparse(layer), layer.bias())
    }

    /// A product with a tensor of a model, dense, block-sparse or trellis-coded.
    ///
    /// It fails for tensors that hold no real numbers, and for those of ggml's types that are only
    /// listed and copied. ggml's other types need the feature `gguf`, which is on by default.
    pub fn of(entry: &'a Entry) -> Result<Self, Error> {
        Ok(match entry.layout() {
            Layout::BlockSparse => Self::sparse(entry.block_sparse()?),
            Layout::Trellis => {
                let matrix = entry.trellis()?;
                Self::with(
                    Weights::Trellis { matrix, first_row: 0, rows: matrix.geometry().rows },
                    None,
                )
            }
            _ => match entry.ggml()? {
                None => Self::new(entry.matrix()?),
                #[cfg(feature = "gguf")]
                Some(matrix) => Self::with(Weights::Ggml(matrix), None),
                #[cfg(not(feature = "gguf"))]
                Some(_) => {
                    let message = "ggml's types need the feature `gguf` of packmat-kernels";
                    return Err(entry.locate(packmat_tensor::Error::unsupported(message)).into());
                }
            },
        })
    }

    /// As [`of`](Self::of), for a tensor that is not simply `[out, in]`.
    ///
    /// It also fails if the tensor's shape does not suit the view. [`View::Untransposed`] needs a
    /// [`Codec`](packmat_tensor::Codec), and [`View::Convolution`] that or one of ggml's types.
    /// If operands then do not fit, the error names the tensor and its real shape.
    pub fn of_view(entry: &'a Entry, view: View) -> Result<Self, Error> {
        let product = Self::through(view, entry)?;
        let is_plain = view == View::Plain && entry.shape().len() == 2;
        Ok(Self { viewed: (!is_plain).then_some(entry), ..product })
    }

    fn through(view: View, entry: &'a Entry) -> Result<Self, Error> {
        let shape = entry.shape();
        let wrong_shape = |needed: &str| {
            let message = format!("its shape is {shape}, which is not {needed}");
            Err(entry.locate(packmat_tensor::Error::invalid(message)).into())
        };
        let plain = Self::of(entry)?;
        let unsupported = |view: &str| {
            let layout = entry.layout();
            let dtype = entry.dtype();
            let message =
                format!("it is {layout} {dtype} of {shape}, which cannot be multiplied as {view}");
            Err(entry.locate(packmat_tensor::Error::unsupported(message)).into())
        };
        match (view, &shape[..]) {
            (View::Plain, _) => Ok(plain),
            (View::Untransposed, [_, _]) => match plain.weights {
                Weights::Dense(matrix) => Ok(Self::untransposed(matrix)),
                _ => unsupported("[in, out]; transpose it before it is packed"),
            },
            (View::Untransposed, _) => wrong_shape("[in, out]"),
            (View::Convolution, [_, _]) => Ok(plain),
            (View::Convolution, &[rows, ref filter @ ..]) if !filter.is_empty() => {
                let cols = filter.iter().product();
                match plain.weights {
                    Weights::Dense(matrix) => {
                        Ok(Self::new(Matrix::new(matrix.stream(), rows, cols)?))
                    }
                    #[cfg(feature = "gguf")]
                    Weights::Ggml(matrix) => {
                        Ok(Self::with(Weights::Ggml(matrix.reshaped([rows, cols])?), None))
                    }
                    _ => unsupported("a convolution"),
                }
            }
            (View::Convolution, _) => wrong_shape("[out, in, k…]"),
            (View::Expert(expert), &[experts, rows, _]) if expert < experts => {
                match plain.weights {
                    Weights::Sparse(_) => unsupported("a stack"),
                    _ => plain.slice_rows(expert * rows..(expert + 1) * rows),
                }
            }
            (View::Expert(expert), _) => {
                wrong_shape(&format!("[experts, out, in] with an expert {expert}"))
            }
        }
    }

    fn with(weights: Weights<'a>, bias: Option<&'a [f32]>) -> Self {
        Self {
            weights,
            finish: Finish { bias, activation: None },
            precision: Precision::Exact,
            target: Target::default(),
            viewed: None,
        }
    }

    /// Adds `bias`, one value for each row of the weights, to each row of the output. It takes
    /// the place of any earlier one, a sparse layer's own included.
    #[must_use]
    pub fn bias(self, bias: &'a [f32]) -> Self {
        Self { finish: Finish { bias: Some(bias), ..self.finish }, ..self }
    }

    /// Whether negative results become 0, after the bias. It takes the place of any other activation.
    #[must_use]
    pub fn relu(self, relu: bool) -> Self {
        self.activation(relu.then_some(Activation::Relu))
    }

    /// What is applied to each result after the bias, while it is still in the cache.
    #[must_use]
    pub fn activation(self, activation: impl Into<Option<Activation>>) -> Self {
        Self { finish: Finish { activation: activation.into(), ..self.finish }, ..self }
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

    /// The product with only some rows of the weights, such as one expert of a stack. A bias that
    /// has been set is cut to the same rows.
    ///
    /// It fails if there are no such rows, if the bias has the wrong length, and for a block-sparse
    /// layer.
    pub fn slice_rows(self, rows: Range<usize>) -> Result<Self, Error> {
        self.check_bias()?;
        let [all, _] = self.shape();
        if rows.start > rows.end || rows.end > all {
            let message = format!("the rows {rows:?} are not among the matrix's {all}");
            return Err(Error::invalid(message));
        }
        let weights = match self.weights {
            Weights::Dense(matrix) => Weights::Dense(matrix.slice_rows(rows.clone())?),
            Weights::Untransposed(matrix) => {
                let stream = matrix.stream();
                let rest = stream.slice(rows.start.min(stream.len())..stream.len())?;
                let stride = if rows.is_empty() { 0 } else { matrix.stride() };
                Weights::Untransposed(Matrix::strided(rest, matrix.rows(), rows.len(), stride)?)
            }
            Weights::Sparse(_) => {
                let message = "a block-sparse layer cannot be cut into rows";
                return Err(packmat_tensor::Error::unsupported(message).into());
            }
            Weights::Trellis { matrix, first_row, .. } => {
                Weights::Trellis { matrix, first_row: first_row + rows.start, rows: rows.len() }
            }
            #[cfg(feature = "gguf")]
            Weights::Ggml(matrix) => Weights::Ggml(matrix.slice_rows(rows.clone())),
        };
        let finish = Finish { bias: self.finish.bias.map(|bias| &bias[rows]), ..self.finish };
        Ok(Self { weights, finish, ..self })
    }

    /// Decodes the given rows of the weights, one after another, into `out`. Unlike the function
    /// [`look_up_rows`], this serves an embedding in any layout.
    ///
    /// It fails if a row does not exist, or if `out` has the wrong length.
    pub fn look_up_rows(&self, rows: &[u32], out: &mut [f32]) -> Result<(), Error> {
        let [all, cols] = self.shape();
        Error::check_length("the output", rows.len().saturating_mul(cols), out.len())?;
        if let Some(row) = rows.iter().find(|&&row| row as usize >= all) {
            let message = format!("row {row} is not among the matrix's {all}");
            return Err(Error::invalid(message));
        }
        for (&row, out) in rows.iter().zip(out.chunks_mut(cols.max(1))) {
            let row = row as usize;
            match self.weights {
                Weights::Dense(matrix) => matrix.row(row)?.decode(self.target, out)?,
                Weights::Untransposed(matrix) => {
                    for (col, out) in out.chunks_mut(1).enumerate() {
                        matrix.row(col)?.slice(row..row + 1)?.decode(self.target, out)?;
                    }
                }
                Weights::Sparse(layer) => {
                    out.fill(0.0);
                    layer.row(row).for_each(|(col, weight)| out[col] = weight);
                }
                Weights::Trellis { matrix, first_row, .. } => {
                    matrix.decode(self.target, (first_row + row) * cols, out)?
                }
                #[cfg(feature = "gguf")]
                Weights::Ggml(matrix) => matrix.decode(self.target, row * cols, out)?,
            }
        }
        Ok(())
    }

    /// The weights' rows and columns: the width of the output and of the input.
    pub fn shape(&self) -> [usize; 2] {
        match self.weights {
            Weights::Dense(matrix) => [matrix.rows(), matrix.cols()],
            Weights::Untransposed(matrix) => [matrix.cols(), matrix.rows()],
            Weights::Sparse(layer) => [layer.rows(), layer.cols()],
            Weights::Trellis { matrix, rows, .. } => [rows, matrix.geometry().cols],
            #[cfg(feature = "gguf")]
            Weights::Ggml(matrix) => matrix.shape(),
        }
    }

    /// Multiplies `x`, row-major `[batch, cols]`, and overwrites `y`, `[batch, rows]`.
    ///
    /// It fails if those or the bias have other lengths.
    pub fn apply(&self, x: &[f32], y: &mut [f32]) -> Result<(), Error> {
        let [rows, cols] = self.shape();
        self.check_bias()?;
        Error::check_batch([rows, cols], x.len(), y.len()).map_err(|error| self.explain(error))?;
        if x.is_empty() || y.is_empty() {
            y.fill(0.0);
            self.finish.apply(self.target, Columns::new(y, rows));
            return Ok(());
        }
        let Self { weights, finish, precision, target, .. } = *self;
        match weights {
            Weights::Dense(matrix) => {
                dense::Multiply { target, matrix, precision, finish, x, y }.run()
            }
            Weights::Untransposed(matrix) => {
                untransposed::Multiply { target, matrix, finish }.run(x, y)
            }
            Weights::Sparse(layer) => sparse::multiply(target, layer, finish, x, y),
            Weights::Trellis { ref matrix, first_row, rows } => {
                let rows = first_row..first_row + rows;
                let core = Core::detect();
                trellis::Multiply { target, core, matrix, rows, precision, finish }.run(x, y)?
            }
            #[cfg(feature = "gguf")]
            Weights::Ggml(matrix) => {
                crate::ggml::Multiply { target, matrix, precision, finish }.run(x, y)
            }
        }
        Ok(())
    }

    /// As [`apply`](Self::apply), for rows that may lie apart. What lies between those of `y` stays.
    /// Such rows are taken up to 256 at a time, and a [`Precision`] treats each part as a batch.
    ///
    /// It fails unless both have as many rows, and the widths of [`shape`](Self::shape).
    pub fn apply_to_rows(&self, x: Rows<'_>, y: RowsMut<'_>) -> Result<(), Error> {
        self.check_bias()?;
        staging::apply(self, x, y, Writing::Over).map_err(|error| self.explain(error))
    }

    /// The same, but it adds the finished results to what `y` holds, as a residual connection does.
    pub fn add_to_rows(&self, x: Rows<'_>, y: RowsMut<'_>) -> Result<(), Error> {
        self.check_bias()?;
        staging::apply(self, x, y, Writing::Adding(self.target))
            .map_err(|error| self.explain(error))
    }

    fn explain(&self, error: Error) -> Error {
        let Some(entry) = self.viewed else { return error };
        let message =
            format!("{error}; its shape {} is multiplied as {:?}", entry.shape(), self.shape());
        entry.locate(packmat_tensor::Error::invalid(message)).into()
    }

    fn check_bias(&self) -> Result<(), Error> {
        let [rows, _] = self.shape();
        Error::check_length("the bias", rows, self.finish.bias.map_or(rows, <[f32]>::len))
    }
}

/// Decodes the given rows of an embedding table, one after another, into `out`.
pub fn look_up_rows(
    target: Target,
    table: Matrix<'_>,
    rows: &[u32],
    out: &mut [f32],
) -> Result<(), Error> {
    Product::new(table).target(target).look_up_rows(rows, out)
}
