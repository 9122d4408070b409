//! Federated Compute's `TensorProto` and its checkpoint. They hold f32, f64, int32, int64, uint64
//! and strings.

mod checkpoint;
mod proto;

pub(crate) use checkpoint::read_with_notes;
pub use checkpoint::{read_checkpoint, write_checkpoint};
pub use proto::{read_tensor, write_tensor};
