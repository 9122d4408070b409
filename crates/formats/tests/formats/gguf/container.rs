//! Headers, metadata and split files.

use std::fs;

use packmat_formats::gguf::{self, Metadata, Value};
use packmat_tensor::{Bytes, DType, Encoding, Entry, PackOptions, Store};
use serde_json::json;

use super::{rewritten, sample, written};
use crate::{assert_fails, data, list, number, packed, read_json, text};

/// As the reference files have it.
fn described(value: &Value) -> serde_json::Value {
    use gguf::Array;
    let Value::Array(array) = value else {
        return serde_json::from_str(&json!(value).to_string()).unwrap();
    };
    let items = match array {
        Array::Array(inner) => {
            inner.iter().map(|inner| described(&Value::Array(inner.clone()))).collect()
        }
        _ => json!(array),
    };
    json!({ "of": array.item_type_name(), "items": items })
}

pub(super) fn keys(store: &Store) -> Vec<(String, Value)> {
    let metadata = Metadata::of(store).unwrap().unwrap();
    metadata.keys().map(|key| (key.into(), metadata.get(key).unwrap())).collect()
}

fn assert_same_tensors(a: &Store, b: &Store) {
    assert_eq!(a.entries().len(), b.entries().len());
    for (a, b) in a.entries().iter().zip(b.entries()) {
        assert!(a.name() == b.name() && a.same_bytes(b).unwrap(), "{a:?} against {b:?}");
    }
}

#[test]
fn every_kind_of_key_and_tensor() {
    for name in ["metadata", "edges"] {
        let expected = read_json(data(&format!("gguf/{name}.json")));
        let file = Bytes::map(data(&format!("gguf/{name}.gguf"))).unwrap();
        let store = gguf::read(file.clone()).unwrap();
        let describe = |(key, value): &(String, Value)| json!({ "key": key, "type": value.type_name(), "value": described(value) });
        assert_eq!(Vec::from_iter(keys(&store).iter().map(describe)), list(&expected["keys"]));
        assert_eq!(store.metadata()["general.architecture"], "test");

        assert_eq!(store.entries().len(), list(&expected["tensors"]).len());
        for (entry, expected_tensor) in store.entries().iter().zip(list(&expected["tensors"])) {
            assert_eq!(entry.name(), text(&expected_tensor["name"]));
            assert!(
                entry
                    .shape()
                    .iter()
                    .rev()
                    .copied()
                    .eq(list(&expected_tensor["dimensions"]).iter().map(number))
            );
            assert!(
                entry
                    .to_f32()
                    .unwrap()
                    .into_iter()
                    .eq((0..entry.shape().count()).map(|index| index as f32))
            );
            if entry.shape().count() > 0 {
                let offset = number(&expected["data_start"]) + number(&expected_tensor["offset"]);
                assert_eq!(
                    entry.stored().unwrap().as_ptr(),
                    file[offset..].as_ptr(),
                    "it was copied"
                );
            }
        }
    }
}

#[test]
fn a_file_of_ggml_is_written_again_byte_for_byte() {
    for name in ["blocks.gguf", "opaque.gguf", "models/gemma3/model.gguf"] {
        let keep = PackOptions::default().codec(Encoding::Keep);
        let by_way_of_sbs = Store::from_bytes(packed(&sample(name), &keep)).unwrap();
        for store in [sample(name), by_way_of_sbs] {
            let (file, _) = written(&store, &keep).unwrap();
            assert!(file == fs::read(data("gguf").join(name)).unwrap(), "{name}");
        }
    }
}

#[test]
fn odd_files_are_written_in_the_usual_form_or_refused() {
    let keep = PackOptions::default().codec(Encoding::Keep);
    let odd = sample("edges.gguf");
    let usual = rewritten(&odd, &keep);
    assert_same_tensors(&odd, &usual);
    let mut expected = keys(&odd);
    expected.retain(|(key, _)| key != "general.alignment");
    assert_eq!(keys(&usual), expected);
    assert_fails(written(&sample("metadata.gguf"), &keep), "array of arrays");
}

