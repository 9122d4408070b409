#![doc = include_str!("../README.md")]

mod attention;
mod calibrate;
mod chat;
mod decoder;
mod eval;
mod feed_forward;
mod finite;
mod layer;
mod model;
mod parts;
mod router;
mod sample;
mod sequence;
mod tokenizer;

#[doc(hidden)]
pub use calibrate::{Baseline, Calibrator, Surveyed};
pub use calibrate::{Statistics, write_samples};
pub use decoder::Decoder;
pub use eval::{Evaluation, evaluate};
pub use model::Model;
pub use packmat_calibration::Detail;
pub use packmat_kernels::attention::CacheType;
pub use packmat_kernels::{Error, Precision};
pub use sample::Sampler;
pub use sequence::Sequence;
pub use tokenizer::Tokenizer;

type Result<T, E = Error> = std::result::Result<T, E>;

fn invalid(message: impl std::fmt::Display) -> Error {
    packmat_tensor::Error::invalid(message).into()
}
