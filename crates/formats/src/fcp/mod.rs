//! Federated Compute's `TensorProto` and its checkpoint. They hold f32, f64, int32, int64, uint64
//! and strings.
//!
//! ```
//! use packmat_formats::fcp;
//! use packmat_formats::tensor::{Bytes, Entry, Store, Tensor};
//!
//! let mut update = Store::default();
//! update.insert(Entry::new("counts", Tensor::from_values([3], vec![1f32, 2.0, 3.0])?))?;
//! let mut file = Vec::new();
//! fcp::write_checkpoint(&update, &mut file, &())?;
//! assert_eq!(fcp::read_checkpoint(Bytes::new(file))?.get("counts")?.to_f32()?, [1.0, 2.0, 3.0]);
//! # Ok::<(), packmat_formats::Error>(())
//! ```

mod checkpoint;
mod proto;

pub use checkpoint::{read_checkpoint, write_checkpoint};
pub use proto::{read_tensor, write_tensor};
