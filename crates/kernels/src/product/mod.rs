//! Y = X·Wᵀ: all that a product does around the inner loops of its [family](crate::families).
//!
//! ```text
//! engine     checks a call, and says where its inputs come from         inputs, routing, convolution
//! driver     cuts the batch into parts, and opens a parallel region
//! queue      cuts each product of a part into tasks of some rows
//! task       has the inputs packed, once for all who can share them     packing
//!            has the family multiply them
//! epilogue   checks each tile, and adds the bias, activation and gate   fallback
//!            stores it in the caller's type                             destination
//! ```

mod convolution;
mod destination;
mod driver;
mod engine;
mod epilogue;
mod fallback;
mod inputs;
mod linear;
mod output;
mod packing;
mod queue;
mod routing;
mod task;
mod view;
mod weights;

use std::ops::Range;

pub use convolution::{Channels, Convolution};
pub use engine::{Engine, Workspace};
pub use linear::Linear;
pub use output::Output;
use packmat_simd::Target;
use packmat_tensor::{BlockSparse, Entry, Matrix};
pub use routing::Routing;
pub use view::View;
pub use weights::Weights;

use crate::families::Request;
use crate::rows::check_width;
use crate::{Activation, Error, Float, Precision, Rows, RowsMut};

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
    bias: Option<&'a [f32]>,
    /// The distance between the biases of two experts.
    bias_stride: usize,
    activation: Option<Activation>,
    precision: Precision,
    target: Target,
    /// The tensor, if its shape is not that of the product.
    viewed: Option<&'a Entry>,
}

impl<'a> Product<'a> {
    /// A product with [`Weights`] of any type, or with a [`Matrix`].
    pub fn new(weights: impl Into<Weights<'a>>) -> Self {
        let weights = weights.into();
        Self {
            weights,
            bias: weights.bias(),
            bias_stride: 0,
            activation: None,
            precision: Precision::Exact,
            target: Target::default(),
            viewed: None,
        }
    }

    /// Y = X·W, for dense weights of `[in, out]` in any codec. Its [`shape`](Self::shape) and its
    /// rows are those of the transpose.
    ///
    /// It is always exact. A [`Precision`] gains only on weights of `[out, in]`, which
    /// [`Store::transposed`](packmat_tensor::Store::transposed) makes before they are packed.
    pub fn untransposed(weights: Matrix<'a>) -> Self {
        Self::new(Weights::of_untransposed(weights))
    }

    /// A product with a block-sparse layer, and its bias if it has one. It is always exact; for
    /// fixed-point inputs see [`FixedProduct`](crate::FixedProduct).
    pub fn sparse(layer: &'a BlockSparse) -> Self {
        Self::new(Weights::of_sparse(layer))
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
        View::Plain.of(entry).map(Self::new)
    }

    /// As [`of`](Self::of), for a tensor that is not simply `[out, in]`.
    ///
    /// # Errors
    ///
    /// It also fails if the tensor's shape does not suit the view. [`View::Untransposed`] needs a
    /// [`Codec`](packmat_tensor::Codec), and [`View::Convolution`] that or one of ggml's types. If
    /// operands then do not fit, the error names the tensor and its real shape.
    pub fn of_view(entry: &'a Entry, view: View) -> Result<Self, Error> {
        let product = Self::new(view.of(entry)?);
        let is_plain = view == View::Plain && entry.shape().len() == 2 && !entry.has_inputs_first();
        Ok(Self { viewed: (!is_plain).then_some(entry), ..product })
    }

    /// Adds `bias`, one value for each row of the weights, to each row of the output. It takes
    /// the place of any earlier one, a sparse layer's own included. A stack takes each expert's bias in turn.
    #[must_use]
    pub fn bias(self, bias: &'a [f32]) -> Self {
        Self { bias: Some(bias), bias_stride: self.shape()[0], ..self }
    }

