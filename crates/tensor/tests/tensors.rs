//! The storage contract, sparse tensors, and files.

use std::sync::Arc;

use packmat_tensor::*;
use proptest::prelude::*;

fn packed(store: &Store, options: &PackOptions) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    pack(store, &mut bytes, options, &()).map(|_| bytes)
}

fn waves(count: usize) -> Vec<f32> {
    (0..count).map(|i| (i as f32 * 0.7).sin() * (i as f32 * 0.013).cos()).collect()
}

#[test]
fn each_storage_rule_has_its_own_error() {
    let buffer = Buffer::zeroed(64).unwrap();
    let new = |shape: &[usize], range: std::ops::Range<usize>| {
        Tensor::new(DType::F32, shape, &buffer[range])
    };
    assert!(matches!(new(&[2], 0..7).unwrap_err().kind(), ErrorKind::PartialValue { .. }));
    assert!(matches!(
        new(&[2], 1..9).unwrap_err().kind(),
        ErrorKind::Misaligned { alignment: 4, .. }
    ));
    assert!(matches!(
        new(&[3], 0..8).unwrap_err().kind(),
        ErrorKind::Size { needed: 12, bytes: 8, .. }
    ));
    assert!(new(&[1 << 33, 1 << 33], 0..0).is_err() && new(&[1; 33], 0..4).is_err());
    assert_eq!(new(&[], 4..8).unwrap().values::<f32>().unwrap(), [0.0]);
    assert!(new(&[2, 0], 1..1).unwrap().values::<f32>().unwrap().is_empty());
}

#[test]
fn a_part_keeps_its_owner_alive() {
    let owner = Arc::new(vec![1i32, 2, 3]);
    let watcher = Arc::downgrade(&owner);
    let part = Tensor::new(DType::Int32, [3], owner)
        .unwrap()
        .into_shared()
        .into_storage()
        .slice(4..12)
        .unwrap();
    let tensor = Tensor::new(DType::Int32, [2], part).unwrap();
    assert_eq!((tensor.values::<i32>().unwrap(), watcher.strong_count()), (&[2, 3][..], 1));
    drop(tensor);
    assert_eq!(watcher.strong_count(), 0);
}

#[test]
fn the_wrong_type_or_shape_is_named_with_the_right_one() {
    let entry = Entry::new("w", Tensor::from_values([2, 3], vec![0i32; 6]).unwrap());
    assert_eq!(
        entry.values::<f32>().unwrap_err().to_string(),
        "tensor \"w\": it is int32, not f32"
    );
    assert_eq!(
        entry.expect_shape([3, 2]).unwrap_err().to_string(),
        "tensor \"w\": its shape is [2, 3], not [3, 2]"
    );
}

#[test]
fn sparse_indices_are_checked() {
    let new = |indices: &[u64]| {
        let indices = Tensor::from_values([indices.len()], indices.to_vec()).unwrap().into_shared();
        SparseTensor::new(
            [2, 3],
            indices,
            Tensor::from_values([2], vec![7i16, 8]).unwrap().into_shared(),
        )
    };
    for (indices, cause) in
        [(&[1, 6][..], "outside"), (&[4, 4], "twice"), (&[1], "differ in number")]
    {
        assert!(new(indices).unwrap_err().to_string().contains(cause));
    }
    let sparse = new(&[5, 1]).unwrap();
    assert!(sparse.pairs::<i16>().unwrap().eq([(5, 7), (1, 8)]));
    assert_eq!(sparse.to_dense().unwrap().values::<i16>().unwrap(), [0, 8, 0, 0, 0, 7]);
    let mut piece = [0.0; 3];
    Entry::from_sparse("", sparse).read_f32(3, &mut piece).unwrap();
    assert_eq!(piece, [0.0, 0.0, 7.0]);
}

#[test]
fn pruning_keeps_the_largest_blocks() {
    // Six blocks, ragged at both edges, whose values rise with their number.
    let values: Vec<f32> = (0..7 * 11).map(|i| (1 + i / 11 / 4 * 3 + i % 11 / 4) as f32).collect();
    let prune = |values: &[f32], share| {
        BlockSparse::prune(
            Matrix::new(values, 7, 11).unwrap(),
            Density::new(share).unwrap(),
            Block::FourByFour,
            DType::Bf16,
        )
        .unwrap()
    };
    let kept = Entry::from_block_sparse("", prune(&values, 0.5)).to_f32().unwrap();
    assert!(kept.into_iter().eq(values.iter().map(|&x| if x > 3.0 { x } else { 0.0 })));
    for (share, blocks) in [(0.0, 0), (0.34, 2), (1.0, 6)] {
        assert_eq!(prune(&[0.0; 77], share).columns().len(), blocks);
    }
}

