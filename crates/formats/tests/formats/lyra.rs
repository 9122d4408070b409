use std::fs;
use std::io::Write;

use bytemuck::Pod;
use packmat_codecs::FixedInt;
use packmat_formats::lyra::{Compression, read_layer, write_layer};
use packmat_kernels::{Activation, FixedProduct, Product};
use packmat_tensor::{Block, BlockSparse, DType, Fixed, Matrix, Target, bf16};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::Value;

use crate::{assert_fails, list, number, read_json, reference, text};

fn values_at<T: Pod>(bytes: &[u8], offset: &Value, count: usize) -> Vec<T> {
    bytes[number(offset)..]
        .chunks(size_of::<T>())
        .take(count)
        .map(bytemuck::pod_read_unaligned)
        .collect()
}

fn format<T: FixedInt>(name: &str) -> Fixed<T> {
    Fixed::new(name[8..name.len() - 1].parse().unwrap()).unwrap()
}

struct Case<'a> {
    case: &'a Value,
    layer: &'a BlockSparse,
    vectors: &'a [u8],
    padded_rows: usize,
}

impl Case<'_> {
    fn input<T: Pod>(&self) -> Vec<T> {
        values_at(self.vectors, &self.case["x"], number(&self.case["batch"]) * self.layer.cols())
    }

    fn expected<T: Pod>(&self, build: &str) -> Vec<T> {
        let padded = values_at::<T>(
            self.vectors,
            &self.case[build]["y"],
            number(&self.case["batch"]) * self.padded_rows,
        );
        padded
            .chunks(self.padded_rows)
            .flat_map(|vector| &vector[..self.layer.rows()])
            .copied()
            .collect()
    }

    /// For each output, the sum of the magnitudes of its terms.
    fn magnitudes(&self, x: &[f32]) -> Vec<f32> {
        let bias = self.layer.bias().unwrap();
        let row = |x: &[f32], row: usize| {
            self.layer.row(row).map(|(col, w)| (w * x[col]).abs()).sum::<f32>() + bias[row].abs()
        };
        x.chunks(self.layer.cols()).flat_map(|x| (0..bias.len()).map(move |r| row(x, r))).collect()
    }

    fn check_floats(&self) {
        let widen = |halves: Vec<bf16>| halves.into_iter().map(bf16::to_f32).collect::<Vec<_>>();
        let x = if self.case["input"] == "bf16" { widen(self.input()) } else { self.input() };
        let truncated = self.case["output"] == "bf16";
        let expected = if truncated { widen(self.expected("avx2")) } else { self.expected("avx2") };
        let magnitudes = self.magnitudes(&x);
        for target in Target::supported() {
            let mut y = vec![0.0; expected.len()];
            Product::sparse(self.layer)
                .activation((self.case["relu"] == true).then_some(Activation::Relu))
                .target(target)
                .apply(&x, &mut y)
                .unwrap();
            for ((y, expected), magnitude) in y.iter().zip(&expected).zip(&magnitudes) {
                let truncation = if truncated { y.abs() / 128.0 } else { 0.0 };
                assert!(
                    (y - expected).abs() <= 2e-6 * magnitude + truncation,
                    "{y} for {expected} on {target}: {}",
                    self.case
                );
            }
        }
    }

    fn check_integers<T: FixedInt>(&self) {
        let input = format(text(&self.case["input"]));
        let output = format::<T>(text(&self.case["output"]));
        let x = self.input();
        let product =
            FixedProduct::new(self.layer, input, output).unwrap().relu(self.case["relu"] == true);
        let DType::Fixed16(weights) = self.layer.dtype() else { panic!("not fixed16") };
        let shift = weights.product(input).mantissa_bits() - output.mantissa_bits();
        let magnitudes = self.magnitudes(&x.iter().map(|&x| input.decode(x)).collect::<Vec<_>>());
        for (target, build) in
            Target::supported().flat_map(|target| [(target, "avx2"), (target, "generic")])
        {
            let expected: Vec<T> = self.expected(build);
            let mut y = vec![T::zeroed(); expected.len()];
            product.clone().target(target).apply(&x, &mut y).unwrap();
            for ((&y, &expected), magnitude) in y.iter().zip(&expected).zip(&magnitudes) {
                let explained = match text(&self.case[build]["rule"]) {
                    "int-full" => 0,
                    // The bias was rounded to a multiple of four.
                    "int-quarter" => (2 >> shift).max(1),
                    "int-floor" => u32::from(shift > 0),
                    // Floats saturate where integers wrap.
                    _ if self.case["signal"] == "overflow" => continue,
                    _ => 3 + (2e-6 * magnitude / output.decode(T::saturate(1))) as u32,
                };
                assert!(
                    y.into().abs_diff(expected.into()) <= explained,
                    "{build} on {target}: {}",
                    self.case
                );
            }
        }
    }
}