    /// What is applied to each result after the bias. That is quicker than a pass of its own.
    #[must_use]
    pub fn activation(self, activation: impl Into<Option<Activation>>) -> Self {
        Self { activation: activation.into(), ..self }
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

    /// The product with only some rows of the weights, such as the gate of a fused projection. Of a
    /// stack it takes those rows of each expert. A bias that has been set is cut to the same rows.
    ///
    /// # Errors
    ///
    /// It fails if there are no such rows, if the bias has the wrong length, and for a block-sparse
    /// layer.
    pub fn slice_rows(self, rows: Range<usize>) -> Result<Self, Error> {
        self.check_bias()?;
        let weights = self.weights.slice_rows(rows.clone())?;
        let last_expert = (weights.expert_count() - 1) * self.bias_stride;
        let bias = self.bias.map(|bias| &bias[rows.start..last_expert + rows.end]);
        Ok(Self { weights, bias, ..self })
    }

    /// The product with one matrix of a stack, and with its part of the bias.
    ///
    /// # Errors
    ///
    /// It fails if there is no such expert, or if the bias has the wrong length.
    pub fn of_expert(self, expert: usize) -> Result<Self, Error> {
        self.check_bias()?;
        match self.weights.expert_count() {
            count if expert < count => Ok(self.expert(expert)),
            count => Err(Error::Invalid(format!(
                "the stack has {count} experts, and so no expert {expert}"
            ))),
        }
    }

    /// Decodes the given rows of the weights, one after another, into `out`, as an embedding does.
    ///
    /// # Errors
    ///
    /// It fails if a row does not exist, or if `out` has the wrong length.
    pub fn look_up_rows(&self, rows: &[u32], out: &mut [f32]) -> Result<(), Error> {
        self.weights.expect_single()?;
        let [all, cols] = self.shape();
        Error::check_length("the output", rows.len().saturating_mul(cols), out.len())?;
        if let Some(row) = rows.iter().find(|&&row| row as usize >= all) {
            let message = format!("row {row} is not among the matrix's {all}");
            return Err(Error::Invalid(message));
        }
        for (&row, out) in rows.iter().zip(out.chunks_mut(cols.max(1))) {
            self.weights.family().decode(self.target, row as usize..row as usize + 1, out);
        }
        Ok(())
    }

    /// The weights' rows and columns: the width of the output and of the input. For a stack, they are those of each expert.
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
        check_width(rows.max(cols))?;
        let batch = Error::check_batch([rows, cols], x.len(), y.len())
            .map_err(|error| self.explain(error))?;
        let y = RowsMut::fitting(y, [batch, rows], rows);
        self.apply_to_rows(Rows::fitting(x, [batch, cols], cols), y)
    }

    /// As [`apply`](Self::apply), for rows that may lie apart, and in any [`Float`] types. What lies
    /// between those of `y` stays.
    ///
    /// # Errors
    ///
    /// It fails unless both have as many rows, and the widths of [`shape`](Self::shape).
    pub fn apply_to_rows<X: Float, Y: Float>(
        &self,
        x: Rows<'_, X>,
        y: RowsMut<'_, Y>,
    ) -> Result<(), Error> {
        Engine::new().multiply(x, &mut [self.to(y)])
    }

    /// The same, but it adds the finished results to what `y` holds, as a residual connection does.
    ///
    /// # Errors
    ///
    /// It fails as [`apply_to_rows`](Self::apply_to_rows) does.
    pub fn add_to_rows<X: Float, Y: Float>(
        &self,
        x: Rows<'_, X>,
        y: RowsMut<'_, Y>,
    ) -> Result<(), Error> {
        Engine::new().multiply(x, &mut [self.added_to(y)])
    }

    /// One matrix of a stack, which has it. The bias has been checked.
    fn expert(&self, expert: usize) -> Self {
        let [rows, _] = self.shape();
        let bias = self.bias.map(|bias| &bias[expert * self.bias_stride..][..rows]);
        Self { weights: self.weights.expert(expert), bias, ..*self }
    }

    fn request(&self, batch: usize) -> Request {
        Request { target: self.target, precision: self.precision, batch }
    }

    fn explain(&self, error: Error) -> Error {
        let Some(entry) = self.viewed else { return error };
        let message =
            format!("{error}; its shape {} is multiplied as {:?}", entry.shape(), self.shape());
        entry.locate(packmat_tensor::Error::invalid(message)).into()
    }

    fn check_bias(&self) -> Result<(), Error> {
        let Some(bias) = self.bias else { return Ok(()) };
        let last_expert = (self.weights.expert_count() - 1) * self.bias_stride;
        Error::check_length("the bias", last_expert + self.shape()[0], bias.len())
    }
}
