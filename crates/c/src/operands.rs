//! The structs that describe a product. In each of them, a zero is the default.
//!
//! Their choices are integers with constants, since C may pass any number, and a Rust enum may hold only its own.

use std::ffi::c_void;

use packmat_kernels::tensor::{bf16, f16};
use packmat_kernels::{Float, Output, Rows, RowsMut};

use crate::arguments::{Accesses, array, given};
use crate::status::{Failure, invalid};
use crate::weights::Weights;

/// The type of inputs or results: PACKMAT_F32, PACKMAT_F16 or PACKMAT_BF16.
pub type FloatType = u32;
/// A float of 32 bits.
pub const PACKMAT_F32: FloatType = 0;
/// IEEE 754's float of 16 bits.
pub const PACKMAT_F16: FloatType = 1;
/// The upper 16 bits of a float.
pub const PACKMAT_BF16: FloatType = 2;

/// How coarsely a product may round: PACKMAT_EXACT, PACKMAT_FAST or PACKMAT_INT8.
pub type Precision = u32;
/// No more than a sum of floats does.
pub const PACKMAT_EXACT: Precision = 0;
/// To integers of 16 bits.
pub const PACKMAT_FAST: Precision = 1;
/// To integers of 8 bits, which is fastest, and suits weights of 8 bits or fewer.
pub const PACKMAT_INT8: Precision = 2;

/// The function of each result, after the bias.
pub type Activation = u32;
/// None.
pub const PACKMAT_IDENTITY: Activation = 0;
/// ReLU.
pub const PACKMAT_RELU: Activation = 1;
/// GELU in its tanh form.
pub const PACKMAT_GELU_TANH: Activation = 2;
/// The exact GELU.
pub const PACKMAT_GELU_ERF: Activation = 3;
/// SiLU.
pub const PACKMAT_SILU: Activation = 4;
/// The logistic function.
pub const PACKMAT_SIGMOID: Activation = 5;
/// The hyperbolic tangent.
pub const PACKMAT_TANH: Activation = 6;

/// A batch of inputs, each a row. During a call, nothing may write between its first value and its last.
#[repr(C)]
pub struct Inputs {
    /// The first value.
    pub values: *const c_void,
    /// The number of inputs.
    pub rows: usize,
    /// The number of values in each. For a product, it must be the weights' `cols`.
    pub cols: usize,
    /// The values from the start of one row to the next, or 0 for `cols`.
    pub stride: usize,
    /// The type of the values.
    pub float_type: FloatType,
}

/// The place for the results of a product or of attention. From its first value to its last, it may overlap no other operand, and
/// no other thread may use it during a call.
#[repr(C)]
pub struct Results {
    /// The first value.
    pub values: *mut c_void,
    /// The number of inputs, or of choices in a routed product.
    pub rows: usize,
    /// The number of values in each. For a product, it must be the weights' `rows`.
    pub cols: usize,
    /// The values from the start of one row to the next, or 0 for `cols`.
    pub stride: usize,
    /// The type of the values.
    pub float_type: FloatType,
}

/// One product: `results = activation(inputs * transposed weights + bias)`.
#[repr(C)]
pub struct Product {
    /// A matrix, or a stack for a routed product.
    pub weights: *const Weights,
    /// Where its results go.
    pub results: Results,
    /// How coarsely it may round.
    pub precision: Precision,
    /// The function of each result.
    pub activation: Activation,
    /// A value for each row of the weights, and of each expert. Without a bias it may be null.
    pub bias: *const f32,
    /// The number of those values, or 0.
    pub bias_count: usize,
    /// Unless this is 0, the results are added to the values that are there.
    pub adds: u32,
}

pub(crate) fn unknown(what: &str, number: u32) -> Failure {
    invalid(format!("{number} is no {what}"))
}

pub(crate) fn precision(number: Precision) -> Result<packmat_kernels::Precision, Failure> {
    match number {
        PACKMAT_EXACT => Ok(packmat_kernels::Precision::Exact),
        PACKMAT_FAST => Ok(packmat_kernels::Precision::Fast),
        PACKMAT_INT8 => Ok(packmat_kernels::Precision::Int8),
        other => Err(unknown("precision", other)),
    }
}

