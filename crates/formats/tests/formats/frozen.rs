//! Files that a release wrote, and that every later one must open. None is ever written again, and no
//! list here grows: a new codec or layout gets a new file. `ggml.sbs` is tested with the GGUF samples.

use packmat_tensor::{
    BitsPerWeight, Block, BlockSparse, Bytes, Calibration, Codec, DType, Encoding, Entry, Fixed,
    Key, Matrix, PackOptions, SparseTensor, Store, Tensor, TensorLayout, Trellis,
};

use crate::fuzzing::EVERY_KIND;
use crate::{data, packed};

#[test]
fn the_files_are_those_that_were_released() {
    let checksums = [
        ("version1.sbs", 0xB668B9CC),
        ("trellis.sbs", 0x22355EAD),
        ("ggml.sbs", 0x7014759A),
        ("transposed.sbs", 0x87D626D6),
        ("statistics.safetensors", 0x79BD3A05),
    ];
    for (name, checksum) in checksums {
        assert_eq!(crc32fast::hash(&std::fs::read(data(name)).unwrap()), checksum, "{name}");
    }
}

/// What `version1.sbs` holds. Every codec stores these values exactly.
pub(crate) fn every_kind() -> Result<Store, packmat_tensor::Error> {
    let values: Vec<f32> =
        (0..300).map(|i| [0.0, 3.75, -1.5, 0.0, 0.0, 0.75, 0.0][i % 7]).collect();
    let mut store = Store::default();
    for codec in [Codec::F32, Codec::F16, Codec::Bf16, Codec::I8, Codec::Sfp, Codec::Nuq] {
        let values = if codec == Codec::I8 { vec![0.75; 300] } else { values.clone() };
        let entry = Entry::new(format!("dense.{codec}"), Tensor::encode(codec, [3, 100], &values)?);
        store.insert(entry.with_source_dtype(DType::Bf16)?)?;
    }
    use DType::*;
    let fixed = Fixed16(Fixed::new(3)?);
    let plain =
        [F64, Bool, Int8, UInt8, Int16, UInt16, Int32, UInt32, Int64, UInt64, Complex64, fixed];
    for dtype in plain
        .into_iter()
        .chain([F8E4M3, F8E5M2, F8E8M0, F8E4M3Fnuz, F8E5M2Fnuz, F6E2M3, F6E3M2, F4])
    {
        store.insert(Entry::from_bytes(
            &format!("plain.{dtype}"),
            dtype,
            [2, 1, 2],
            Bytes::new(vec![1; dtype.size_of(4)]),
        )?)?;
    }
    let matrix = Matrix::new(&values[..54], 6, 9)?;
    for (name, block, dtype) in [
        ("blocks.f32", Block::FourByFour, F32),
        ("blocks.bf16", Block::FourByFour, Bf16),
        ("singles.fixed", Block::OneByOne, fixed),
    ] {
        let layer = BlockSparse::from_nonzeros(matrix, block, dtype)?;
        store.insert(Entry::from_block_sparse(
            name,
            if dtype == Bf16 { layer } else { layer.with_bias(&values[..6])? },
        ))?;
    }
    let indices = Tensor::from_values([2], vec![7u64, 2])?;
    let kept = Tensor::from_values([2], vec![-1i32, 5])?;
    store.insert(Entry::from_sparse(
        "sparse",
        SparseTensor::new([3, 3], indices.into_shared(), kept.into_shared())?,
    ))?;
    store.insert(Entry::new("strings", Tensor::from_strings([3], &["ab", "", "é"])?))?;
    store
        .insert(Entry::new("a scalar with a long näme", Tensor::from_values([], vec![2.5f32])?))?;
    store.insert(Entry::new("empty", Tensor::from_values([2, 0], Vec::<f32>::new())?))?;
    store.metadata_mut().insert("format".into(), "pt".into());
    store.insert_file("config.json", Bytes::new("{}"));
    store.insert_file("empty.txt", Bytes::new(""));
    store.insert_blob(Key::new("foreign")?, Bytes::new("kept"));
    Ok(store)
}

#[test]
fn a_file_of_format_version_1_opens_whole() {
    let stored = Store::open(data("version1.sbs")).unwrap();
    let expected = every_kind().unwrap();
    stored.verify(&()).unwrap();
    assert_eq!(stored.entries().len(), expected.entries().len());
    let describe = |entry: &Entry| {
        format!(
            "{entry:?} {} {:?}",
            entry.source_dtype(),
            entry.block_sparse().ok().map(BlockSparse::bias)
        )
    };
    for (a, b) in stored.entries().iter().zip(expected.entries()) {
        assert_eq!(describe(a), describe(b));
        assert!(
            if a.is_numeric() {
                a.to_f32().unwrap() == b.to_f32().unwrap()
            } else {
                a.same_bytes(b).unwrap()
            },
            "{a:?}"
        );
    }
    assert_eq!(stored.get("dense.nuq").unwrap().to_f32().unwrap()[294..297], [0.0, 3.75, -1.5]);
    assert_eq!(
        stored.get("sparse").unwrap().to_f32().unwrap(),
        [0.0, 0.0, 5.0, 0.0, 0.0, 0.0, 0.0, -1.0, 0.0]
    );
    assert_eq!(
        (stored.metadata(), stored.files().collect::<Vec<_>>()),
        (expected.metadata(), vec![("config.json", 2), ("empty.txt", 0)])
    );
    assert_eq!(*stored.blob("foreign").unwrap().unwrap(), *b"kept");
    assert!(*packed(&stored, &PackOptions::default().codec(Encoding::Keep)) == *EVERY_KIND);
}

