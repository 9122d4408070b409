#![doc = include_str!("../README.md")]

#[macro_use]
mod table;

mod codec;
mod definition;
mod distortion;
mod encode;
mod error;
#[doc(hidden)]
pub mod feedback;
mod fixed;
mod floats;
#[doc(hidden)]
pub mod ggml;
mod int8;
mod nuq;
mod sfp;
mod stream;
#[doc(hidden)]
pub mod trellis;
#[doc(hidden)]
pub mod vector;

pub use codec::Codec;
pub use distortion::Distortion;
pub use encode::{Encoded, largest_magnitude};
pub use error::Error;
pub use feedback::InputStatistics;
pub use fixed::{Fixed, FixedInt};
#[doc(hidden)]
pub use floats::{nearest_bf16, round_to_f16};
pub use ggml::Ggml;
pub use packmat_simd::Target;
pub use stream::Stream;
pub use trellis::Trellis;
