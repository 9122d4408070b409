//! The layer: candle's tensors in, and candle's tensors out.

use std::sync::Arc;

use candle_core::quantized::QTensor;
use candle_core::{DType, Device, Error, Module, Result, Storage, Tensor, WithDType, bail};
use packmat_kernels::tensor::{self, Entry, bf16, f16};
use packmat_kernels::{Engine, Float, Linear, Precision, Routing, Rows, RowsMut, View};

use crate::threads::CandleThreads;
use crate::weights::Source;

/// Multiplies with a matrix of `[out, in]`, or with a stack of `[experts, out, in]`, as candle's `QMatMul` does.
///
/// Its inputs are f32, f16 or bf16 on the CPU, and its results have their type. It computes no gradients.
#[derive(Clone, Debug)]
pub struct QMatMul {
    source: Source,
    precision: Precision,
}

impl QMatMul {
    /// Takes the tensor's bytes as they are.
    ///
    /// # Errors
    ///
    /// It fails unless the tensor is on the CPU and has two or three dimensions, and for `Q8_1` and `Q8K`.
    pub fn from_qtensor(weights: QTensor) -> Result<Self> {
        Self::from_arc(Arc::new(weights))
    }

    /// The same for a tensor that is shared.
    ///
    /// # Errors
    ///
    /// It fails as [`from_qtensor`](Self::from_qtensor) does.
    pub fn from_arc(weights: Arc<QTensor>) -> Result<Self> {
        Self::new(Source::Candle(weights))
    }

    /// Takes a tensor of a packmat file, and keeps that mapped. One of three dimensions is a stack of experts.
    ///
    /// # Errors
    ///
    /// It fails if the tensor cannot be multiplied.
    pub fn from_entry(weights: &Entry) -> Result<Self> {
        let view = if weights.shape().len() == 3 { View::Experts } else { View::Plain };
        Self::new(Source::Packmat(Linear::of_view(weights, view).map_err(Error::wrap)?))
    }

    fn new(source: Source) -> Result<Self> {
        source.product()?;
        let precision = match source.dtype()? {
            tensor::DType::F32 | tensor::DType::F16 | tensor::DType::Bf16 => Precision::Exact,
            _ => Precision::Int8,
        };
        Ok(Self { source, precision })
    }

    /// By default, float weights are multiplied exactly. For others, the inputs are rounded to 8 bits, as in candle.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Multiplies each token with the experts that it chose. `ids` is u32 of `[tokens, choices]`. `x` is
    /// `[tokens, 1, in]` or `[tokens, choices, in]`, and the result `[tokens, choices, out]`.
    ///
    /// # Errors
    ///
    /// It fails if a shape or a type does not fit, or if the stack lacks an expert that was chosen.
    pub fn indexed_moe_forward(&self, x: &Tensor, ids: &Tensor) -> Result<Tensor> {
        let ((tokens, per_token), (x_tokens, x_per_token, _)) = (ids.dims2()?, x.dims3()?);
        if x_tokens != tokens || ![1, per_token].contains(&x_per_token) {
            bail!("inputs of {:?} do not fit choices of {:?}", x.shape(), ids.shape())
        }
        let choices = ids.flatten_all()?.to_vec1()?;
        let routing = Routing::new(&choices, per_token).map_err(Error::wrap)?;
        self.multiply(x, Some(routing), &[tokens, per_token])
    }

    /// Decodes the rows that the u32 `ids` name, as f32.
    ///
    /// # Errors
    ///
    /// It fails if a row does not exist, and for a stack.
    pub fn embedding(&self, ids: &Tensor) -> Result<Tensor> {
        let product = self.source.product()?;
        let [_, cols] = product.shape();
        let mut values = vec![0.0; ids.elem_count() * cols];
        product.look_up_rows(&ids.flatten_all()?.to_vec1()?, &mut values).map_err(Error::wrap)?;
        Tensor::from_vec(values, [ids.dims(), &[cols]].concat(), &Device::Cpu)
    }

    /// `outer` is the result's shape, without its last dimension.
    fn multiply(
        &self,
        x: &Tensor,
        routing: Option<Routing<'_>>,
        outer: &[usize],
    ) -> Result<Tensor> {
        match x.dtype() {
            DType::F32 => self.multiply_in::<f32>(x, routing, outer),
            DType::F16 => self.multiply_in::<f16>(x, routing, outer),
            DType::BF16 => self.multiply_in::<bf16>(x, routing, outer),
            other => {
                bail!("packmat multiplies inputs of f32, f16 and bf16, but these are {other:?}")
            }
        }
    }

    fn multiply_in<T: Float + WithDType>(
        &self,
        x: &Tensor,
        routing: Option<Routing<'_>>,
        outer: &[usize],
    ) -> Result<Tensor> {
        let x = x.contiguous()?;
        let (storage, layout) = x.storage_and_layout();
        let Storage::Cpu(storage) = &*storage else {
            bail!("packmat needs its inputs on the CPU, but they are on {:?}", x.device())
        };
        let values = &storage.as_slice::<T>()?[layout.start_offset()..][..x.elem_count()];
        let product = self.source.product()?.precision(self.precision);
        let [rows, _] = product.shape();
        let cols = x.dim(candle_core::D::Minus1)?;
        let shape = [outer, &[rows]].concat();
        let mut y = vec![T::zero(); shape.iter().product()];

        let mut run = || {
            let (x, output) = (Rows::new(values, cols)?, product.to(RowsMut::new(&mut y, rows)?));
            let mut engine = Engine::new().threads(&CandleThreads);
            match routing {
                Some(routing) => engine.multiply_routed(x, routing, output),
                None => engine.multiply(x, &mut [output]),
            }
        };
        run().map_err(Error::wrap)?;
        Tensor::from_vec(y, shape, &Device::Cpu)
    }
}

impl Module for QMatMul {
    /// `x` is `[…, in]`, and the result `[…, out]`.
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.multiply(x, None, &x.dims()[..x.rank().saturating_sub(1)])
    }
}