#[test]
fn string_metadata_is_kept_both_ways() {
    let mut store = sample("quantized.gguf");
    store.metadata_mut().insert("format".into(), "größe".into());
    assert_eq!(rewritten(&store, &PackOptions::default()).metadata(), store.metadata());
}

#[test]
fn a_split_model_opens_from_any_part() {
    let whole = sample("models/llama/model.gguf");
    let names = ["llama-00001-of-00002.gguf", "llama-00002-of-00002.gguf"];
    for name in names {
        let joined = sample(&format!("split/{name}"));
        assert_same_tensors(&joined, &whole);
        assert_eq!(keys(&joined), keys(&whole));
    }

    let folder = tempfile::tempdir().unwrap();
    let first = fs::read(data("gguf/split").join(names[0])).unwrap();
    let open_as = |name: &str| {
        fs::write(folder.path().join(name), &first).unwrap();
        packmat_formats::open(folder.path().join(name), &Default::default())
    };
    assert_fails(open_as("renamed.gguf"), "ends in -00001-of-00002.gguf");
    assert_fails(open_as(names[0]), "part 2 of 2 is missing");
    fs::write(folder.path().join(names[1]), &first).unwrap();
    assert_fails(open_as(names[0]), "it is not part 2 of 2");
    assert_fails(gguf::read(Bytes::new(first)), "part 1 of 2");
}

/// A file of version 3 with these keys and tensors, and 64 bytes of data.
fn file(keys: &[Vec<u8>], tensors: &[Vec<u8>]) -> Vec<u8> {
    let counts = [tensors.len(), keys.len()].map(|count| (count as u64).to_le_bytes());
    let mut bytes =
        [&b"GGUF\x03\0\0\0"[..], counts.as_flattened(), &keys.concat(), &tensors.concat()].concat();
    bytes.resize(bytes.len().next_multiple_of(32) + 64, 0);
    bytes
}

fn string(text: &[u8]) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text].concat()
}

fn key(name: &str, kind: u32, value: &[u8]) -> Vec<u8> {
    [&string(name.as_bytes()), &kind.to_le_bytes()[..], value].concat()
}

fn vector(name: &str, len: u64, kind: u32, offset: u64) -> Vec<u8> {
    let rank = 1u32.to_le_bytes();
    [
        &string(name.as_bytes()),
        &rank[..],
        &len.to_le_bytes(),
        &kind.to_le_bytes(),
        &offset.to_le_bytes(),
    ]
    .concat()
}

/// That count stands where safetensors has the `{` of its header.
#[test]
fn a_file_of_123_tensors_is_not_taken_for_safetensors() {
    let tensors = Vec::from_iter((0..123).map(|index| vector(&format!("w{index}"), 0, 0, 0)));
    let bytes = file(&[], &tensors);
    assert_eq!(bytes[8], b'{');
    assert_eq!(gguf::read(Bytes::new(bytes)).unwrap().entries().len(), 123);
}

#[test]
fn attached_metadata_replaces_the_old() {
    let mut store = Store::default();
    for key in ["old", "new"] {
        let mut metadata = Metadata::default();
        metadata.insert(key, "text");
        metadata.attach_to(&mut store);
    }
    assert_eq!(Vec::from_iter(store.metadata().keys()), ["new"]);
}

