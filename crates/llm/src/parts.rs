//! The weights that a model is made of, and how they are found in its file.

use std::ops::Range;
use std::sync::Arc;

use packmat_formats::text_model;
use packmat_formats::transformer::{Config, Module, Place, Stack};
use packmat_kernels::{
    Engine, Linear, Output, Precision, Product, Rows, RowsMut, Target, View, activation,
};
use packmat_tensor::{Entry, Store};

use crate::{Result, finite};

/// A matrix of the model, or one projection of all the experts of a layer.
pub(crate) struct Matrix {
    linear: Linear,
    /// Its part of a tensor that it shares with another.
    rows: Option<Range<usize>>,
    /// What its statistics are called.
    pub(crate) name: String,
    pub(crate) tensors: Vec<Entry>,
    pub(crate) is_stack: bool,
    pub(crate) precision: Precision,
}

impl Matrix {
    pub(crate) fn product(&self) -> Product<'_> {
        let whole = self.linear.product().precision(self.precision);
        self.rows
            .clone()
            .map_or(whole, |rows| whole.slice_rows(rows).expect("its shape has been checked"))
    }

    /// The rows that its tensor has for each expert.
    pub(crate) fn stored_rows(&self) -> usize {
        self.linear.product().shape()[0]
    }
}

/// Makes `y` the results of `product` for the tokens of `x`, in the memory that it has.
pub(crate) fn multiply(product: Product<'_>, x: &[f32], y: &mut Vec<f32>) -> Result<()> {
    multiply_each(x, [(product, y)])
}

/// The same for several products, in one parallel region.
pub(crate) fn multiply_each<const N: usize>(
    x: &[f32],
    products: [(Product<'_>, &mut Vec<f32>); N],
) -> Result<()> {
    let x = Rows::new(x, products[0].0.shape()[1])?;
    let mut outputs = products.map(|(product, y)| output(product, x.shape()[0], y));
    Engine::new().multiply(x, &mut outputs)
}

/// Gives `y` room for `batch` results of `product`.
pub(crate) fn output<'a>(product: Product<'a>, batch: usize, y: &'a mut Vec<f32>) -> Output<'a> {
    let [rows, _] = product.shape();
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
    pub(crate) fn matrix(&self, weights: &Entry, shape: &[usize]) -> Result<Matrix> {
        let linear = Linear::new(weights.expect_shape(shape)?)?;
        Ok(Matrix {
            linear,
            rows: None,
            name: weights.name().into(),
            tensors: vec![weights.clone()],
            is_stack: false,
            precision: self.precision,
        })
    }

    /// It panics unless the model has such a module.
    pub(crate) fn linear(&self, layer: usize, module: Module) -> Result<Matrix> {
        let Place { hugging_face: name, shape, has_bias, .. } =
            self.config.place(layer, module).expect("the model has it");
        let mut matrix =
            self.matrix(text_model::tensor(self.store, &format!("{name}.weight"))?, &shape)?;
        if has_bias {
            matrix.linear = matrix.linear.bias(self.vector(&format!("{name}.bias"), shape[0])?)?;
        }
        Ok(matrix)
    }

    pub(crate) fn stack(&self, stack: Stack) -> Result<Matrix> {
        let (name, tensors) = (stack.name(), stack.tensors().to_vec());
        let (linear, rows) = match stack {
            Stack::Apart(experts) => (Linear::of_experts(experts)?, None),
            Stack::Together { tensor, rows } => {
                (Linear::of_view(&tensor, View::Experts)?, Some(rows))
            }
        };
        Ok(Matrix { linear, rows, name, tensors, is_stack: true, precision: self.precision })
    }

    pub(crate) fn norm_if_any(&self, layer: usize, module: Module) -> Result<Option<Norm>> {
        let place = self.config.place(layer, module);
        place.map(|place| self.norm(&place.hugging_face, place.shape[0])).transpose()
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
        let base = f32::from(self.config.architecture.is_gemma);
        let weights = stored.iter().map(|weight| weight + base).collect();
        Ok(Norm { weights, epsilon: self.config.epsilon })
    }
}
