//! A product, with the place for its results.

use std::ops::Range;

use super::destination::{Destination, Writing};
use crate::{Error, Float, Product, RowsMut};

/// What an [`Engine`](crate::Engine) is to compute, and where to. [`Product::to`] and
/// [`Product::added_to`] make one.
#[derive(Debug)]
pub struct Output<'a> {
    pub(super) factors: Factors<'a>,
    pub(super) destination: Destination<'a>,
}

/// The one or two products that a result is made of.
#[derive(Clone, Copy, Debug)]
pub(super) struct Factors<'a> {
    pub(super) product: Product<'a>,
    pub(super) gate: Option<Product<'a>>,
}

impl<'a> Product<'a> {
    /// This product, with its results to be written over `y`.
    pub fn to<T: Float>(self, y: RowsMut<'a, T>) -> Output<'a> {
        Output::new(self, Destination::new(y, Writing::Over))
    }

    /// This product, with its results to be added to `y`. They are rounded to its type only after that.
    pub fn added_to<T: Float>(self, y: RowsMut<'a, T>) -> Output<'a> {
        Output::new(self, Destination::new(y, Writing::Adding))
    }
}

impl<'a> Output<'a> {
    fn new(product: Product<'a>, destination: Destination<'a>) -> Self {
        Self { factors: Factors { product, gate: None }, destination }
    }

    /// Multiplies each result by that of `gate`, after the bias and the activation of both. With
    /// [`Silu`](crate::Activation::Silu) as the gate's activation that is SwiGLU. The gate's results stay
    /// in the cache, and are never stored.
    #[must_use]
    pub fn gated_by(self, gate: Product<'a>) -> Self {
        Self { factors: Factors { gate: Some(gate), ..self.factors }, ..self }
    }
}

impl<'a> Factors<'a> {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Product<'a>> {
        self.gate.iter().chain([&self.product])
    }

    pub(super) fn rows(&self) -> usize {
        self.product.shape()[0]
    }

    pub(super) fn expert(&self, expert: usize) -> Self {
        let gate = self.gate.as_ref().map(|gate| gate.expert(expert));
        Self { product: self.product.expert(expert), gate }
    }

    /// How many of `batch` inputs all of them can take first.
    pub(super) fn part_len(&self, batch: usize) -> usize {
        let of = |product: &Product<'_>| product.weights.family().part_len(product.request(batch));
        self.iter().map(of).fold(batch, usize::min)
    }

    pub(super) fn cost(&self, batch: usize, rows: Range<usize>) -> usize {
        let of = |product: &Product<'_>| {
            product.weights.family().cost(product.request(batch), rows.clone())
        };
        self.iter().map(of).fold(0, usize::saturating_add)
    }

    /// Fails unless the biases fit their weights, and the gate fits the product.
    pub(super) fn check(&self) -> Result<(), Error> {
        self.iter().try_for_each(Product::check_bias)?;
        let Some(gate) = &self.gate else { return Ok(()) };
        Error::check_shape("the gate", self.product.shape(), gate.shape())?;
        match [gate, &self.product].map(|product| product.weights.expert_count()) {
            [of_gate, others] if of_gate != others => Err(Error::Invalid(format!(
                "the gate has {of_gate} experts, but what it gates has {others}"
            ))),
            _ => Ok(()),
        }
    }
}