#[test]
fn damage_and_limits_are_named() {
    let array = |kind: u32, count: u64| [&kind.to_le_bytes()[..], &count.to_le_bytes()].concat();
    let with_byte = |at: usize, byte: u8| {
        let mut bytes = file(&[], &[]);
        bytes[4..8].fill(0);
        bytes[at] = byte;
        bytes
    };
    let with_count = |at: usize| {
        let mut bytes = file(&[], &[]);
        bytes[at + 5] = 1;
        bytes
    };
    for (bytes, cause) in [
        (with_byte(4, 1), "version 1"),
        (with_byte(4, 4), "version 4"),
        (with_byte(7, 3), "big-endian"),
        (with_count(8), "number of tensors"),
        (with_count(16), "number of keys"),
        (file(&[key("a", 0, &[1]), key("a", 0, &[2])], &[]), "\"a\" twice"),
        (file(&[key("a", 13, &[])], &[]), "unknown type 13"),
        (file(&[key("a", 9, &array(8, u64::MAX))], &[]), "truncated"),
        (file(&[key("a", 9, &array(9, 1).repeat(20))], &[]), "depth of its arrays"),
        (file(&[key("general.alignment", 4, &[0; 4])], &[]), "general.alignment"),
        (file(&[], &[vector("w", 17, 0, 0)]), "truncated"),
        (file(&[], &[vector("w", 1, 0, u64::MAX)]), "truncated"),
        (file(&[], &[vector("w", u64::MAX, 0, 0)]), "more values than"),
        (file(&[], &[vector("w", 33, 2, 0)]), "blocks of 32"),
        (file(&[], &[vector("a", 9, 0, 0), vector("b", 1, 0, 32)]), "overlap"),
        (file(&[], &[vector("a", 1, 0, 0), vector("b", 1, 0, 0)]), "overlap"),
        (file(&[], &[vector("w", 1, 0, 0), vector("w", 1, 0, 32)]), "two tensors"),
    ] {
        assert_fails(gguf::read(Bytes::new(bytes)), cause);
    }
    let whole = fs::read(data("gguf/edges.gguf")).unwrap();
    for len in 0..whole.len() - 2 {
        assert_fails(gguf::read(Bytes::new(whole[..len].to_vec())), "truncated");
    }
}

#[test]
fn a_type_of_another_program_and_a_broken_string_are_listed() {
    let bytes = file(
        &[key("a", 8, &string(b"x\xFF"))],
        &[vector("new", 256, 144, 0), vector("w", 1, 0, 32)],
    );
    let store = gguf::read(Bytes::new(bytes)).unwrap();
    assert_eq!(Vec::from_iter(store.entries().iter().map(Entry::stored_bytes)), [32, 4]);
    assert_fails(store.entries()[0].to_f32(), "ggml type 144");
    assert_eq!(keys(&store)[0].1, "x\u{FFFD}".into());
    let (again, _) = written(&store.only(&["w"]), &PackOptions::default()).unwrap();
    assert!(again.windows(2).any(|pair| pair == b"x\xFF"));
}

/// `ggml.sbs` is never written again. It has the first block of each type's sample, and the keys of `metadata.gguf`.
#[test]
fn an_sbs_file_with_ggmls_types_opens_whole() {
    let stored = Store::open(crate::data("ggml.sbs")).unwrap();
    stored.verify_checksums().unwrap();
    let samples = ["blocks.gguf", "q2_0.gguf", "opaque.gguf"].map(sample);
    for entry in stored.entries() {
        let whole = samples.iter().find_map(|sample| sample.get(entry.name()).ok()).unwrap();
        let DType::Ggml(codec) = whole.dtype() else { panic!("{whole:?}") };
        assert_eq!(
            (entry.dtype(), &entry.shape()[..]),
            (whole.dtype(), &[1, codec.block_len()][..])
        );
        assert_eq!(entry.stored().unwrap()[..], whole.stored().unwrap()[..codec.block_bytes()]);
    }
    assert_eq!(stored.entries().len(), 27);

    let keys = |store: &Store| {
        let metadata = Metadata::of(store).unwrap().unwrap();
        Vec::from_iter(metadata.keys().map(|key| format!("{key}: {:?}", metadata.get(key))))
    };
    assert_eq!(keys(&stored), keys(&sample("metadata.gguf")));
}
