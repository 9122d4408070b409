//! The two kinds of weights that a layer can hold.

use std::borrow::Cow;
use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Error, Result, bail};
use packmat_kernels::tensor::{DType, Ggml};
use packmat_kernels::{Linear, Product, Weights};

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Candle(Arc<QTensor>),
    Packmat(Linear),
}

impl Source {
    pub(crate) fn product(&self) -> Result<Product<'_>> {
        let tensor = match self {
            Self::Candle(tensor) => tensor,
            Self::Packmat(layer) => return Ok(layer.product()),
        };
        let (experts, rows, cols) = match *tensor.shape().dims() {
            [rows, cols] => (1, rows, cols),
            [experts, rows, cols] => (experts, rows, cols),
            ref shape => bail!("weights of {shape:?} are neither a matrix nor a stack of experts"),
        };
        let Some(Cow::Borrowed(bytes)) =
            tensor.device().is_cpu().then(|| tensor.data()).transpose()?
        else {
            bail!("packmat needs its weights on the CPU, but they are on {:?}", tensor.device())
        };
        let matrix = Weights::new(self.dtype()?, bytes, [experts * rows, cols]);
        matrix.and_then(|matrix| matrix.experts(experts)).map(Product::new).map_err(Error::wrap)
    }

    pub(crate) fn dtype(&self) -> Result<DType> {
        let tensor = match self {
            Self::Candle(tensor) => tensor,
            Self::Packmat(layer) => return Ok(layer.weights().dtype()),
        };
        Ok(match tensor.dtype() {
            GgmlDType::F32 => DType::F32,
            GgmlDType::F16 => DType::F16,
            GgmlDType::BF16 => DType::Bf16,
            GgmlDType::Q4_0 => DType::Ggml(Ggml::Q4_0),
            GgmlDType::Q4_1 => DType::Ggml(Ggml::Q4_1),
            GgmlDType::Q5_0 => DType::Ggml(Ggml::Q5_0),
            GgmlDType::Q5_1 => DType::Ggml(Ggml::Q5_1),
            GgmlDType::Q8_0 => DType::Ggml(Ggml::Q8_0),
            GgmlDType::Q2K => DType::Ggml(Ggml::Q2_K),
            GgmlDType::Q3K => DType::Ggml(Ggml::Q3_K),
            GgmlDType::Q4K => DType::Ggml(Ggml::Q4_K),
            GgmlDType::Q5K => DType::Ggml(Ggml::Q5_K),
            GgmlDType::Q6K => DType::Ggml(Ggml::Q6_K),
            other @ (GgmlDType::Q8_1 | GgmlDType::Q8K) => {
                bail!("{other:?} is a type for activations, in which packmat takes no weights")
            }
        })
    }
}
