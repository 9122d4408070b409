#![doc = include_str!("../README.md")]

pub mod activation;
pub mod aggregate;
pub mod attention;
mod error;
mod families;
mod float;
mod precision;
mod product;
mod ranges;
pub mod reduce;
mod rows;
mod scratch;
mod slices;
mod small_product;
mod threads;
mod upcoming;

pub use activation::Activation;
pub use error::Error;
pub use families::sparse::FixedProduct;
pub use float::Float;
pub use packmat_simd as simd;
pub use packmat_simd::Target;
pub use packmat_tensor as tensor;
pub use precision::Precision;
pub use product::{
    Channels, Convolution, Engine, Linear, Output, Product, Routing, View, Weights, Workspace,
};
pub use rows::{Rows, RowsMut};
pub use threads::{Threads, on_this_thread, side_by_side, with_ready_threads};
