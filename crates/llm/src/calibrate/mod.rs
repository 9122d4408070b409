//! Running a model to learn how its matrices are best rounded.
//!
//! ```text
//! samples       the model writes the texts that it is calibrated on
//! sensitivity   a backward pass shows how much each matrix's errors matter
//! statistics    a file for `pack --calibration`
//! packing       or else no file: `survey` chooses the types, and `in_order` rounds layer after layer
//! ```

mod backward;
mod in_order;
mod openings;
mod packing;
mod samples;
mod sensitivity;
mod source;
mod stage;
mod statistics;
mod survey;
#[cfg(test)]
mod tests;

pub use packing::{Baseline, Calibrator, Surveyed};
pub use samples::write_samples;
pub use statistics::Statistics;
