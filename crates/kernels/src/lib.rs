#![doc = include_str!("../README.md")]

pub mod activation;
mod dense;
mod error;
mod product;
pub mod reduce;
mod scratch;
mod threads;

pub use error::Error;
pub use packmat_simd::Target;
pub use product::{Precision, Product, look_up_rows};
pub use threads::with_ready_threads;
