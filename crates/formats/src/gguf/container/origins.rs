//! What packing has changed about some tensors, so that unpacking can undo it. GGUF has no place for
//! that beside a tensor, so two keys list their names.

use std::collections::HashSet;

use packmat_tensor::{Choice, DType, Entry};

use super::{Array, Metadata, Value};
use crate::Error;

/// The matrices that are stored as the transpose of their model's.
const TRANSPOSED_KEY: &str = "packmat.transposed";
/// The tensors of f32 that got a 16-bit float because a block type would have harmed them. Like those
/// in blocks, they are unpacked as f32.
const FROM_F32_KEY: &str = "packmat.from_f32";

pub(super) fn record(choices: &[Choice<'_>], metadata: &mut Metadata) {
    type Test = fn(&Choice<'_>) -> bool;
    let is_transposed: Test = |choice| choice.entry().is_transposed();
    let is_from_f32: Test = |choice| {
        let is_short = matches!(choice.dtype(), DType::F16 | DType::Bf16);
        is_short && choice.widened().is_some() && choice.entry().source_dtype() == DType::F32
    };
    for (key, belongs) in [(TRANSPOSED_KEY, is_transposed), (FROM_F32_KEY, is_from_f32)] {
        let listed = choices.iter().filter(|choice| belongs(choice));
        let names = Vec::from_iter(listed.map(|choice| choice.entry().name().to_owned()));
        if !names.is_empty() {
            metadata.insert(key, names);
        }
    }
}

/// The tensors with what the keys say of them, and the other keys.
pub(super) fn restore(
    entries: Vec<Entry>,
    metadata: &Metadata,
) -> Result<(Vec<Entry>, Metadata), Error> {
    let keys = [TRANSPOSED_KEY, FROM_F32_KEY];
    let [transposed, from_f32] = keys.map(|key| match metadata.get(key) {
        Some(Value::Array(Array::String(names))) => names.into_iter().collect(),
        _ => HashSet::new(),
    });
    let restored = |mut entry: Entry| {
        if transposed.contains(entry.name()) {
            entry = entry.marked_as_transposed()?;
        }
        if from_f32.contains(entry.name()) {
            entry.with_source_dtype(DType::F32)
        } else {
            Ok(entry)
        }
    };
    let entries = entries.into_iter().map(restored).collect::<Result<_, _>>()?;
    Ok((entries, metadata.without(|key| keys.contains(&key))))
}
