//! The label that llama.cpp and other tools show for a file's types.

use std::collections::BTreeMap;

use packmat_tensor::{DType, Entry, Ggml, Store};

use super::Metadata;

pub(super) const KEY: &str = "general.file_type";

/// For each type, the label of llama.cpp's smallest recipe in which most weights have it.
const LABELS: [(DType, u32); 20] = [
    (DType::F32, 0),
    (DType::F16, 1),
    (DType::Ggml(Ggml::Q4_0), 2),
    (DType::Ggml(Ggml::Q4_1), 3),
    (DType::Ggml(Ggml::Q8_0), 7),
    (DType::Ggml(Ggml::Q5_0), 8),
    (DType::Ggml(Ggml::Q5_1), 9),
    (DType::Ggml(Ggml::Q3_K), 11),
    (DType::Ggml(Ggml::Q4_K), 14),
    (DType::Ggml(Ggml::Q5_K), 16),
    (DType::Ggml(Ggml::Q6_K), 18),
    (DType::Ggml(Ggml::IQ2_XXS), 19),
    (DType::Ggml(Ggml::IQ2_XS), 20),
    (DType::Ggml(Ggml::Q2_K), 21),
    (DType::Ggml(Ggml::IQ3_XXS), 23),
    (DType::Ggml(Ggml::IQ4_NL), 25),
    (DType::Ggml(Ggml::IQ3_S), 26),
    (DType::Ggml(Ggml::IQ2_S), 29),
    (DType::Ggml(Ggml::IQ4_XS), 30),
    (DType::Bf16, 32),
];

/// `metadata` with the label of the type that most weights of the layers have, if that has one.
pub(super) fn labelled<'a>(
    metadata: &Metadata,
    tensors: impl Iterator<Item = (&'a Entry, DType)>,
) -> Metadata {
    let mut values_by_label = BTreeMap::new();
    for (entry, dtype) in tensors.filter(|(entry, _)| entry.name().starts_with("blk.")) {
        let label = LABELS.iter().find(|&&(known, _)| known == dtype).map(|&(_, label)| label);
        *values_by_label.entry(label).or_insert(0) += entry.shape().count();
    }
    let mut metadata = metadata.without(|key| key == KEY);
    if let Some((Some(label), _)) = values_by_label.into_iter().max_by_key(|&(_, values)| values) {
        metadata.insert(KEY, label);
    }
    metadata
}

/// Gives `store` metadata with a new label. Any strings that its caller has changed stay so.
pub(super) fn attach(metadata: &Metadata, store: &mut Store) {
    let strings = store.metadata().clone();
    metadata.attach_to(store);
    store.metadata_mut().extend(strings);
}
