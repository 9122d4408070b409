//! Containers that gemma.cpp wrote, damaged ones, and atomic replacement.

use std::fs;
use std::io::Write;

use packmat_blobstore::{AtomicFile, BlobStore, BlobWriter, Bytes, Error, Key, Version};
use proptest::prelude::*;
use serde_json::Value;

fn data(name: &str) -> String {
    format!("{}/tests/data/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn rewrite(store: &BlobStore) -> Vec<u8> {
    let mut writer = BlobWriter::new(Vec::new()).unwrap();
    for (key, blob) in store.iter() {
        writer.start(key).unwrap();
        blob.chunks(100).for_each(|piece| writer.append(piece).unwrap());
    }
    writer.finish().unwrap()
}

#[test]
fn reference_containers_read_three_ways_and_write_back() {
    let manifest: Vec<Value> =
        serde_json::from_slice(&fs::read(data("manifest.json")).unwrap()).unwrap();
    assert_eq!(manifest.len(), 5);
    for case in manifest {
        let path = data(case["file"].as_str().unwrap());
        let original = fs::read(&path).unwrap();
        let misaligned =
            Bytes::new([&[0], &original[..]].concat()).slice(1..original.len() + 1).unwrap();
        for bytes in [Bytes::map(&path).unwrap(), Bytes::read(&path).unwrap(), misaligned] {
            let store = BlobStore::new(bytes).unwrap();
            let blobs = case["blobs"].as_array().unwrap();
            assert_eq!(store.iter().len(), blobs.len());
            for ((key, blob), expected) in store.iter().zip(blobs) {
                assert_eq!(key.to_string(), expected["key"]);
                assert_eq!(
                    format!("{:08x}", crc32fast::hash(&store.get(key).unwrap())),
                    expected["crc32"]
                );
                assert!(blob.as_ptr().cast::<u64>().is_aligned());
            }
            assert_eq!(
                store.version(),
                if case["container"] == 1 { Version::V1 } else { Version::V2 }
            );
            assert!(store.version() == Version::V1 || rewrite(&store) == original);
        }
    }
}

#[test]
fn a_file_cut_anywhere_is_truncated() {
    for name in ["sbs/seed_toc.sbs", "sbs/head_toc.sbs"] {
        let whole = Bytes::map(data(name)).unwrap();
        for len in 0..whole.len() {
            let error = BlobStore::new(whole.slice(0..len).unwrap()).unwrap_err();
            assert!(matches!(error, Error::Truncated { .. }), "{name} cut to {len}: {error}");
        }
    }
}

#[test]
fn a_tiny_file_cannot_declare_a_huge_directory() {
    let open = |blobs: u32| {
        let bytes = [&b"SBS\n"[..], &blobs.to_le_bytes(), &64u64.to_le_bytes(), &[0; 48]].concat();
        BlobStore::new(Bytes::new(bytes)).unwrap_err()
    };
    assert!(matches!(open(u32::MAX), Error::TooManyBlobs(_)));
    assert!(matches!(open(1000), Error::Damaged(_)));
}

#[test]
fn the_writer_refuses_what_gemma_cpp_would_not_read() {
    let key = Key::new("a").unwrap();
    let mut writer = BlobWriter::new(Vec::new()).unwrap();
    assert!(matches!(writer.append(b"x"), Err(Error::NoBlob)));
    assert!(matches!(writer.add(key, b""), Err(Error::EmptyBlob(_))));
    writer.add(key, b"x").unwrap();
    assert!(matches!(writer.add(key, b"y"), Err(Error::DuplicateKey(_))));
    assert_eq!(BlobStore::new(Bytes::new(writer.finish().unwrap())).unwrap().iter().len(), 1);
    assert!(["", "a\0", "0123456789abcdefg"].iter().all(|name| Key::new(name).is_err()));
}

#[test]
fn a_replacement_appears_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    fs::write(&path, "old").unwrap();
    let mapped = Bytes::map(&path).unwrap();
    for commit in [false, true] {
        let mut file = AtomicFile::create(&path).unwrap();
        file.write_all(b"new").and_then(|()| file.flush()).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"old");
        if commit {
            file.commit().unwrap()
        } else {
            drop(file)
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
    assert_eq!((&fs::read(&path).unwrap()[..], &mapped[..]), (&b"new"[..], &b"old"[..]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_directory_never_lends_more_than_the_file(back in 1..280usize, byte: u8) {
        let mut bytes = fs::read(data("sbs/head_blobs.sbs"))?;
        let len = bytes.len();
        bytes[len - back] = byte;
        if let Ok(store) = BlobStore::new(Bytes::new(bytes)) {
            prop_assert!(store.iter().map(|(_, blob)| blob.len()).sum::<usize>() < len);
        }
    }
}
