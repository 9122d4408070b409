//! Products with ggml's block types. The weights are random blocks, which cost no time to encode.

use packmat_kernels::{Activation, Precision, Product};
use packmat_tensor::{Bytes, DType, Entry, Ggml, f16};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

use crate::{
    check_product, check_results, gaussian, in_pool, plain_product, relative_rms, results, targets,
};

/// The least batch that takes the GEMM in every precision.
pub(crate) const GEMM_BATCH: usize = 17;

pub(crate) fn readable() -> impl Iterator<Item = Ggml> {
    Ggml::ALL.iter().copied().filter(|codec| codec.check_readable().is_ok())
}

pub(crate) fn entry_of(codec: Ggml, shape: [usize; 2], bytes: Bytes) -> Entry {
    Entry::from_bytes("w", DType::Ggml(codec), shape, bytes).unwrap()
}

/// Blocks of random bytes whose values have about the same size.
pub(crate) fn random_bytes(codec: Ggml, [rows, cols]: [usize; 2]) -> Vec<u8> {
    let mut rng = SmallRng::seed_from_u64(rows as u64);
    let mut candidates = vec![0; 256 * codec.block_bytes()];
    rng.fill(&mut candidates[..]);
    let values =
        entry_of(codec, [256, codec.block_len()], Bytes::new(candidates.clone())).to_f32().unwrap();
    let is_ordinary =
        |values: &[f32]| (0.1..1e4).contains(&values.iter().map(|value| value.abs()).sum::<f32>());
    let blocks = candidates.chunks(codec.block_bytes()).zip(values.chunks(codec.block_len()));
    let mut ordinary: Vec<_> = blocks.filter(|(_, values)| is_ordinary(values)).collect();
    ordinary
        .sort_by_key(|(_, values)| values.iter().map(|value| value.abs()).sum::<f32>().to_bits());
    // The 8-bit floats are blocks of one value, and must have both signs.
    ordinary.truncate(if codec.block_len() == 1 { 100 } else { 8 });
    let count = rows * cols / codec.block_len();
    (0..count).flat_map(|_| ordinary.choose(&mut rng).unwrap().0).copied().collect()
}

pub(crate) fn random(codec: Ggml, shape: [usize; 2]) -> Entry {
    entry_of(codec, shape, Bytes::new(random_bytes(codec, shape)))
}

#[test]
fn every_type_by_each_route() {
    for codec in readable() {
        // The longer rows are more than the widest record, and not whole records.
        for (cols, batch) in [(512 + codec.block_len(), 1), (256, GEMM_BATCH)] {
            check_product(&random(codec, [17, cols]), &gaussian(batch * cols, 1.0, 1));
        }
    }
}

#[test]
fn shapes_and_batches_across_every_panel() {
    for (codec, rows, cols, batch) in [
        (Ggml::Q4_0, 150, 32, 1),
        (Ggml::Q5_0, 81, 64, 8),
        (Ggml::Q8_0, 16, 576, 2),
        (Ggml::IQ4_NL, 9, 288, 23),
        (Ggml::Q4_1, 3, 32, 261),
        (Ggml::Q4_K, 12, 4096, 1),
        (Ggml::Q6_K, 5, 768, 7),
        (Ggml::Q5_K, 35, 1280, 2),
        (Ggml::Q3_K, 3, 512, 4),
    ] {
        check_product(&random(codec, [rows, cols]), &gaussian(batch * cols, 1.0, 2));
    }
}

#[test]
fn outliers_of_any_size_may_meet_zeros() {
    const COLS: usize = 320;
    let mut bytes = random_bytes(Ggml::Q8_0, [32, COLS]);
    let columns = [0, 37, 38, COLS - 1];
    for row in bytes.chunks_mut(COLS / 32 * 34) {
        columns.iter().for_each(|col| row[col / 32 * 34 + 2 + col % 32] = 0);
    }
    let weights = entry_of(Ggml::Q8_0, [32, COLS], Bytes::new(bytes));
    for outlier in [12.0, 50.0, -1e5, 1e20] {
        let mut x = gaussian(COLS, 1.0, 3);
        columns[..if outlier == 12.0 { 1 } else { 4 }].iter().for_each(|&col| x[col] = outlier);
        check_product(&weights, &x);
    }
}

#[test]
fn outliers_sparse_inputs_and_extreme_magnitudes() {
    for codec in [Ggml::Q4_K, Ggml::Q6_K] {
        let weights = random(codec, [16, 256]);
        let mut x = gaussian(3 * 256, 1.0, 3);
        x[100] = 1e5;
        x[256 + 117] = -300.0;
        x[512..760].fill(0.0);
        check_product(&weights, &x);
        check_product(&weights, &x.repeat(GEMM_BATCH.div_ceil(3)));
    }
    let weights = random(Ggml::Q4_0, [16, 64]);
    for deviation in [0.0, 1e-33, 1e-20, 1e20, 1e33] {
        check_product(&weights, &gaussian(64, deviation, 4));
    }
}

#[test]
fn what_is_not_finite_spoils_only_its_own_results() {
    let mut bytes = random_bytes(Ggml::Q8_0, [20, 64]);
    bytes[3 * 68..][..2].copy_from_slice(&f16::INFINITY.to_le_bytes());
    let weights = entry_of(Ggml::Q8_0, [20, 64], Bytes::new(bytes));
    for bad in [f32::INFINITY, f32::NAN] {
        let mut x = gaussian(2 * 64, 1.0, 5);
        x[64 + 5] = bad;
        let expected = plain_product(&x, &weights.to_f32().unwrap(), 64);
        let same = |(&y, &plain): (&f32, &f64)| match plain {
            _ if plain.is_nan() => y.is_nan(),
            _ if plain.is_infinite() => f64::from(y) == plain,
            _ => relative_rms(&[y], &[plain]) < 1e-4,
        };
        for target in targets() {
            let y = results(Product::of(&weights).unwrap().target(target), &x);
            assert!(y.iter().zip(&expected).all(same), "{bad} on {target}: {y:?}");
        }
    }
}

