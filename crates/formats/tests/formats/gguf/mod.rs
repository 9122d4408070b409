//! GGUF files against what ggml and llama.cpp make of them.

mod container;
mod decoding;
mod encoding;
mod experts;
mod models;
mod settings;
mod statistics;
mod tensors;
mod tokenizers;

use packmat_formats::Error;
use packmat_formats::gguf;
use packmat_tensor::{Bytes, DType, Entry, Ggml, PackOptions, Store, Tensor};

fn sample(name: &str) -> Store {
    packmat_formats::open(crate::data("gguf").join(name), &Default::default()).unwrap()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// The file, and the notes.
fn written(store: &Store, options: &PackOptions) -> Result<(Vec<u8>, String), Error> {
    let converted = gguf::convert(store, options)?;
    let mut file = Vec::new();
    let report = gguf::pack(&converted.store, &mut file, &converted.options, &())?;
    assert_eq!(report.file_bytes, file.len() as u64);
    Ok((file, converted.notes.join("\n")))
}

fn rewritten(store: &Store, options: &PackOptions) -> Store {
    gguf::read(Bytes::new(written(store, options).unwrap().0)).unwrap()
}

/// Files to start fuzzing from: the containers, a block of every type, and the least of each model.
pub(crate) fn small_files() -> Vec<Vec<u8>> {
    let read = |name: &str| std::fs::read(crate::data("gguf").join(name)).unwrap();
    let keep = PackOptions::default().codec(packmat_tensor::Encoding::Keep);
    let mut files = vec![read("metadata.gguf"), read("edges.gguf"), read("q2_0.gguf")];
    let first_block = |entry: &Entry| {
        let len = entry.dtype().group_len();
        let bytes = entry.stored().unwrap().slice(0..entry.dtype().size_of(len)).unwrap();
        Entry::from_bytes(entry.name(), entry.dtype(), [1, len], bytes).unwrap()
    };
    let floats = Entry::from_bytes(
        "f8",
        DType::Ggml(Ggml::F8_E4M3),
        [2, 64],
        Bytes::new(Vec::from_iter(0..128)),
    );
    for (file, further) in [("blocks.gguf", None), ("lattice.gguf", floats.ok())] {
        let blocks = Store::default()
            .with_entries(sample(file).entries().iter().map(first_block).chain(further));
        files.push(written(&blocks.unwrap(), &keep).unwrap().0);
    }

    for model in ["llama", "gemma3", "granitemoe"] {
        let whole = sample(&format!("models/{model}/model.gguf"));
        let shrunk = |entry: &Entry| {
            let side = |&side: &usize| if side > 300 { side } else { 2 };
            let shape = Vec::from_iter(entry.shape().iter().map(side));
            let shape = if entry.name().starts_with("rope") { vec![1] } else { shape };
            Entry::new(
                entry.name(),
                Tensor::from_values(&shape, vec![1f32; shape.iter().product()]).unwrap(),
            )
        };
        let mut store = whole.with_entries(whole.entries().iter().map(shrunk)).unwrap();
        let mut metadata = gguf::Metadata::of(&store).unwrap().unwrap();
        let lengths = [
            "embedding_length",
            "feed_forward_length",
            "attention.key_length",
            "attention.value_length",
        ];
        for key in lengths.into_iter().chain(["rope.dimension_count"]) {
            metadata.insert(&format!("{model}.{key}"), 2u32);
        }
        for key in ["head_count", "head_count_kv"] {
            metadata.insert(&format!("{model}.attention.{key}"), 1u32);
        }
        for key in
            ["expert_count", "expert_used_count"].into_iter().filter(|_| model == "granitemoe")
        {
            metadata.insert(&format!("{model}.{key}"), 2u32);
        }
        metadata.attach_to(&mut store);
        gguf::to_hugging_face(&store).unwrap();
        files.push(written(&store, &keep).unwrap().0);
    }
    files
}
