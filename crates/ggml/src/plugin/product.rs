//! ggml's `MUL_MAT` and `MUL_MAT_ID` as calls of packmat's engine.

use std::slice;

use packmat_kernels::tensor::{DType, Ggml};
use packmat_kernels::{Engine, Error, Output, Precision, Product, Routing, Rows, RowsMut, Weights};

use super::sys;
use super::tensor::{RowLayout, Tensor};

/// Where a product's parameters hold the narrowest type that its sums may have. Ours suit them all.
const SUM_PRECISION: usize = 0;
/// Where they hold the narrowest type that its inputs may be rounded to.
const INPUT_PRECISION: usize = 3;

/// A node of a graph that the engine can compute.
#[derive(Clone, Copy)]
pub(super) struct ProductNode<'g> {
    pub(super) weights: Operand<'g>,
    pub(super) inputs: Operand<'g>,
    pub(super) results: Operand<'g>,
    /// For a mixture of experts, `[tokens, choices for each]` numbers of them.
    pub(super) choices: Option<Tensor<'g>>,
    pub(super) dtype: DType,
    precision: Precision,
}

#[derive(Clone, Copy)]
pub(super) struct Operand<'g> {
    pub(super) tensor: Tensor<'g>,
    pub(super) rows: RowLayout,
}

impl<'g> ProductNode<'g> {
    /// There is none for another operation, and for any detail that is not understood.
    pub(super) fn of(node: Tensor<'g>) -> Option<Self> {
        let is_routed = match node.raw().op {
            sys::GGML_OP_MUL_MAT => false,
            sys::GGML_OP_MUL_MAT_ID => true,
            _ => return None,
        };
        let mut sources = node.sources();
        let (weights, inputs) = (sources.next()?, sources.next()?);
        let choices = if is_routed { Some(sources.next()?) } else { None };
        let [_, _, matrices, stacks] = weights.shape();
        let has_known_shape = match choices {
            // The engine takes an input for each token or for each choice, and ggml any divisor of those.
            Some(choices) => [1, choices.shape()[0]].contains(&inputs.shape()[1]),
            None => matrices == 1,
        };
        let is_f32 = [inputs, node].iter().all(|tensor| tensor.dtype() == Some(DType::F32));
        if !has_known_shape || stacks != 1 || !is_f32 || sources.next().is_some() {
            return None;
        }
        let dtype = weights.dtype()?;
        let operand = |tensor: Tensor<'g>| Some(Operand { tensor, rows: tensor.rows()? });
        Some(Self {
            weights: operand(weights)?,
            inputs: operand(inputs)?,
            results: operand(node)?,
            choices,
            dtype,
            precision: precision(dtype, &node.raw().op_params)?,
        })
    }

    /// Whether its weights err so much that attention in bytes adds little. Beside `q8_0`, that would show in a long context.
    pub(super) fn is_coarse(&self) -> bool {
        self.precision == Precision::Int8 && self.dtype != DType::Ggml(Ggml::Q8_0)
    }

    pub(super) fn experts(&self) -> usize {
        self.weights.tensor.shape()[2]
    }

    /// Computes dense products of the same inputs together, or else one routed product.
    ///
    /// # Safety
    ///
    /// All the tensors must have their memory, which nothing else may write meanwhile. Nothing else may
    /// read the results either, and those must overlap no other tensor here.
    pub(super) unsafe fn compute(products: &[Self], engine: &mut Engine<'_>) -> Result<(), Error> {
        let Some(first) = products.first() else { return Ok(()) };
        // SAFETY: the caller vouches for all the memory.
        unsafe {
            let x = first.inputs.as_inputs()?;
            let Some(choices) = first.choices else {
                let outputs = products.iter().map(|product| product.output());
                return engine.multiply(x, &mut outputs.collect::<Result<Vec<_>, _>>()?);
            };
            let numbers = read_choices(choices);
            // A choice of -1 stands for no expert, and gives zeros.
            let rows =
                first.results.values().chunks_mut(first.results.rows.stride / size_of::<f32>());
            rows.zip(&numbers)
                .filter(|(_, number)| **number == u32::MAX)
                .for_each(|(row, _)| row.fill(0.0));
            let routing = Routing::new(&numbers, choices.shape()[0])?.with_gaps();
            engine.multiply_routed(x, routing, first.output()?)
        }
    }

