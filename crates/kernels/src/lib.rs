#![doc = include_str!("../README.md")]

pub mod activation;
pub mod aggregate;
pub mod attention;
mod dense;
mod error;
mod finish;
#[cfg(feature = "gguf")]
mod ggml;
mod linear;
mod outliers;
mod planes;
mod precision;
mod product;
pub mod reduce;
mod rows;
mod scratch;
mod small_product;
mod sparse;
mod staging;
mod threads;
mod trellis;
mod untransposed;
mod view;

pub use activation::Activation;
pub use error::Error;
pub use linear::Linear;
pub use packmat_simd as simd;
pub use packmat_simd::Target;
pub use packmat_tensor as tensor;
pub use precision::Precision;
pub use product::{Product, look_up_rows};
pub use rows::{Rows, RowsMut};
pub use sparse::FixedProduct;
#[doc(hidden)]
pub use threads::Team;
pub use threads::{on_this_thread, side_by_side, with_ready_threads};
pub use view::View;
