#![doc = include_str!("../README.md")]

mod copy;
mod dequantize;
mod error;
mod layout;
mod piece;
mod plan;
mod slices;
mod tiles;

pub use dequantize::Quantization;
pub use error::Error;
pub use layout::{ElementSize, Layout};
pub use packmat_simd::Target;
pub use packmat_tensor as tensor;
pub use plan::Plan;
pub use slices::Slice;
pub use tiles::TileMaps;

/// The most slices in a layout, and the most evenly spaced tiles. Real layouts have under 50.
pub const MAX_REGIONS: usize = 4096;
