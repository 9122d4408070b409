//! The layer against candle's products with the decoded weights.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Module, Result, Shape, Tensor};
use packmat_candle::tensor::{self, Codec, Entry};
use packmat_candle::{Precision, QMatMul};

fn arbitrary(shape: impl Into<Shape>, seed: f32) -> Tensor {
    let shape = shape.into();
    let values = (0..shape.elem_count()).map(|at| ((at * at % 9973) as f32 + seed).sin());
    Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(shape).unwrap()
}

fn relative_error(found: &Tensor, expected: &Tensor) -> Result<f32> {
    assert_eq!(found.dims(), expected.dims());
    let norm = |values: &Tensor| values.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    Ok(norm(&(found.to_dtype(DType::F32)? - expected)?)? / norm(expected)?)
}

/// The layer, and its weights as candle decodes them.
fn layer(shape: impl Into<Shape>, dtype: GgmlDType) -> Result<(QMatMul, Tensor)> {
    let weights = QTensor::quantize(&arbitrary(shape, 1.0), dtype)?;
    let decoded = weights.dequantize(&Device::Cpu)?;
    Ok((QMatMul::from_qtensor(weights)?, decoded))
}

#[test]
fn every_type_gives_the_product_of_its_decoded_weights() -> Result<()> {
    use GgmlDType::*;
    let x = arbitrary((2, 3, 256), 2.0);
    for dtype in [F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K] {
        let (layer, decoded) = layer((20, 256), dtype)?;
        let expected = x.broadcast_matmul(&decoded.t()?)?;
        let bound = if dtype.block_size() == 1 { 1e-5 } else { 1e-2 };
        assert!(relative_error(&layer.forward(&x)?, &expected)? < bound, "{dtype:?}");
        let ids = Tensor::new(&[7u32, 19, 7], &Device::Cpu)?;
        assert!(relative_error(&layer.embedding(&ids)?, &decoded.index_select(&ids, 0)?)? < 1e-6);
        let exact = layer.precision(Precision::Exact).forward(&x)?;
        assert!(relative_error(&exact, &expected)? < 1e-5, "{dtype:?}");
    }
    Ok(())
}

#[test]
fn inputs_may_be_views_and_short_floats_and_many() -> Result<()> {
    let (layer, decoded) = layer((256, 64), GgmlDType::Q8_0)?;
    let views = [arbitrary((64, 40), 2.0).t()?, arbitrary((9, 64), 3.0).narrow(0, 4, 3)?];
    for (x, dtype) in
        views.iter().flat_map(|x| [DType::F32, DType::F16, DType::BF16].map(|dtype| (x, dtype)))
    {
        let y = layer.forward(&x.to_dtype(dtype)?)?;
        assert_eq!(y.dtype(), dtype);
        assert!(relative_error(&y, &x.matmul(&decoded.t()?)?)? < 2e-2);
    }
    assert_eq!(layer.forward(&arbitrary(64, 1.0))?.dims(), [256]);
    assert_eq!(layer.forward(&arbitrary((0, 64), 1.0))?.dims(), [0, 256]);
    Ok(())
}

#[test]
fn each_choice_gets_its_expert_from_either_kind_of_stack() -> Result<()> {
    let (of_candle, decoded) = layer((4, 16, 64), GgmlDType::Q4_0)?;
    let stack = tensor::Tensor::encode(Codec::F32, [4, 16, 64], &decoded.flatten_all()?.to_vec1()?)
        .unwrap();
    let of_packmat = QMatMul::from_entry(&Entry::new("stack", stack))?;
    let ids = Tensor::new(&[[3u32, 0], [1, 3], [3, 3]], &Device::Cpu)?;
    let chosen = decoded.index_select(&ids.flatten_all()?, 0)?.reshape((3, 2, 16, 64))?;
    for x in [arbitrary((3, 1, 64), 2.0), arbitrary((3, 2, 64), 2.0)] {
        let expected = chosen.broadcast_mul(&x.unsqueeze(2)?)?.sum(3)?;
        for layer in [&of_candle, &of_packmat] {
            assert!(relative_error(&layer.indexed_moe_forward(&x, &ids)?, &expected)? < 1e-2);
        }
    }
    Ok(())
}

#[test]
fn misuse_is_an_error_that_names_its_cause() -> Result<()> {
    let fails = |result: Result<Tensor>, words: &str| {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    };
    let (matrix, _) = layer((8, 64), GgmlDType::Q4_0)?;
    fails(matrix.forward(&arbitrary((4, 32), 1.0)), "shape of the input");
    fails(matrix.forward(&arbitrary(64, 1.0).to_dtype(DType::F64)?), "F64");
    fails(matrix.forward(&arbitrary((), 1.0)), "dim");
    let (stack, _) = layer((2, 8, 64), GgmlDType::Q4_0)?;
    let ids = Tensor::new(&[[0u32, 2]], &Device::Cpu)?;
    fails(stack.forward(&arbitrary(64, 1.0)), "stack of 2");
    fails(stack.indexed_moe_forward(&arbitrary((1, 1, 64), 1.0), &ids), "expert 2");
    fails(stack.indexed_moe_forward(&arbitrary((2, 1, 64), 1.0), &ids), "do not fit");
    fails(layer((8, 256), GgmlDType::Q8K).map(|(_, decoded)| decoded), "Q8K");
    Ok(())
}
