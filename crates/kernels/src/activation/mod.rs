//! Activations and the other steps between products. All work in place, and NaN stays NaN.
//!
//! The bounds are against f64, on every target; the tests measure them.

mod elementwise;
mod gru;
mod norms;
mod softmax;
pub(crate) mod vector;

pub use elementwise::{Activation, exp, gelu, gelu_erf, scaled_add, sigmoid, silu, tanh};
pub use gru::gru_step;
pub use norms::{layer_norm, rms_norm};
pub use softmax::softmax;
