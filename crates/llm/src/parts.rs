//! The weights that a model is made of, and how they are found in its file.

use std::sync::Arc;

use packmat_formats::text_model;
use packmat_formats::transformer::Config;
use packmat_kernels::{
    Activation, Engine, Linear, Output, Precision, Rows, RowsMut, Target, activation,
};
use packmat_tensor::{Entry, Store};

use crate::{Result, finite};

/// Makes `y` the results of `linear` for the tokens of `x`, in the memory that it has.
pub(crate) fn multiply(linear: &Linear, x: &[f32], y: &mut Vec<f32>) -> Result<()> {
    multiply_each(x, [(linear, y)])
}

/// The same for several layers, in one parallel region.
pub(crate) fn multiply_each<const N: usize>(
    x: &[f32],
    layers: [(&Linear, &mut Vec<f32>); N],
) -> Result<()> {
    let x = Rows::new(x, layers[0].0.product().shape()[1])?;
    let mut outputs = layers.map(|(linear, y)| output(linear, x, y));
    Engine::new().multiply(x, &mut outputs)
}

/// Makes `y` the results of `up`, times those of `gate` after `activation`.
pub(crate) fn multiply_gated(
    [gate, up]: [&Linear; 2],
    activation: Activation,
    x: &[f32],
    y: &mut Vec<f32>,
) -> Result<()> {
    let gate = gate.product().activation(activation);
    let x = Rows::new(x, gate.shape()[1])?;
    Engine::new().multiply(x, &mut [output(up, x, y).gated_by(gate)])
}

fn output<'a>(linear: &'a Linear, x: Rows<'_>, y: &'a mut Vec<f32>) -> Output<'a> {
    let product = linear.product();
    let [[batch, _], [rows, _]] = [x.shape(), product.shape()];
    y.resize(batch * rows, 0.0);
    product.to(RowsMut::new(y, rows).expect("it has whole rows"))
}

pub(crate) struct Norm {
    pub(crate) weights: Vec<f32>,
    pub(crate) epsilon: f32,
}

impl Norm {
    pub(crate) fn apply(&self, x: &mut [f32]) -> Result<()> {
        for row in x.chunks_mut(self.weights.len()) {
            activation::rms_norm(Target::default(), row, &self.weights, self.epsilon)?;
        }
        Ok(())
    }

    /// Makes `out` a normalised copy of `x`.
    pub(crate) fn apply_to_copy(&self, x: &[f32], out: &mut Vec<f32>) -> Result<()> {
        out.clear();
        for row in x.chunks(self.weights.len()) {
            let start = out.len();
            out.extend_from_slice(row);
            self.apply(&mut out[start..])?;
        }
        Ok(())
    }
}

pub(crate) struct Loader<'a> {
    pub(crate) store: &'a Store,
    pub(crate) config: &'a Arc<Config>,
    pub(crate) precision: Precision,
}

impl Loader<'_> {
    pub(crate) fn matrix(&self, weights: &Entry, shape: [usize; 2]) -> Result<Linear> {
        Ok(Linear::new(weights.expect_shape(shape)?)?.precision(self.precision))
    }

    pub(crate) fn linear(&self, name: &str, shape: [usize; 2], has_bias: bool) -> Result<Linear> {
        let linear =
            self.matrix(text_model::tensor(self.store, &format!("{name}.weight"))?, shape)?;
        if !has_bias {
            return Ok(linear);
        }
        linear.bias(self.vector(&format!("{name}.bias"), shape[0])?)
    }

    /// Vectors are small, so one that is not finite is refused at once.
    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let stored = text_model::tensor(self.store, name)?.expect_shape([len])?;
        let values = stored.to_f32()?;
        finite::check(&values, "the model", [stored])?;
        Ok(values)
    }

    pub(crate) fn norm(&self, name: &str, len: usize) -> Result<Norm> {
        let stored = self.vector(&format!("{name}.weight"), len)?;
        // Gemma stores each weight's difference from 1.
        let base = f32::from(self.config.family.is_gemma());
        let weights = stored.iter().map(|weight| weight + base).collect();
        Ok(Norm { weights, epsilon: self.config.epsilon })
    }
}