#[test]
fn the_policy_spares_vectors_and_embeddings() {
    let entry = |name: &str, shape: &[usize]| {
        Entry::new(name, Tensor::from_values(shape, waves(shape.iter().product())).unwrap())
    };
    let entries = [
        entry("model.embed_tokens.weight", &[4, 8]),
        entry("a.w", &[4, 8]),
        entry("b.w", &[2, 2, 8]),
        entry("norm", &[8]),
    ];
    let store = Store::default().with_entries(entries).unwrap();
    let types = |options: PackOptions| {
        let file = Store::from_bytes(Bytes::new(packed(&store, &options)?))?;
        Ok::<_, Error>(
            file.entries()
                .iter()
                .map(|entry| entry.dtype().to_string())
                .collect::<Vec<_>>()
                .join(" "),
        )
    };
    let nuq = || PackOptions::default().codec(Codec::Nuq);
    assert_eq!(types(PackOptions::default()).unwrap(), "i8 i8 i8 f32");
    assert_eq!(types(nuq()).unwrap(), "i8 nuq nuq f32");
    assert_eq!(
        types(nuq().tensor("*", Codec::F16).tensor("?.w", Codec::Sfp)).unwrap(),
        "f16 sfp sfp f16"
    );
    assert!(types(nuq().tensor("typo", Codec::F16)).unwrap_err().to_string().contains("typo"));
}

#[test]
fn calibration_lowers_the_error_of_the_outputs_on_any_thread_count() {
    let rows = 300;
    let cols = 70;
    let inputs = 400;
    // Neighbouring inputs are alike, and a few are large.
    let x: Vec<f32> = (0..inputs * cols)
        .map(|i| ((i / 5 * 7919 % 1013) as f32).sin() * if i % cols < 5 { 20.0 } else { 1.0 })
        .collect();
    let moments: Vec<f32> = (0..cols * cols)
        .map(|i| x.chunks(cols).map(|x| x[i / cols] * x[i % cols]).sum::<f32>() / inputs as f32)
        .collect();
    let store_of = |shape: &[usize], values: Vec<f32>| {
        Store::default()
            .with_entries([Entry::new("w", Tensor::from_values(shape, values).unwrap())])
            .unwrap()
    };
    let weights = waves(rows * cols);
    let plain = PackOptions::default().codec(Codec::Nuq);
    let model = store_of(&[rows, cols], weights.clone());
    let output_error = |options: PackOptions| {
        let in_pool = |threads| {
            rayon::ThreadPoolBuilder::new()
                .num_threads(threads)
                .build()
                .unwrap()
                .install(|| packed(&model, &options).unwrap())
        };
        let bytes = in_pool(1);
        assert!(bytes == in_pool(3));
        let decoded =
            Store::from_bytes(Bytes::new(bytes)).unwrap().get("w").unwrap().to_f32().unwrap();
        let errors: Vec<f32> = decoded.iter().zip(&weights).map(|(a, b)| a - b).collect();
        errors
            .chunks(cols)
            .flat_map(|e| {
                x.chunks(cols).map(|x| e.iter().zip(x).map(|(e, x)| e * x).sum::<f32>().powi(2))
            })
            .sum::<f32>()
    };
    let with = |statistics| plain.clone().calibration(Calibration::new(statistics));
    let diagonal =
        output_error(with(store_of(&[cols], moments.iter().copied().step_by(cols + 1).collect())));
    assert!(diagonal < 0.7 * output_error(plain.clone()));
    assert!(output_error(with(store_of(&[cols, cols], moments))) < 0.7 * diagonal);
    assert!(packed(&model, &with(store_of(&[cols], vec![f32::NAN; cols]))).is_err());
}

#[test]
fn bytes_are_read_only_in_whole_values_and_groups() {
    let read = |dtype: DType, start, len| {
        let entry = Entry::from_bytes("", dtype, [300], Bytes::new(vec![0; dtype.size_of(300)]));
        entry.unwrap().read_bytes(start, &mut vec![0; len]).is_ok()
    };
    assert!(
        read(DType::F64, 1, 8)
            && read(DType::I8, 128, 132)
            && read(DType::I8, 256, 48)
            && read(DType::F6E2M3, 4, 3)
    );
    assert!(
        !read(DType::F64, 0, 3)
            && !read(DType::I8, 0, 100)
            && !read(DType::F4, 1, 1)
            && !read(DType::F6E2M3, 0, 2)
    );
}

#[test]
fn verify_names_the_first_byte_that_no_encoder_writes() {
    let verify = |reserved: &[usize]| {
        let mut bytes = vec![1; 100_000];
        reserved.iter().for_each(|&index| bytes[index] = 0x80);
        let entry = Entry::from_bytes("w", DType::Sfp, [bytes.len()], Bytes::new(bytes))?;
        Store::default().with_entries([entry])?.verify(&())
    };
    verify(&[]).unwrap();
    assert!(
        verify(&[40_001, 99_999]).unwrap_err().to_string().contains("value 40001 is not valid sfp")
    );
}

