#![doc = include_str!("../README.md")]
// Some helpers of the other modules serve only those that write files.
#![cfg_attr(not(feature = "files"), allow(dead_code))]

mod error;
mod file;
mod model;
#[cfg(feature = "files")]
mod pack;
mod pieces;
mod progress;
mod scratch;
#[doc(hidden)]
pub mod threads;
mod types;
mod wording;

pub use error::{Error, ErrorKind};
#[doc(hidden)]
pub use file::toc;
pub use half::{bf16, f16};
pub use model::average::average;
pub use model::entry::{Entry, TensorLayout};
pub use model::store::Store;
pub use model::trellis::check_trellis_cols;
pub use model::weight_file::WeightFile;
#[doc(hidden)]
pub use packmat_blobstore::BlobStore;
pub use packmat_blobstore::{Bytes, Error as ContainerError, Key, include_aligned};
pub use packmat_codecs::{
    Codec, Distortion, Error as CodecError, Fixed, FixedInt, Ggml, Stream, Target, Trellis,
};
pub use packmat_fields::Error as RecordError;
pub use progress::Progress;
#[doc(hidden)]
pub use types::block_sparse::BlockWeights;
pub use types::block_sparse::{Block, BlockSparse, Density};
pub use types::dtype::{DType, Element};
pub use types::matrix::Matrix;
pub use types::shape::Shape;
pub use types::sparse::SparseTensor;
pub use types::storage::{Buffer, Storage};
pub use types::tensor::Tensor;
#[doc(hidden)]
pub use wording::counted;
#[cfg(feature = "files")]
pub use {
    file::StoreWriter,
    model::diff::{Comparison, Difference, diff},
    model::verify::NonFinite,
    pack::{
        BitsPerWeight, Calibration, Encoding, Harm, Misfit, PackOptions, PackReport, Packed,
        Sensitive, Widened, pack,
    },
    packmat_blobstore::AtomicFile,
};
#[cfg(feature = "files")]
#[doc(hidden)]
pub use {
    model::diff::mean_snr_db,
    pack::{
        Choice, EncodedTensor, ExpertPrior, InputFeedback, PackPlan, RowEncoder, average_by_expert,
        plan_sbs, run_stage, write_sbs,
    },
    packmat_blobstore::{Caveat, SyncedFile},
};

/// The most dimensions in a shape.
pub const MAX_RANK: usize = 32;
/// The most bytes in the name of a tensor or a side file.
pub const MAX_NAME_BYTES: usize = 65_536;
/// The most bytes of names, shapes and string metadata in one file.
pub const MAX_METADATA_BYTES: usize = 100_000_000;