    /// # Safety
    ///
    /// That of [`compute`](Self::compute), for as long as the output lives.
    unsafe fn output(&self) -> Result<Output<'g>, Error> {
        let RowLayout { shape, stride, .. } = self.weights.rows;
        // SAFETY: the caller vouches for the memory.
        let (bytes, results) = unsafe { (self.weights.bytes(), self.results.values()) };
        let weights =
            Weights::strided(self.dtype, bytes, shape, stride)?.experts(self.experts())?;
        let RowLayout { shape, stride, .. } = self.results.rows;
        let results = RowsMut::strided(results, shape, stride / size_of::<f32>())?;
        Ok(Product::new(weights).precision(self.precision).to(results))
    }
}

impl<'g> Operand<'g> {
    /// # Safety
    ///
    /// The tensor must have its memory, and nothing may write that while the bytes are borrowed.
    unsafe fn bytes(self) -> &'g [u8] {
        // SAFETY: the layout ends with the tensor's last value.
        unsafe { slice::from_raw_parts(self.tensor.raw().data.cast(), self.rows.bytes) }
    }

    /// # Safety
    ///
    /// That of [`bytes`](Self::bytes).
    unsafe fn as_inputs(self) -> Result<Rows<'g>, Error> {
        // SAFETY: the caller vouches for it.
        let values = bytemuck::cast_slice(unsafe { self.bytes() });
        Rows::strided(values, self.rows.shape, self.rows.stride / size_of::<f32>())
    }

    /// # Safety
    ///
    /// The tensor must have its memory, and nothing else may use that while the values are borrowed.
    unsafe fn values(self) -> &'g mut [f32] {
        let data = self.tensor.raw().data;
        // SAFETY: the layout ends with the tensor's last value.
        bytemuck::cast_slice_mut(unsafe {
            slice::from_raw_parts_mut(data.cast::<u8>(), self.rows.bytes)
        })
    }
}

/// By default, the inputs are rounded about as finely as ggml rounds them for such weights. There is none
/// if the parameters hold anything else, such as the hint that the weights are a Hadamard matrix.
fn precision(dtype: DType, parameters: &[i32]) -> Option<Precision> {
    let is_known = |at| [SUM_PRECISION, INPUT_PRECISION].contains(&at);
    if parameters.iter().enumerate().any(|(at, &value)| value != 0 && !is_known(at)) {
        return None;
    }
    match (parameters[INPUT_PRECISION].cast_unsigned(), dtype) {
        (sys::GGML_PREC_F32, _) | (_, DType::F32) => Some(Precision::Exact),
        (sys::GGML_PREC_BF16 | sys::GGML_PREC_F16, _)
        | (_, DType::F16 | DType::Bf16 | DType::Ggml(Ggml::F8_E4M3)) => Some(Precision::Fast),
        (sys::GGML_PREC_UNDEFINED | sys::GGML_PREC_Q8 | sys::GGML_PREC_Q4, _) => {
            Some(Precision::Int8)
        }
        _ => None,
    }
}

/// They are usually a view of each token's first few experts in a ranking of all.
///
/// # Safety
///
/// The tensor must hold `i32`, as ggml demands of it, and have its memory.
unsafe fn read_choices(choices: Tensor<'_>) -> Vec<u32> {
    let [per_token, tokens, ..] = choices.shape();
    let sys::ggml_tensor { data, nb: [choice_stride, token_stride, ..], .. } = *choices.raw();
    let offsets = (0..tokens).flat_map(|token| {
        (0..per_token).map(move |choice| token * token_stride + choice * choice_stride)
    });
    // SAFETY: each offset is that of one of its values.
    offsets.map(|offset| unsafe { data.byte_add(offset).cast::<u32>().read_unaligned() }).collect()
}
