#![doc = include_str!("../README.md")]

#[cfg(any(feature = "gemma", feature = "gguf"))]
#[doc(hidden)]
pub mod chat;
#[cfg(feature = "safetensors")]
pub mod checkpoint;
mod conversion;
#[cfg(feature = "edgetpu")]
pub mod edgetpu;
#[cfg(feature = "fcp")]
pub mod fcp;
#[cfg(any(feature = "gemma", feature = "gguf"))]
mod gather;
#[cfg(feature = "gemma")]
pub mod gemma;
#[cfg(feature = "gguf")]
pub mod gguf;
#[cfg(any(feature = "safetensors", feature = "gemma", feature = "gguf"))]
#[doc(hidden)]
pub mod json;
#[cfg(feature = "lyra")]
pub mod lyra;
#[cfg(feature = "npy")]
pub mod npy;
mod open;
mod recognize;
#[cfg(feature = "safetensors")]
pub mod safetensors;
#[doc(hidden)]
pub mod side_files;
#[cfg(any(feature = "gemma", feature = "gguf"))]
#[doc(hidden)]
pub mod text_model;
#[cfg(any(feature = "gemma", feature = "gguf"))]
#[doc(hidden)]
pub mod transformer;
#[doc(hidden)]
pub mod tying;

pub use conversion::Conversion;
pub use open::{OpenOptions, open, open_calibration};
pub use packmat_tensor as tensor;
pub use packmat_tensor::{Error, ErrorKind};
pub use recognize::Format;
