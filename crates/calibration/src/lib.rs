#![doc = include_str!("../README.md")]
#![allow(clippy::missing_errors_doc, reason = "only packmat's own crates call it")]

mod factor;
mod fit;
pub mod matrices;
mod moments;
mod outputs;
mod portion;
mod rounding;
mod scratch;
mod shrinkage;
mod spool;

pub use fit::{Drift, Fit, Fits};
pub use moments::{Detail, MOST_ENERGY, Moments};
pub use outputs::{OutputMoments, OutputSums, RowFeedback};
pub use packmat_codecs::feedback::limited;
pub use packmat_kernels::Error;
pub use portion::{Portion, advance};
pub use rounding::round;
pub use scratch::{SetAside, scratch_file};
pub use spool::Spool;

type Result<T, E = Error> = std::result::Result<T, E>;
