#![doc = include_str!("../README.md")]

pub mod activation;
pub mod aggregate;
mod dense;
mod error;
mod finish;
#[cfg(feature = "gguf")]
mod ggml;
mod outliers;
mod planes;
mod precision;
mod product;
pub mod reduce;
mod scratch;
mod sparse;
mod threads;
mod trellis;

pub use error::Error;
pub use packmat_simd::Target;
pub use packmat_tensor as tensor;
pub use precision::Precision;
pub use product::{Product, look_up_rows};
pub use sparse::FixedProduct;
pub use threads::with_ready_threads;
