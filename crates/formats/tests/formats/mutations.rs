//! A short, seeded run of each fuzz target.

use std::fs;
use std::io::Write;
use std::path::Path;

use packmat_tensor::{BlobStore, Bytes, Trellis};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

use crate::frozen::{TRELLIS_SHAPE, every_kind};
use crate::fuzzing::{EVERY_KIND, PARSERS, SPARSE_KEYS};
use crate::{data, tflite};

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
