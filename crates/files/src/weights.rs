//! From any tensor of a file to a product.

use packmat_kernels::{Linear, View};
use packmat_tensor::{DType, Entry, Error, Shape, TensorLayout};

use crate::Interface;

/// A tensor that has been checked, and is in a form that the kernels take.
pub struct Weights(Entry);

impl Weights {
    /// Prepares `entry`.
    ///
    /// # Errors
    ///
    /// It fails if the checksum does not match.
    pub fn new(entry: &Entry) -> Result<Self, Error> {
        entry.verify_checksum()?;
        let has_no_kernel = entry.layout() == TensorLayout::Sparse || entry.dtype() == DType::F64;
        let entry = if has_no_kernel { entry.decoded(DType::F32)? } else { entry.clone() };
        // What is computed on demand is computed now, so that no product needs a pool for that.
        if entry.layout() == TensorLayout::Dense && entry.stored().is_none() {
            entry.tensor()?;
        }
        Ok(Self(entry))
    }

    /// The same as the matrix that is stored, whichever way round its model has it.
    #[must_use]
    pub fn unoriented(&self) -> Self {
        Self(self.0.clone().unoriented())
    }

    /// The layer for inputs of the shape `x`, whose width tells a convolution from a stack.
    /// `untransposed` says whether the model has the matrix as `[in, out]`, if the user has said so.
    ///
    /// # Errors
    ///
    /// It fails if the two do not fit. `input` is what the message then calls the inputs.
    pub fn layer(
        &self,
        input: &str,
        x: &Shape,
        untransposed: Option<bool>,
        interface: Interface,
    ) -> Result<Linear, packmat_kernels::Error> {
        if self.0.has_sides_in_doubt() && untransposed == Some(false) {
            return self.unoriented().layer(input, x, untransposed, interface);
        }
        let untransposed = untransposed == Some(true);
        let shape = self.0.shape();
        let [_, width] = x.rows_and_cols();
        let filter_len = shape.iter().skip(1).product::<usize>();
        let view = match shape[..] {
            _ if untransposed => View::Untransposed,
            [_, _, .., last] if last != width && width == filter_len => View::Convolution,
            _ => View::Plain,
        };
        let [turn, keep] = [true, false].map(|is_on| interface.switch("untransposed", is_on));
        let layer = Linear::of_view(&self.0, view).map_err(|error| match error {
            packmat_kernels::Error::Tensor(error)
                if self.0.has_sides_in_doubt() && !untransposed =>
            {
                error.with_advice(format_args!("add {turn} for [in, out], or {keep}")).into()
            }
            error => error,
        })?;
        let [rows, cols] = layer.product().shape();
        if width == cols && x.len() <= 2 {
            return Ok(layer);
        }
        let hint = match shape.len() {
            2 if width == rows
                && !(untransposed || self.0.is_transposed() || self.0.has_inputs_first()) =>
            {
                format!("; if it is [in, out], add {turn}")
            }
            3.. if filter_len != cols => format!(", or as a convolution [batch, {filter_len}]"),
            _ => String::new(),
        };
        Err(packmat_kernels::Error::Invalid(format!(
            "{input} has the shape {x}, but {:?} is {shape} and needs [batch, {cols}]{hint}",
            self.0.name()
        )))
    }
}
