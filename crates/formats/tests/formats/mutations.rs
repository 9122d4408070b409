//! A short, seeded run of each fuzz target, and the files that every release must open.

use std::fs;
use std::io::Write;
use std::path::Path;

use packmat_tensor::{
    BlobStore, Block, BlockSparse, Bytes, Codec, DType, Encoding, Entry, Fixed, Key, Matrix,
    PackOptions, SparseTensor, Store, Tensor, Trellis,
};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

use crate::fuzzing::{EVERY_KIND, PARSERS, SPARSE_KEYS};
use crate::{data, packed, tflite};

/// What `version1.sbs` holds. Every codec stores these values exactly.
fn every_kind() -> Result<Store, packmat_tensor::Error> {
    let values: Vec<f32> =
        (0..300).map(|i| [0.0, 3.75, -1.5, 0.0, 0.0, 0.75, 0.0][i % 7]).collect();
    let mut store = Store::default();
    for &codec in Codec::ALL {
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
const TRELLIS_SHAPE: [usize; 2] = [17, 200];

#[test]
fn a_file_of_trellis_coded_matrices_opens_whole() {
    let [rows, cols] = TRELLIS_SHAPE;
    // One column is large enough to be kept.
    let value = |i: usize| (i * i % 251) as f32 * if i % cols == 9 { 0.03 } else { 0.001 };
    let values: Vec<f32> = (0..rows * cols).map(value).collect();
    let stored = Store::open(data("trellis.sbs")).unwrap();
    stored.verify(&()).unwrap();
    for &codec in Trellis::ALL {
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

fn seeds(parser: &str) -> Vec<Vec<u8>> {
    let files = |folder: &str| {
        fs::read_dir(data(folder))
            .unwrap()
            .map(|file| file.unwrap().path())
            .collect::<std::collections::BTreeSet<_>>()
    };
    let small = |folder| {
        files(folder)
            .into_iter()
            .map(|path| fs::read(path).unwrap())
            .filter(|bytes| bytes.len() < 12_000)
            .collect::<Vec<_>>()
    };
    let blob = |key| BlobStore::new(Bytes::new(EVERY_KIND)).unwrap().get(key).unwrap().to_vec();
    let words =
        |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
    let mut seeds = match parser {
        "container" => [small("gemma/sbs"), vec![EVERY_KIND.to_vec()]].concat(),
        "fields" => {
            vec![words(&[14, 1, 2, 1, 3, 64, 0, 96, 1, 1, 1, 0x61, 2, 0xA9C3, 0x3F80_0000])]
        }
        "records" => vec![blob("packmat").split_last_chunk::<4>().unwrap().0.to_vec()],
        "config" => {
            let settings = packmat_formats::gemma::Model::Gemma3_270m
                .stock_config()
                .unwrap()
                .to_hugging_face()
                .unwrap();
            [small("gemma/configs"), vec![settings.into_bytes()]].concat()
        }
        "sparse" => {
            (0..).zip(SPARSE_KEYS).map(|(which, key)| [vec![which], blob(key)].concat()).collect()
        }
        "trellis" => {
            let file = BlobStore::new(Bytes::new(fs::read(data("trellis.sbs")).unwrap())).unwrap();
            let [rows, cols] = TRELLIS_SHAPE.map(|size| size as u8);
            let seed = |(width, codec): (u8, &Trellis)| {
                [&[width, rows, 1, cols, 0][..], &file.get(codec.name()).unwrap()].concat()
            };
            (0..).zip(Trellis::ALL).map(seed).collect()
        }
        "gguf" => crate::gguf::small_files(),
        "edgetpu" => {
            tflite::sample_layers().iter().map(|layer| tflite::model(&[layer], &[0])).collect()
        }
        "checkpoint" => small("fcp"),
        "lyra" => {
            let mut mask = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
            mask.write_all(&1f32.to_le_bytes().repeat(8)).unwrap();
            let layer = |mask: Vec<u8>| {
                [vec![8, mask.len() as u8], vec![0x3C; 8], mask, vec![0x3D; 32]].concat()
            };
            vec![layer(mask.finish().unwrap()), layer(words(&[0, 0x3F80_0000].repeat(4)))]
        }
        _ => {
            let mut file = Vec::new();
            let store = every_kind().unwrap();
            let some = store.with_entries(store.entries()[6..10].to_vec()).unwrap();
            packmat_formats::safetensors::write(&some, &mut file, &()).unwrap();
            let header = "{'descr': '>f2', 'fortran_order': True, 'shape': (2, 3), }";
            vec![
                file,
                [
                    b"\x93NUMPY\x01\x00",
                    &[header.len() as u8, 0][..],
                    header.as_bytes(),
                    &[0x3C; 12],
                ]
                .concat(),
            ]
        }
    };
    // Inputs that once broke a parser.
    if data("fuzz").join(parser).exists() {
        seeds.extend(small(&format!("fuzz/{parser}")));
    }
    seeds
}

#[test]
fn mutated_inputs_open_or_fail_without_panicking() {
    const EDGES: [u32; 8] = [0, 1, 0x7F, 0x100, 0xFFFF, 0x7FFF_FFFF, 0x8000_0000, u32::MAX];
    for (name, parse) in PARSERS {
        let seeds = seeds(name);
        let mut rng = SmallRng::seed_from_u64(1);
        let mut outcomes = [0; 2];
        assert!(seeds.iter().filter(|seed| parse(seed)).count() > 0, "{name}");
        // `cargo xtask fuzz` starts from the same inputs.
        if let Some(corpus) = std::env::var_os("PACKMAT_FUZZ_CORPUS") {
            let folder = Path::new(&corpus).join(name);
            fs::create_dir_all(&folder).unwrap();
            seeds
                .iter()
                .enumerate()
                .for_each(|(i, seed)| fs::write(folder.join(format!("seed-{i}")), seed).unwrap());
        }
        for _ in 0..400 {
            let mut bytes = seeds.choose(&mut rng).unwrap().clone();
            let reach = if rng.random() { bytes.len() } else { bytes.len().min(400) };
            let word = EDGES.choose(&mut rng).unwrap();
            let at = rng.random_range(0..reach);
            match rng.random_range(0..8) {
                0 => bytes.truncate(at),
                1..4 => bytes[at] ^= 1 << rng.random_range(0..8),
                _ => bytes[at / 4 * 4..]
                    .iter_mut()
                    .zip(word.to_le_bytes())
                    .for_each(|(byte, new)| *byte = new),
            }
            outcomes[usize::from(parse(&bytes))] += 1;
        }
        assert!(outcomes.iter().all(|&count| count > 0), "{name}: {outcomes:?}");
    }
}
