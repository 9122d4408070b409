//! How a tensor's blob is to be read.

use packmat_codecs::trellis::TrellisGeometry;

use super::manifest;
use crate::model::entry::Content;
use crate::{DType, Entry};

/// The fields of a tensor's record that depend on its encoding.
#[derive(Clone, Copy)]
pub(crate) struct Form {
    pub(crate) dtype: DType,
    pub(crate) scale: f32,
    pub(crate) bytes: usize,
    pub(super) layout: u32,
    /// As [`TensorRecord::kept`](manifest::TensorRecord::kept).
    pub(crate) kept: usize,
    pub(super) block_side: usize,
    pub(super) has_bias: bool,
}

impl Form {
    pub(super) fn dense(dtype: DType, scale: f32, bytes: usize) -> Self {
        Self {
            dtype,
            scale,
            bytes,
            layout: manifest::DENSE,
            kept: 0,
            block_side: 0,
            has_bias: false,
        }
    }

    pub(crate) fn trellis(geometry: TrellisGeometry) -> Self {
        let dense = Self::dense(DType::Trellis(geometry.codec), 1.0, geometry.bytes());
        Self { layout: manifest::TRELLIS, kept: geometry.kept, ..dense }
    }

    /// That of an entry as it is.
    pub(super) fn of(entry: &Entry) -> Self {
        let dense = Self::dense(entry.dtype, entry.scale, entry.stored_bytes());
        match &entry.content {
            Content::BlockSparse(matrix) => Self {
                layout: manifest::BLOCK_SPARSE,
                kept: matrix.kept_blocks(),
                block_side: matrix.block().side(),
                has_bias: matrix.bias().is_some(),
                ..dense
            },
            Content::Sparse(tensor) => {
                Self { layout: manifest::SPARSE, kept: tensor.indices().len(), ..dense }
            }
            Content::Trellis(stored) => Self::trellis(stored.geometry),
            Content::Stored(_) | Content::Computed(..) | Content::Unknown(_) => dense,
        }
    }
}
