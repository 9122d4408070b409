//! Y = X·Wᵀ.

mod linear;
mod staging;
mod view;
mod weights;

use std::ops::Range;

pub use linear::Linear;
use packmat_simd::{Columns, Target};
use packmat_tensor::{BlockSparse, Entry, Matrix};
use staging::Writing;
pub use view::View;
use weights::Weights;

use crate::activation::Activation;
use crate::finish::Finish;
use crate::{Error, Precision, Rows, RowsMut};

/// Y = X·Wᵀ, with an optional bias and activation. It borrows the weights, and costs nothing to
/// build. To keep one in a struct beside its weights, use [`Linear`](crate::Linear).
///
/// ```
/// use packmat_kernels::tensor::{Codec, Entry, Tensor};
/// use packmat_kernels::{Activation, Precision, Product};
///
/// let weights = Entry::new("up", Tensor::encode(Codec::I8, [2, 128], &[0.5; 256])?);
/// let product = Product::of(&weights)?.bias(&[0.0, -100.0]).activation(Activation::Relu);
/// let mut y = [0.0; 2];
/// product.precision(Precision::Int8).apply(&[1.0; 128], &mut y)?;
/// assert_eq!(y.map(f32::round), [64.0, 0.0]);
/// # Ok::<(), packmat_kernels::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    weights: Weights<'a>,
    finish: Finish<'a>,
    precision: Precision,
    target: Target,
    /// The tensor, if its shape is not that of the product.
    viewed: Option<&'a Entry>,
}

impl<'a> Product<'a> {
    /// A product with dense weights in any codec.
    pub fn new(weights: Matrix<'a>) -> Self {
        Self::with(Weights::Dense(weights))
    }

    /// Y = X·W, for dense weights of `[in, out]` in any codec. Its [`shape`](Self::shape) and its
    /// rows are those of the transpose.
    ///
    /// It is always exact. A [`Precision`] gains only on weights of `[out, in]`, which
    /// [`Store::transposed`](packmat_tensor::Store::transposed) makes before they are packed.
    pub fn untransposed(weights: Matrix<'a>) -> Self {
        Self::with(Weights::Untransposed(weights))
    }

    /// A product with a block-sparse layer, and its bias if it has one. It is always exact; for
    /// fixed-point inputs see [`FixedProduct`](crate::FixedProduct).
    pub fn sparse(layer: &'a BlockSparse) -> Self {
        Self::with(Weights::Sparse(layer))
    }

    /// A product with a tensor of a model, dense, trellis-coded, block-sparse or of one of ggml's types.
    /// For a matrix that is [known](Entry::has_inputs_first) to be `[in, out]`, it is the model's own, Y = X·W.
    ///
    /// # Errors
    ///
    /// It fails for tensors that hold no real numbers, and for those of ggml's types that are only
    /// listed and copied. ggml's other types need the feature `gguf`, which is on by default.
    /// Weights of `[in, out]` need a [`Codec`](packmat_tensor::Codec).
    pub fn of(entry: &'a Entry) -> Result<Self, Error> {
        View::Plain.of(entry).map(Self::with)
    }

    /// As [`of`](Self::of), for a tensor that is not simply `[out, in]`.
    ///
    /// # Errors
    ///
    /// It also fails if the tensor's shape does not suit the view. [`View::Untransposed`] needs a
    /// [`Codec`](packmat_tensor::Codec), and [`View::Convolution`] that or one of ggml's types. If
    /// operands then do not fit, the error names the tensor and its real shape.
    pub fn of_view(entry: &'a Entry, view: View) -> Result<Self, Error> {
        let product = Self::with(view.of(entry)?);
        let is_plain = view == View::Plain && entry.shape().len() == 2 && !entry.has_inputs_first();
        Ok(Self { viewed: (!is_plain).then_some(entry), ..product })
    }

    fn with(weights: Weights<'a>) -> Self {
        Self {
            weights,
            finish: Finish { bias: weights.bias(), activation: None },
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

    /// What is applied to each result after the bias. That is quicker than a pass of its own.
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
    /// # Errors
    ///
    /// It fails if there are no such rows, if the bias has the wrong length, and for a block-sparse
    /// layer.
    pub fn slice_rows(self, rows: Range<usize>) -> Result<Self, Error> {
        self.check_bias()?;
        let weights = self.weights.slice_rows(rows.clone())?;
        let finish = Finish { bias: self.finish.bias.map(|bias| &bias[rows]), ..self.finish };
        Ok(Self { weights, finish, ..self })
    }

    /// Decodes the given rows of the weights, one after another, into `out`, as an embedding does.
    ///
    /// # Errors
    ///
    /// It fails if a row does not exist, or if `out` has the wrong length.
    pub fn look_up_rows(&self, rows: &[u32], out: &mut [f32]) -> Result<(), Error> {
        let [all, cols] = self.shape();
        Error::check_length("the output", rows.len().saturating_mul(cols), out.len())?;
        if let Some(row) = rows.iter().find(|&&row| row as usize >= all) {
            let message = format!("row {row} is not among the matrix's {all}");
            return Err(Error::Invalid(message));
        }
        for (&row, out) in rows.iter().zip(out.chunks_mut(cols.max(1))) {
            self.weights.decode_row(self.target, row as usize, out)?;
        }
        Ok(())
    }

    /// The weights' rows and columns: the width of the output and of the input.
    pub fn shape(&self) -> [usize; 2] {
        self.weights.shape()
    }

    /// Multiplies `x`, row-major `[batch, cols]`, and overwrites `y`, `[batch, rows]`.
    ///
    /// # Errors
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
        self.weights.multiply(self.target, self.precision, self.finish, x, y)
    }

    /// As [`apply`](Self::apply), for rows that may lie apart. What lies between those of `y` stays.
    /// Such rows are taken up to 256 at a time, and a [`Precision`] treats each part as a batch.
    ///
    /// # Errors
    ///
    /// It fails unless both have as many rows, and the widths of [`shape`](Self::shape).
    pub fn apply_to_rows(&self, x: Rows<'_>, y: RowsMut<'_>) -> Result<(), Error> {
        self.in_stages(x, y, Writing::Over)
    }

    /// The same, but it adds the finished results to what `y` holds, as a residual connection does.
    ///
    /// # Errors
    ///
    /// It fails as [`apply_to_rows`](Self::apply_to_rows) does.
    pub fn add_to_rows(&self, x: Rows<'_>, y: RowsMut<'_>) -> Result<(), Error> {
        self.in_stages(x, y, Writing::Adding(self.target))
    }

    fn in_stages(&self, x: Rows<'_>, y: RowsMut<'_>, writing: Writing) -> Result<(), Error> {
        self.check_bias()?;
        let multiply = |x: &[f32], y: &mut [f32]| self.apply(x, y);
        staging::apply(self.shape(), multiply, x, y, writing).map_err(|error| self.explain(error))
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
