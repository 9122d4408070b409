//! Tensors without names: their types, shapes, storage and views. Nothing here reads or writes a file.

#[cfg(feature = "ndarray")]
mod arrays;
pub(crate) mod block_sparse;
pub(crate) mod dense;
pub(crate) mod dtype;
pub(crate) mod fp8;
pub(crate) mod matrix;
pub(crate) mod shape;
pub(crate) mod sparse;
pub(crate) mod storage;
pub(crate) mod tensor;
