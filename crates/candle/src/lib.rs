#![doc = include_str!("../README.md")]

mod layer;
mod threads;
mod weights;

pub use layer::QMatMul;
pub use packmat_kernels::{Precision, tensor};