/// The shape of the matrices in `trellis.sbs`, which have the names of their codecs.
pub(crate) const TRELLIS_SHAPE: [usize; 2] = [17, 200];

#[test]
fn a_file_of_trellis_coded_matrices_opens_whole() {
    let [rows, cols] = TRELLIS_SHAPE;
    // One column is large enough to be kept.
    let value = |i: usize| (i * i % 251) as f32 * if i % cols == 9 { 0.03 } else { 0.001 };
    let values: Vec<f32> = (0..rows * cols).map(value).collect();
    let stored = Store::open(data("trellis.sbs")).unwrap();
    stored.verify(&()).unwrap();
    for codec in [Trellis::Tcq2, Trellis::Tcq3, Trellis::Tcq4, Trellis::Tcq5] {
        let entry = stored.get(codec.name()).unwrap();
        assert_eq!(
            (entry.dtype(), &entry.shape()[..]),
            (DType::Trellis(codec), &TRELLIS_SHAPE[..])
        );
        let errors = entry.to_f32().unwrap().into_iter().zip(&values).map(|(a, b)| a - b);
        let rms = (errors.map(|error| error * error).sum::<f32>() / values.len() as f32).sqrt();
        assert!(rms < 0.22 / (1 << codec.bits()) as f32, "{codec}: {rms}");
    }
}

/// The matrices of `transposed.sbs` are this one of 64 by 16, as their model has it.
fn untransposed_values() -> Vec<f32> {
    (0..64 * 16).map(|i| (i * i % 13) as f32 / 8.0 - 0.75).collect()
}

#[test]
fn a_file_of_transposed_matrices_from_several_weight_files_opens_whole() {
    let stored = Store::open(data("transposed.sbs")).unwrap();
    stored.verify(&()).unwrap();
    let unpacked = stored.unpacked(None).unwrap();
    let matrices = [
        ("dense", TensorLayout::Dense, 0.0),
        ("head/blocks", TensorLayout::BlockSparse, 0.0),
        ("head/trellis", TensorLayout::Trellis, 0.1),
    ];
    assert_eq!(stored.entries().len(), matrices.len());
    for (name, layout, most_error) in matrices {
        let entry = stored.get(name).unwrap();
        assert!(entry.is_transposed() && entry.layout() == layout && **entry.shape() == [16, 64]);
        let restored =
            unpacked.get(name).unwrap().expect_shape([64, 16]).unwrap().to_f32().unwrap();
        for (found, expected) in restored.into_iter().zip(untransposed_values()) {
            assert!((found - expected).abs() <= most_error, "{name}: {found} is not {expected}");
        }
    }
    let [main, head] = stored.weight_files() else { panic!("{:?}", stored.weight_files()) };
    assert_eq!([&main.path, &main.prefix], ["model.safetensors", ""]);
    assert_eq!([&head.path, &head.prefix], ["head/model.safetensors", "head/"]);
    assert_eq!(head.metadata["format"], "pt");
}

/// `statistics.safetensors` has the full moments of `up_proj`, which `gate_proj` shares, the diagonal
/// ones of `down_proj`, and a sensitivity for each. That of `gate_proj` is by far the greatest.
#[test]
fn a_calibration_still_guides_the_widths() {
    let statistics = packmat_formats::open(data("statistics.safetensors"), &Default::default());
    let options = PackOptions::default()
        .bits(BitsPerWeight::new(3.8).unwrap())
        .calibration(Calibration::new(statistics.unwrap()));
    let matrix = Tensor::from_values([16, 64], untransposed_values()).unwrap();
    let names = ["up_proj", "gate_proj", "down_proj"];
    let model = Store::default().with_entries(names.map(|name| Entry::new(name, matrix.clone())));
    let report = packmat_tensor::pack(&model.unwrap(), std::io::sink(), &options, &()).unwrap();
    assert!(report.uncalibrated.is_empty() && report.unmeasured.is_empty());
    let [up, gate, down] = &report.tensors[..] else { panic!("{report:?}") };
    assert!(gate.bytes > up.bytes.max(down.bytes), "{report:?}");
}