#[test]
fn what_a_file_cannot_hold_is_refused_before_anything_is_written() {
    let tensor = Tensor::from_values([1, 1], vec![1f32]).unwrap();
    let layer =
        BlockSparse::from_nonzeros(tensor.matrix().unwrap(), Block::OneByOne, DType::F32).unwrap();
    let layer = Entry::from_block_sparse("w", layer.with_bias(&[2.0]).unwrap());
    let refused = StoreWriter::new(Vec::new(), &()).unwrap().encode(&layer, Codec::I8);
    assert!(refused.unwrap_err().to_string().contains("bias"));

    for (key, bytes) in [("é", "x"), ("packmat", "x"), ("pm#1", "x"), ("w", "x"), ("empty", "")] {
        let mut store = Store::default().with_entries([layer.clone()]).unwrap();
        let mut out = Vec::new();
        store.insert_blob(Key::new(key).unwrap(), Bytes::new(bytes));
        let error = pack(&store, &mut out, &PackOptions::default(), &()).unwrap_err();
        assert!(error.to_string().contains(key) && out.is_empty(), "{error}");
    }
}

#[cfg(feature = "ndarray")]
#[test]
fn arrays_and_tensors_share_their_values() {
    let array =
        ndarray::Array2::from_shape_fn([2, 3], |(row, col)| f16::from_f32((3 * row + col) as f32));
    let address = array.as_ptr();
    assert_eq!(
        Tensor::try_from(array.view()).unwrap().array::<f16>().unwrap(),
        array.view().into_dyn()
    );
    assert!(Tensor::try_from(array.t()).is_err());
    assert_eq!(Tensor::try_from(array).unwrap().array::<f16>().unwrap().as_ptr(), address);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn sparse_and_string_tensors_survive_a_file(name: String, values in prop::collection::vec(-2i64..2, 0..40), strings: Vec<Vec<u8>>) {
        let sparse = SparseTensor::from_dense(&Tensor::from_values([values.len()], &values[..])?)?;
        let entries = [Entry::from_sparse(&name, sparse), Entry::new(format!("{name}2"), Tensor::from_strings([strings.len()], &strings)?)];
        let store = Store::from_bytes(Bytes::new(packed(&Store::default().with_entries(entries)?, &PackOptions::default())?))?;
        let dense = store.get(&name)?.sparse()?.to_dense()?;
        let text = store.entries()[1].tensor()?;
        prop_assert_eq!(dense.values::<i64>()?, values);
        prop_assert!(text.strings()?.eq(&strings));
    }
}

fn model_of(entries: impl IntoIterator<Item = (&'static str, Vec<usize>)>) -> Store {
    let entry = |(name, shape): (&str, Vec<usize>)| {
        let values = waves(shape.iter().product());
        Entry::new(name, Tensor::from_values(shape, values).unwrap())
    };
    Store::default().with_entries(entries.into_iter().map(entry)).unwrap()
}

fn repacked(store: &Store, options: &PackOptions) -> Store {
    Store::from_bytes(Bytes::new(packed(store, options).unwrap())).unwrap()
}

#[test]
fn an_average_keeps_the_shape_of_a_pruned_tensor() {
    let pruning = PackOptions::default().prune("*", Density::new(0.5).unwrap());
    let pruned = repacked(&model_of([("w", vec![8, 4, 16])]), &pruning);
    let mean = average(&[(&pruned, 1.0), (&pruned, 1.0)]).unwrap();
    let entry = mean.get("w").unwrap().expect_shape([8, 4, 16]).unwrap();
    assert_eq!(entry.to_f32().unwrap(), pruned.entries()[0].to_f32().unwrap());
    assert!(average(&[]).unwrap_err().to_string().contains("no models"));
}

#[test]
fn a_matrix_that_has_its_codec_already_is_copied() {
    let model = model_of([("embedding", vec![16, 256]), ("odd", vec![3, 256])]);
    for codec in [Encoding::from(Trellis::Tcq4), Ggml::Q4_0.into()] {
        let once = packed(&model, &PackOptions::default().tensor("*", codec)).unwrap();
        let opened = Store::from_bytes(Bytes::new(once.clone())).unwrap();
        assert!(packed(&opened, &PackOptions::default().codec(codec)).unwrap() == once, "{codec}");
    }
}

#[test]
fn only_what_would_have_been_rounded_counts_as_spared() {
    let router = model_of([("router", vec![4, 64])]);
    let narrow = repacked(&router, &PackOptions::default().tensor("*", Codec::Bf16));
    let spared = |store: &Store| {
        let options = PackOptions::default().codec(Codec::Bf16);
        pack(store, std::io::sink(), &options, &()).unwrap().tensors[0].spared
    };
    assert_eq!([spared(&router), spared(&narrow)], [Some(Sensitive::Router), None]);
}

#[test]
fn no_file_is_written_that_could_not_be_opened() {
    let mut store = Store::default();
    store.weight_files_mut().extend(["a", "b"].map(|path| WeightFile::new(path, "same/")));
    let error = packed(&store, &PackOptions::default()).unwrap_err();
    assert!(error.to_string().contains("the same prefix"), "{error}");
}
