//! The numbers that stand for the types of tensors.

use packmat_tensor::{DType, Ggml};

/// The block types know their own numbers.
const PLAIN: [(u32, DType); 8] = [
    (0, DType::F32),
    (1, DType::F16),
    (24, DType::Int8),
    (25, DType::Int16),
    (26, DType::Int32),
    (27, DType::Int64),
    (28, DType::F64),
    (30, DType::Bf16),
];

pub(super) fn all() -> impl Iterator<Item = DType> {
    PLAIN.iter().map(|&(_, dtype)| dtype).chain(Ggml::ALL.iter().copied().map(DType::Ggml))
}

pub(super) fn dtype_of(id: u32) -> Option<DType> {
    let plain = PLAIN.iter().find(|&&(known, _)| known == id).map(|&(_, dtype)| dtype);
    plain.or_else(|| Ggml::from_id(id).map(DType::Ggml))
}

pub(super) fn id_of(dtype: DType) -> Option<u32> {
    match dtype {
        DType::Ggml(codec) => Some(codec.id()),
        _ => PLAIN.iter().find(|&&(_, known)| known == dtype).map(|&(id, _)| id),
    }
}

/// Whether a GGUF file can hold the type.
pub(in crate::gguf) fn has_type(dtype: DType) -> bool {
    id_of(dtype).is_some()
}
