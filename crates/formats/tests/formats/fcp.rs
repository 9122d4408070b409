use packmat_formats::fcp;
use packmat_tensor::{Bytes, DType, Entry, PackOptions, Store, Tensor};
use serde_json::{Value, json};

use crate::{assert_fails, data, list, packed, read_json, text};

fn check(entry: &Entry, expected: &Value) {
    let tensor = entry.tensor().unwrap();
    let (name, values) = match entry.dtype() {
        DType::F32 => ("DT_FLOAT", json!(tensor.values::<f32>().unwrap())),
        DType::F64 => ("DT_DOUBLE", json!(tensor.values::<f64>().unwrap())),
        DType::Int32 => ("DT_INT32", json!(tensor.values::<i32>().unwrap())),
        DType::Int64 => {
            ("DT_INT64", tensor.values::<i64>().unwrap().iter().map(i64::to_string).collect())
        }
        DType::UInt64 => {
            ("DT_UINT64", tensor.values::<u64>().unwrap().iter().map(u64::to_string).collect())
        }
        _ => ("DT_STRING", tensor.strings().unwrap().map(String::from_utf8_lossy).collect()),
    };
    assert_eq!(
        json!([name, entry.name(), entry.shape()[..], values]),
        json!(["dtype", "name", "shape", "values"].map(|key| &expected[key]))
    );
}

#[test]
fn samples_get_their_verdicts_and_are_written_back() {
    let manifest = read_json(data("fcp/manifest.json"));
    assert_eq!(list(&manifest["files"]).len(), 15);
    for case in list(&manifest["files"]) {
        let bytes = Bytes::map(data("fcp").join(text(&case["file"]))).unwrap();
        let mut written = Vec::new();
        if let Some(tensors) = case["tensors"].as_array() {
            let store = fcp::read_checkpoint(bytes.clone()).unwrap();
            assert_eq!(store.entries().len(), tensors.len());
            store
                .entries()
                .iter()
                .zip(tensors)
                .for_each(|(entry, expected)| check(entry, expected));
            let through_sbs =
                packed(&store, &PackOptions::default().codec(packmat_tensor::Codec::F32));
            fcp::write_checkpoint(&Store::from_bytes(through_sbs).unwrap(), &mut written, &())
                .unwrap();
        } else if case["expect"] == "accept" {
            let entry = fcp::read_tensor(bytes.clone()).unwrap();
            check(&entry, case);
            fcp::write_tensor(&entry, &mut written).unwrap();
        } else {
            assert!(fcp::read_tensor(bytes.clone()).is_err(), "{case}");
        }
        if case["values_in"] == "content" || case["tensors"].is_array() {
            assert_eq!(written, *bytes, "{case}");
        }
    }
}

#[test]
fn cuts_and_bad_names_are_refused() {
    let whole = Bytes::map(data("fcp/checkpoint.fcv1")).unwrap();
    let tensors = fcp::read_checkpoint(whole.clone()).unwrap().entries().len();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cut");
    for len in 0..whole.len() {
        std::fs::write(&path, &whole[..len]).unwrap();
        match packmat_formats::open(&path, &Default::default()) {
            // Any part of the end marker shows that nothing is missing.
            Ok(opened) => assert!(len > whole.len() - 4 && opened.entries().len() == tensors),
            failure => assert_fails(failure, "truncated"),
        }
    }
    let (body, end) = whole.split_at(whole.len() - 4);
    assert_fails(fcp::read_checkpoint(Bytes::new([body, &body[4..], end].concat())), "two tensors");
    assert_fails(
        fcp::read_checkpoint(Bytes::new([&body[..4], &[0], &body[17..], end].concat())),
        "empty",
    );

    let write = |entry| {
        fcp::write_checkpoint(&Store::default().with_entries([entry]).unwrap(), Vec::new(), &())
    };
    assert_fails(write(Entry::new("", Tensor::from_values([], vec![1f32]).unwrap())), "empty name");
    assert_fails(
        write(Entry::new("bytes", Tensor::from_values([], vec![1u8]).unwrap())),
        "no uint8",
    );
}
