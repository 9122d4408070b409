#![doc = include_str!("../README.md")]

#[cfg(feature = "edgetpu")]
pub mod edgetpu;
#[cfg(feature = "fcp")]
pub mod fcp;
#[cfg(feature = "gemma")]
pub mod gemma;
#[cfg(any(feature = "safetensors", feature = "gemma"))]
mod json;
#[cfg(feature = "lyra")]
pub mod lyra;
#[cfg(feature = "npy")]
pub mod npy;
mod open;
mod recognize;
#[cfg(feature = "safetensors")]
pub mod safetensors;

pub use open::{OpenOptions, open};
pub use packmat_tensor as tensor;
pub use packmat_tensor::{Error, ErrorKind};
pub use recognize::Format;
