#![doc = include_str!("../README.md")]

#[cfg(feature = "ndarray")]
mod arrays;
mod block_sparse;
mod calibration;
mod convert;
mod diff;
mod dtype;
mod entry;
mod error;
mod file;
mod fp8;
mod matrix;
mod pack;
mod progress;
mod scratch;
mod shape;
mod sparse;
mod storage;
mod store;
mod tensor;
mod trellis;
mod unpack;
mod verify;
mod weight_file;

#[doc(hidden)]
pub use block_sparse::BlockWeights;
pub use block_sparse::{Block, BlockSparse, Density};
pub use calibration::Calibration;
pub use diff::{Comparison, Difference, diff, mean_snr_db};
pub use dtype::{DType, Element};
pub use entry::{Entry, Layout};
pub use error::{Error, ErrorKind};
pub use file::StoreWriter;
#[doc(hidden)]
pub use file::toc;
pub use half::{bf16, f16};
pub use matrix::Matrix;
#[doc(hidden)]
pub use pack::PackPlan;
pub use pack::{BitsPerWeight, Encoding, PackOptions, PackReport, Packed, Sensitive, pack};
pub use packmat_blobstore::{AtomicFile, Bytes, Error as ContainerError, Key, include_aligned};
#[doc(hidden)]
pub use packmat_blobstore::{BlobStore, Caveat, SyncedFile};
pub use packmat_codecs::{
    Codec, Distortion, Error as CodecError, Fixed, FixedInt, Ggml, Stream, Target, Trellis,
};
pub use packmat_fields::Error as RecordError;
pub use progress::Progress;
pub use shape::Shape;
pub use sparse::SparseTensor;
pub use storage::{Buffer, Storage};
pub use store::Store;
pub use tensor::Tensor;
pub use verify::NonFinite;
pub use weight_file::WeightFile;

/// The most dimensions in a shape.
pub const MAX_RANK: usize = 32;
/// The most bytes in the name of a tensor or a side file.
pub const MAX_NAME_BYTES: usize = 65_536;
/// The most bytes of names, shapes and string metadata in one file.
pub const MAX_METADATA_BYTES: usize = 100_000_000;
