#![doc = include_str!("../README.md")]

pub mod activation;
pub mod aggregate;
pub mod attention;
mod bytes;
mod dense;
mod error;
mod finish;
#[cfg(feature = "gguf")]
mod ggml;
mod outliers;
mod planes;
mod precision;
mod product;
mod ranges;
pub mod reduce;
mod rows;
mod scratch;
mod slices;
mod small_product;
mod sparse;
mod threads;
mod trellis;
mod untransposed;

pub use activation::Activation;
pub use error::Error;
pub use packmat_simd as simd;
pub use packmat_simd::Target;
pub use packmat_tensor as tensor;
pub use precision::Precision;
pub use product::{Linear, Product, View};
pub use rows::{Rows, RowsMut};
pub use sparse::FixedProduct;
#[doc(hidden)]
pub use threads::Team;
pub use threads::{on_this_thread, side_by_side, with_ready_threads};