#[test]
#[ignore = "needs PACKMAT_REFERENCE"]
fn real_layers_give_the_original_results() {
    let manifest = read_json(reference("lyra/manifest.json"));
    let folder = reference("lyra/layers");
    let mut exact_cases = 0;
    for spec in list(&manifest["layers"]) {
        let vectors = fs::read(reference("lyra").join(text(&spec["vectors"]))).unwrap();
        let prefix = text(&spec["prefix"]);
        let floats = read_layer(&folder, prefix, DType::F32).unwrap();
        let shape = [floats.rows(), floats.cols(), floats.block().side()];
        assert_eq!(shape, [&spec["rows"], &spec["cols"], &spec["block"][0]].map(number));
        // The original truncates to bf16, where packmat rounds.
        let mut dense =
            packmat_tensor::Entry::from_block_sparse("", floats.clone()).to_f32().unwrap();
        dense
            .iter_mut()
            .for_each(|weight| *weight = f32::from_bits(weight.to_bits() & 0xFFFF_0000));
        let halves = BlockSparse::from_nonzeros(
            Matrix::new(&dense[..], shape[0], shape[1]).unwrap(),
            floats.block(),
            DType::Bf16,
        );
        let halves = halves.unwrap().with_bias(floats.bias().unwrap()).unwrap();
        let mut fixed = None;
        for case in list(&spec["cases"]) {
            let layer = match text(&case["weights"]) {
                "f32" => &floats,
                "bf16" => &halves,
                name => fixed.get_or_insert_with(|| {
                    read_layer(&folder, prefix, DType::Fixed16(format(name))).unwrap()
                }),
            };
            let check =
                Case { case, layer, vectors: &vectors, padded_rows: number(&spec["padded_rows"]) };
            match text(&case["output"]).split('<').next() {
                Some("fixed16") => check.check_integers::<i16>(),
                Some("fixed32") => check.check_integers::<i32>(),
                _ => check.check_floats(),
            }
            exact_cases += usize::from(case["avx2"]["rule"] == "int-full");
        }
    }
    assert!(exact_cases >= 10, "{exact_cases}");
}

#[test]
#[ignore = "needs PACKMAT_REFERENCE"]
fn fixed_point_conversions_match_the_original() {
    let conversions = &read_json(reference("lyra/manifest.json"))["conversions"];
    let bytes = fs::read(reference("lyra/vectors/conversions.bin")).unwrap();
    let offsets = &conversions["offsets"];
    let count = 226;
    let inputs = || values_at::<f32>(&bytes, &offsets["f32"], count).into_iter();
    for name in ["fixed16<0>", "fixed16<4>", "fixed16<15>"] {
        assert!(
            inputs().map(|x| format::<i16>(name).encode(x)).eq(values_at::<i16>(
                &bytes,
                &offsets[name],
                count
            )),
            "{name}"
        );
    }
    for name in ["fixed32<6>", "fixed32<13>"] {
        assert!(
            inputs().map(|x| format::<i32>(name).encode(x)).eq(values_at::<i32>(
                &bytes,
                &offsets[name],
                count
            )),
            "{name}"
        );
    }
}

