//! What an `.sbs` file takes besides its tensors' bytes.

use crate::Store;

/// For each blob: its padding, its row in the directory, and its records but for their texts and shapes.
const PER_BLOB: usize = 256 + 32 + 160;
/// For each text: its length and its padding.
const PER_TEXT: usize = 16;
/// The padding at both ends, and the two blobs that list the others.
const PER_FILE: usize = 65_536 + 256 + 2 * PER_BLOB;

/// An upper bound, whatever types the tensors get.
pub(crate) fn most_overhead(store: &Store) -> u64 {
    let text = |text: &str| text.len() + PER_TEXT;
    let pairs = |pairs: &std::collections::BTreeMap<String, String>| {
        pairs.iter().map(|(key, value)| text(key) + text(value)).sum::<usize>()
    };
    let tensors = store
        .entries()
        .iter()
        .map(|entry| PER_BLOB + text(entry.name()) + entry.shape.len() * size_of::<u64>());
    let files = store.files().map(|(name, len)| PER_BLOB + text(name) + len);
    let blobs = store.blobs().map(|(_, len)| PER_BLOB + len);
    let weight_files = store.weight_files().iter();
    let weight_files =
        weight_files.map(|file| text(&file.path) + text(&file.prefix) + pairs(&file.metadata));
    let parts = tensors.chain(files).chain(blobs).chain(weight_files);
    parts.chain([PER_FILE, pairs(store.metadata())]).map(|bytes| bytes as u64).sum()
}
