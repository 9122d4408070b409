//! A product that owns its weights.

use std::sync::Arc;

use packmat_tensor::Entry;

use crate::{Activation, Error, Precision, Product, View, Weights};

/// A layer's weights and bias, with the way to multiply them. It has no lifetime, so a model's struct
/// can hold it. The weights are not copied: it shares them, and keeps their file mapped. Only
/// an entry that is computed on demand, such as an average, is computed here, once and whole.
///
/// ```
/// use packmat_kernels::tensor::{Codec, Entry, Tensor};
/// use packmat_kernels::{Activation, Linear};
///
/// let weights = Entry::new("up", Tensor::encode(Codec::Bf16, [2, 64], &[0.5; 128])?);
/// let layer = Linear::new(&weights)?.bias(vec![0.0, -40.0])?.activation(Activation::Relu);
/// drop(weights);
///
/// let mut y = [0.0; 2];
/// layer.product().apply(&[1.0; 64], &mut y)?;
/// assert_eq!(y, [32.0, 0.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    weights: Entry,
    view: View,
    /// All of a stack whose experts are tensors of their own.
    experts: Option<Arc<[Entry]>>,
    bias: Option<Arc<[f32]>>,
    activation: Option<Activation>,
    precision: Precision,
}

impl Linear {
    /// An exact layer without an activation.
    ///
    /// # Errors
    ///
    /// It fails as [`Product::of`] does.
    pub fn new(weights: &Entry) -> Result<Self, Error> {
        Self::of_view(weights, View::Plain)
    }

    /// The same for a tensor that is not simply `[out, in]`.
    ///
    /// # Errors
    ///
    /// It fails as [`Product::of_view`] does.
    pub fn of_view(weights: &Entry, view: View) -> Result<Self, Error> {
        Product::of_view(weights, view)?;
        let weights = weights.clone();
        Ok(Self {
            weights,
            view,
            experts: None,
            bias: None,
            activation: None,
            precision: Precision::Exact,
        })
    }

    /// A stack for a [routed product](crate::Engine::multiply_routed), whose experts are tensors of their
    /// own. They may differ in type, and are not copied.
    ///
    /// # Errors
    ///
    /// It fails if there is none, as [`Product::of`] does, and unless all are `[out, in]` of one shape,
    /// without a bias.
    pub fn of_experts(experts: Vec<Entry>) -> Result<Self, Error> {
        let first =
            experts.first().ok_or_else(|| Error::Invalid("a stack needs an expert".into()))?;
        for expert in &experts {
            Product::of(expert.expect_shape(first.shape().rows_and_cols())?)?;
            expert.expect_no_bias()?;
            if expert.has_inputs_first() {
                let message = "it is [in, out], which an expert of its own cannot be";
                return Err(expert.locate(packmat_tensor::Error::unsupported(message)).into());
            }
        }
        let single = Self::new(first)?;
        Ok(Self { experts: (experts.len() > 1).then(|| experts.into()), ..single })
    }

    /// As [`Product::bias`].
    ///
    /// # Errors
    ///
    /// It fails unless there is a value for each row of the weights, and of each expert.
    pub fn bias(self, bias: Vec<f32>) -> Result<Self, Error> {
        self.product().bias(&bias).check_bias()?;
        Ok(Self { bias: Some(bias.into()), ..self })
    }

    /// As [`Product::activation`].
    #[must_use]
    pub fn activation(self, activation: impl Into<Option<Activation>>) -> Self {
        Self { activation: activation.into(), ..self }
    }

    /// As [`Product::precision`].
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The weights, or those of the first of [separate experts](Self::of_experts).
    pub fn weights(&self) -> &Entry {
        &self.weights
    }

    /// The product to apply, which costs next to nothing to get.
    pub fn product(&self) -> Product<'_> {
        let plain = match &self.experts {
            Some(experts) => Product::new(Weights::of_experts(experts)),
            None => Product::of_view(&self.weights, self.view).expect("it was built from the same"),
        };
        let product = plain.precision(self.precision).activation(self.activation);
        self.bias.as_deref().map_or(product, |bias| product.bias(bias))
    }
}