#[test]
fn a_written_layer_times_the_identity_is_its_masked_weights() {
    let rows = 22;
    let cols = 24;
    let mut rng = SmallRng::seed_from_u64(1);
    let fixed = DType::Fixed16(Fixed::new(5).unwrap());
    // Each layer replaces the one before, whose files are not all overwritten.
    let folder = tempfile::tempdir().unwrap();
    for (block, compression) in
        [(Block::OneByOne, Compression::Raw), (Block::FourByFour, Compression::Gzip)]
    {
        let mut random =
            |count: usize| (0..count).map(|_| rng.random_range(-1.0..1.0)).collect::<Vec<f32>>();
        let weights = random(rows * cols);
        let bias = random(rows);
        let coins = random(rows * cols);
        let side = block.side();
        let mask: Vec<bool> = (0..rows * cols)
            .map(|i| coins[i / cols / side * cols + i % cols / side] > 0.0)
            .collect();
        let identity: Vec<f32> = (0..cols * cols).map(|i| f32::from(i % (cols + 1) == 0)).collect();
        for (dtype, precision) in
            [(DType::F32, 2e-7), (DType::Bf16, 1.0 / 512.0), (fixed, 1.0 / 2048.0)]
        {
            let layer = BlockSparse::from_mask(
                Matrix::new(&weights[..], rows, cols).unwrap(),
                &mask,
                block,
                dtype,
            )
            .unwrap();
            write_layer(&folder, "x_", &layer.with_bias(&bias).unwrap(), compression).unwrap();
            if dtype == fixed {
                let ending = if compression == Compression::Gzip { ".gz" } else { "" };
                fs::remove_file(folder.path().join(format!("x_weights.raw{ending}"))).unwrap();
                assert_fails(read_layer(&folder, "x_", DType::F32), "exponent bits");
            }
            let layer = read_layer(&folder, "x_", dtype).unwrap();
            let mut y = vec![0.0; cols * rows];
            assert_eq!(layer.block(), block);
            Product::sparse(&layer).apply(&identity, &mut y).unwrap();
            for (i, (&weight, &kept)) in weights.iter().zip(&mask).enumerate() {
                assert!(
                    (y[i % cols * rows + i / cols]
                        - bias[i / cols]
                        - if kept { weight } else { 0.0 })
                    .abs()
                        <= precision + 2e-7
                );
            }
        }
    }
}

#[test]
fn each_malformed_file_is_named() {
    let ones = |count: usize| 1f32.to_le_bytes().repeat(count);
    let gzip = |pieces: &[&[u8]]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        pieces.iter().for_each(|piece| encoder.write_all(piece).unwrap());
        encoder.finish().unwrap()
    };
    let read = |name: &str, bytes: Option<Vec<u8>>| {
        let folder = tempfile::tempdir().unwrap();
        for (file, count) in [("bias.raw", 2), ("mask.raw", 8), ("weights.raw", 8)]
            .into_iter()
            .filter(|file| !name.starts_with(file.0))
        {
            fs::write(folder.path().join(file), ones(count)).unwrap();
        }
        bytes.into_iter().for_each(|bytes| fs::write(folder.path().join(name), bytes).unwrap());
        read_layer(&folder, "", DType::F32)
    };
    let zipped = gzip(&[&ones(8)]);
    let cases = [
        ("mask.raw", None, "mask.raw: "),
        ("bias.raw", Some(vec![]), "bias.raw: the file is empty"),
        ("weights.raw", Some(vec![0; 31]), "weights.raw: the file is truncated"),
        ("mask.raw", Some(ones(4)), "mask.raw: it has 4 values for 8"),
        ("mask.raw", Some(2f32.to_le_bytes().repeat(8)), "mask.raw: value 0 is 2"),
        ("bias.raw", Some(ones(3)), "weights.raw: 8 weights do not make 3 rows"),
        (
            "mask.raw.gz",
            Some(zipped[..zipped.len() - 3].to_vec()),
            "mask.raw.gz: the file is truncated",
        ),
        (
            "mask.raw.gz",
            Some([&zipped[..zipped.len() - 8], &[0; 8]].concat()),
            "mask.raw.gz: its gzip stream is damaged",
        ),
        ("mask.raw.gz", Some(zipped.repeat(2)), "mask.raw.gz: more follows"),
        (
            "mask.raw.gz",
            Some(gzip(&[&vec![0; 1 << 20][..]; 129])),
            "mask.raw.gz: its inflated size",
        ),
    ];
    cases.into_iter().for_each(|(name, bytes, cause)| assert_fails(read(name, bytes), cause));
    assert_eq!(read("mask.raw", Some(zipped)).unwrap().density(), 1.0);
    let like_gzip = [0x1F, 0x8B, 0x08, 0x3C];
    assert_eq!(
        read("bias.raw", Some(like_gzip.repeat(2))).unwrap().bias().unwrap(),
        [f32::from_le_bytes(like_gzip); 2]
    );
}
