#![doc = include_str!("../README.md")]

mod average;
mod choices;
mod diff;
mod interface;
mod job;
mod names;
mod origin;
mod output;
mod pack;
mod packing;
mod reading;
mod serializing;
mod unpack;
mod verify;
mod weights;

pub use average::Average;
pub use choices::{CalibrationChoice, CodecChoice};
pub use diff::{Diff, DiffReport, DiffStatus, FileDifference, TensorDifference};
pub use job::{Finished, Job, Staged};
pub use pack::{Pack, Source};
pub use packing::{CodecTotals, Divergence, PackSummary, PackedTensor};
pub use packmat_formats::OpenOptions;
pub use packmat_formats::gguf::Recipe;
pub use packmat_tensor as tensor;
pub use packmat_tensor::{Error, ErrorKind};
pub use unpack::{FloatType, Unpack, UnpackReport, WrittenFile};
pub use verify::{NonFiniteTensor, Verify, VerifyReport};
#[doc(hidden)]
pub use {
    interface::Interface,
    names::{find_tensor, select},
    origin::in_hugging_face_form,
    reading::{open, read_file},
    weights::Weights,
};