#[test]
fn the_extreme_levels_and_equal_inputs_do_not_overflow() {
    for codec in readable().filter(|codec| codec.block_len() > 1) {
        // These bytes are ordinary scales, and give the least and the greatest numbers.
        let block = |fill: u8| {
            let mut block = random_bytes(codec, [1, codec.block_len()]);
            let before = entry_of(codec, [1, codec.block_len()], Bytes::new(block.clone()))
                .to_f32()
                .unwrap();
            for at in 0..block.len() {
                let old = std::mem::replace(&mut block[at], fill);
                let after = entry_of(codec, [1, codec.block_len()], Bytes::new(block.clone()))
                    .to_f32()
                    .unwrap();
                let limit = 4.0 * before.iter().map(|value| value.abs()).fold(0.0, f32::max);
                if !after.iter().all(|value| value.abs() <= limit)
                    || after.iter().all(|&value| value == 0.0)
                {
                    block[at] = old;
                }
            }
            block
        };
        let bytes =
            [0x00, 0xFF, 0x77, 0x7F, 0x80].map(|fill| block(fill).repeat(512 / codec.block_len()));
        let weights = entry_of(codec, [5, 512], Bytes::new(bytes.concat()));
        let x = vec![-1.0; GEMM_BATCH * 512];
        let expected = plain_product(&x, &weights.to_f32().unwrap(), 512);
        for target in targets() {
            let product = Product::of(&weights).unwrap().target(target).precision(Precision::Int8);
            for batch in [1, 2, GEMM_BATCH] {
                let y = results(product, &x[..batch * 512]);
                assert!(relative_rms(&y, &expected[..batch * 5]) < 1e-5, "{codec} on {target}");
            }
        }
    }
}

/// The bound of docs/precision.md, for the inputs that are rounded worst: a pair sets the step, and
/// all others lie just short of half a step.
#[test]
fn the_bound_for_any_operands_holds() {
    let mut block = [&f16::ONE.to_le_bytes()[..], &[127; 32]].concat();
    block[2..4].fill(0);
    // The rest of the row only keeps the pair from counting as outliers.
    let zeros = vec![0; 7 * 34];
    let weights = entry_of(Ggml::Q8_0, [1, 256], Bytes::new([block, zeros].concat()));
    for target in targets() {
        let step = if target.pairs_bytes() { 2.0 / 126.0 } else { 1.0 / 127.0 };
        let mut x = [1.0; 256];
        x[2..32].fill(0.499 * step);
        let y =
            results(Product::of(&weights).unwrap().target(target).precision(Precision::Int8), &x);
        let expected = plain_product(&x, &weights.to_f32().unwrap(), 256)[0];
        let share = (f64::from(y[0]) - expected).abs() / (0.008 * 30.0 * 127.0);
        assert!((0.45..1.0).contains(&share), "{target}: {share}");
    }
}

#[test]
fn ranges_of_scaled_rows_with_bias_and_relu() {
    let rows = 75;
    let cols = 64;
    let weights = random(Ggml::MXFP4, [rows, cols]).with_scale(-3.0).unwrap();
    let bias = gaussian(rows, 1.0, 6);
    let whole = Product::of(&weights).unwrap().bias(&bias).activation(Activation::Relu);
    let decoded = weights.to_f32().unwrap();
    let x = gaussian(2 * cols, 1.0, 7);
    for range in [0..rows, 19..50] {
        let mut expected = plain_product(&x, &decoded[range.start * cols..range.end * cols], cols);
        for (y, &bias) in expected.iter_mut().zip(bias[range.clone()].iter().cycle()) {
            *y = (*y + f64::from(bias)).max(0.0);
        }
        check_results(whole.slice_rows(range).unwrap(), &x, &expected);
    }
    let mut found = vec![0.0; 2 * cols];
    whole.slice_rows(30..35).unwrap().look_up_rows(&[4, 1], &mut found).unwrap();
    assert_eq!(found, [34, 31].map(|row| &decoded[row * cols..][..cols]).concat());
}

#[test]
fn results_do_not_depend_on_the_threads() {
    let weights = random(Ggml::Q4_K, [1100, 512]);
    let product = Product::of(&weights).unwrap().precision(Precision::Int8);
    for batch in [1, 4, GEMM_BATCH] {
        let x = gaussian(batch * 512, 1.0, 9);
        assert_eq!(in_pool(3, || results(product, &x)), in_pool(1, || results(product, &x)));
    }
}

/// Another rounding would differ by a thousand times as much as another order of additions does.
#[test]
fn the_rounding_does_not_depend_on_the_batch_even_with_outliers() {
    let rows = 16;
    for codec in readable().filter(|codec| codec.block_len() > 1) {
        let cols = 512 + codec.block_len();
        let mut x = gaussian(GEMM_BATCH * cols, 1.0, 10);
        for (at, outlier) in [(5, 123.456), (60, -98.765), (cols - 3, 55.5), (cols + 200, 70.0)] {
            x[at] = outlier;
        }
        let weights = random(codec, [rows, cols]);
        for target in targets() {
            let product = Product::of(&weights).unwrap().target(target).precision(Precision::Int8);
            let together = Vec::from_iter(results(product, &x).into_iter().map(f64::from));
            for batch in [1, 2] {
                let few = results(product, &x[..batch * cols]);
                assert!(
                    relative_rms(&few, &together[..batch * rows]) < 2e-6,
                    "{codec} on {target}"
                );
            }
        }
    }
}