/// The stride, and the values from the first to the last.
fn extent(rows: usize, cols: usize, stride: usize) -> [usize; 2] {
    let stride = if stride == 0 { cols } else { stride };
    [stride, rows.checked_sub(1).map_or(0, |last| last.saturating_mul(stride).saturating_add(cols))]
}

impl Inputs {
    /// # Safety
    ///
    /// The values must be as the fields say, for `'a`.
    pub(crate) unsafe fn view<'a, T: Float>(
        &self,
        name: &'static str,
        accesses: &mut Accesses,
    ) -> Result<Rows<'a, T>, Failure> {
        let [stride, len] = extent(self.rows, self.cols, self.stride);
        // SAFETY: the caller vouches for them.
        let values = unsafe { array(name, self.values.cast(), len) }?;
        accesses.read(name, values)?;
        Ok(Rows::strided(values, [self.rows, self.cols], stride)?)
    }
}

impl Results {
    /// # Safety
    ///
    /// The values must be as the fields say for `'a`, and `accesses` must have all that is borrowed.
    pub(crate) unsafe fn view<'a, T: Float>(
        &self,
        accesses: &mut Accesses,
    ) -> Result<RowsMut<'a, T>, Failure> {
        let [stride, len] = extent(self.rows, self.cols, self.stride);
        // SAFETY: the caller vouches for them.
        let values = unsafe { accesses.write("an output", self.values.cast::<T>(), len) }?;
        Ok(RowsMut::strided(values, [self.rows, self.cols], stride)?)
    }
}

impl Product {
    /// All that it reads. This must be known of every product before any gets its [`output`](Self::output).
    ///
    /// # Safety
    ///
    /// The weights and the bias must be as the fields say, for `'a`.
    pub(crate) unsafe fn factors<'a>(
        &self,
        accesses: &mut Accesses,
    ) -> Result<packmat_kernels::Product<'a>, Failure> {
        use packmat_kernels::Activation;

        let precision = precision(self.precision)?;
        let activation = match self.activation {
            PACKMAT_IDENTITY => None,
            PACKMAT_RELU => Some(Activation::Relu),
            PACKMAT_GELU_TANH => Some(Activation::GeluTanh),
            PACKMAT_GELU_ERF => Some(Activation::GeluErf),
            PACKMAT_SILU => Some(Activation::Silu),
            PACKMAT_SIGMOID => Some(Activation::Sigmoid),
            PACKMAT_TANH => Some(Activation::Tanh),
            other => return Err(unknown("activation", other)),
        };
        // SAFETY: the caller vouches for them.
        let (weights, bias) = unsafe {
            (given("weights", self.weights)?, array("bias", self.bias, self.bias_count)?)
        };
        accesses.read("the bias", bias)?;
        let product = weights.product(accesses)?.precision(precision).activation(activation);
        // A bias without its count is refused for its length, rather than left out.
        Ok(if self.bias.is_null() { product } else { product.bias(bias) })
    }

    /// # Safety
    ///
    /// The results must be as the fields say for `'a`, and `accesses` must have all that is borrowed.
    pub(crate) unsafe fn output<'a>(
        &self,
        factors: packmat_kernels::Product<'a>,
        accesses: &mut Accesses,
    ) -> Result<Output<'a>, Failure> {
        // SAFETY: the caller vouches for them.
        unsafe {
            match self.results.float_type {
                PACKMAT_F32 => self.output_in::<f32>(factors, accesses),
                PACKMAT_F16 => self.output_in::<f16>(factors, accesses),
                PACKMAT_BF16 => self.output_in::<bf16>(factors, accesses),
                other => Err(unknown("type of floats", other)),
            }
        }
    }

    /// # Safety
    ///
    /// That of [`output`](Self::output), for results of this type.
    unsafe fn output_in<'a, T: Float>(
        &self,
        factors: packmat_kernels::Product<'a>,
        accesses: &mut Accesses,
    ) -> Result<Output<'a>, Failure> {
        // SAFETY: the caller vouches for them.
        let results = unsafe { self.results.view::<T>(accesses) }?;
        Ok(if self.adds == 0 { factors.to(results) } else { factors.added_to(results) })
    }
}
