//! Products with trellis-coded weights. The weights are random bytes, which cost no time to encode.

use packmat_codecs::trellis::TrellisGeometry;
use packmat_kernels::{Activation, Precision, Product};
use packmat_tensor::{Bytes, Entry, Shape, Trellis, bf16, f16};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::{
    check_product, check_results, gaussian, in_pool, plain_product, relative_rms, results, targets,
};

/// A matrix that keeps its first and its last column, laid out as docs/codecs.md says.
pub(crate) fn random_bytes(codec: Trellis, rows: usize, cols: usize) -> (TrellisGeometry, Vec<u8>) {
    let mut rng = SmallRng::seed_from_u64(rows as u64);
    let kept = [0, cols - 1];
    let geometry = TrellisGeometry { codec, rows, cols, kept: kept.len() };
    let mut bytes = vec![0; geometry.bundles() * geometry.bundle_lines() * 64];
    rng.fill(&mut bytes[..]);
    let mut scale = || rng.random_range(0.5..1.0) * if rng.random() { 1.0 } else { -1.0 };
    for _ in 0..geometry.bundles() {
        bytes.extend((0..16).flat_map(|_| bf16::from_f32(scale() / 512.0).to_le_bytes()));
        bytes.extend((0..16 * kept.len()).flat_map(|_| f16::from_f32(scale()).to_le_bytes()));
    }
    for col in 0..geometry.padded_cols() {
        let is_coded = col < cols && !kept.contains(&col);
        bytes.extend(bf16::from_f32(if is_coded { scale() } else { 0.0 }).to_le_bytes());
    }
    for col in kept {
        bytes.extend([(col as u32).to_le_bytes(), scale().to_le_bytes()].concat());
    }
    (geometry, bytes)
}

pub(crate) fn entry_of(
    TrellisGeometry { codec, rows, cols, kept }: TrellisGeometry,
    bytes: Bytes,
) -> Entry {
    Entry::from_trellis("w", codec, Shape::new([rows, cols]).unwrap(), kept, bytes).unwrap()
}

pub(crate) fn random(codec: Trellis, rows: usize, cols: usize) -> Entry {
    let (geometry, bytes) = random_bytes(codec, rows, cols);
    entry_of(geometry, Bytes::new(bytes))
}

#[test]
fn every_width_at_every_count_of_planes() {
    for &codec in Trellis::ALL {
        let weights = random(codec, 17, 300);
        for batch in 1..=5 {
            check_product(&weights, &gaussian(batch * 300, 1.0, 1));
        }
    }
}

#[test]
fn shapes_and_batches_across_every_tile() {
    for (rows, cols, batch) in [
        (150, 3, 1),
        (81, 64, 8),
        (1, 129, 13),
        (33, 256, 7),
        (16, 577, 2),
        (5, 5, 260),
        (12, 9000, 1),
    ] {
        check_product(&random(Trellis::Tcq3, rows, cols), &gaussian(batch * cols, 1.0, 2));
    }
}

#[test]
fn outliers_and_extreme_magnitudes() {
    let weights = random(Trellis::Tcq4, 32, 320);
    for (col, outlier) in [(0, 1e5), (100, 1e5), (100, 50.0)] {
        let mut x = gaussian(320, 1.0, 3);
        x[col] = outlier;
        check_product(&weights, &x);
    }
    for deviation in [0.0, 1e-35, 1e-30, 1e-24, 1e27, 1e33] {
        check_product(&weights, &gaussian(320, deviation, 4));
    }
}

#[test]
fn an_input_that_is_not_finite_spoils_only_its_own_results() {
    let weights = random(Trellis::Tcq2, 20, 70);
    let decoded = weights.to_f32().unwrap();
    for (col, bad) in [(5, f32::INFINITY), (69, f32::NEG_INFINITY), (5, f32::NAN), (0, f32::NAN)] {
        let mut x = gaussian(2 * 70, 1.0, 5);
        x[70 + col] = bad;
        let expected = plain_product(&x, &decoded, 70);
        for target in targets() {
            let y = results(Product::of(&weights).unwrap().target(target), &x);
            assert!(relative_rms(&y[..20], &expected[..20]) < 1e-6, "{target}");
            let same =
                |(&y, &plain): (&f32, &f64)| f64::from(y) == plain || y.is_nan() && plain.is_nan();
            assert!(y[20..].iter().zip(&expected[20..]).all(same), "{bad} on {target}: {y:?}");
        }
    }
}

/// The bound of docs/precision.md, for the inputs that are rounded worst: one transformed value
/// sets the step, and all others lie just short of half a step.
#[test]
fn the_bound_for_any_operands_holds() {
    let geometry = TrellisGeometry { codec: Trellis::Tcq3, rows: 1, cols: 64, kept: 0 };
    let ones = bf16::ONE.to_le_bytes().repeat(16 + 64);
    // Every number is 0, so every level is the lowest.
    let weights = entry_of(geometry, Bytes::new([vec![0; 6 * 64], ones].concat()));
    let sum_of_levels = 64.0 * 63.5;
    for (precision, e, half_step) in [
        (Precision::Int8, 0.008, 254f32.powi(-1)),
        (Precision::Fast, 0.001, 254f32.powi(-2)),
        (Precision::Exact, 0.0001, 254f32.powi(-3)),
    ] {
        // Their transform is 1, and then 63 times `small`.
        let small = 0.99 * half_step;
        let mut x = [(1.0 - small) / 64.0; 64];
        x[0] += small;
        let expected = plain_product(&x, &weights.to_f32().unwrap(), 64)[0];
        for target in targets() {
            let y = results(Product::of(&weights).unwrap().target(target).precision(precision), &x);
            let share = (f64::from(y[0]) - expected).abs() / (e * sum_of_levels);
            assert!(share < 1.0, "{precision} on {target}: {share}");
            assert!(share > 0.4 || precision != Precision::Int8, "the case is too easy: {share}");
        }
    }
}

#[test]
fn the_highest_levels_and_equal_inputs_do_not_overflow() {
    let geometry = TrellisGeometry { codec: Trellis::Tcq3, rows: 1, cols: 64, kept: 0 };
    let ones = bf16::ONE.to_le_bytes().repeat(16 + 64);
    // Two odd numbers negate all the zeros that follow, which makes those the highest level.
    let lines = [vec![1 << 5 | 1 << 2; 64], vec![0; 5 * 64]].concat();
    let weights = entry_of(geometry, Bytes::new([lines, ones].concat()));
    for sign in [1.0, -1.0] {
        // The transform turns this into equal values.
        let mut x = [0.0; 64];
        x[0] = sign;
        check_product(&weights, &x);
        check_product(&weights, &x.repeat(5));
    }
}

#[test]
fn ranges_of_rows_with_bias_and_relu() {
    let rows = 75;
    let cols = 64;
    let weights = random(Trellis::Tcq5, rows, cols);
    let bias = gaussian(rows, 1.0, 6);
    let whole = Product::of(&weights).unwrap().bias(&bias).activation(Activation::Relu);
    let decoded = weights.to_f32().unwrap();
    let x = gaussian(2 * cols, 1.0, 7);
    for range in [0..rows, 16..32, 19..30, 5..73] {
        let mut expected = plain_product(&x, &decoded[range.start * cols..range.end * cols], cols);
        for (y, &bias) in expected.iter_mut().zip(bias[range.clone()].iter().cycle()) {
            *y = (*y + f64::from(bias)).max(0.0);
        }
        check_results(whole.slice_rows(range).unwrap(), &x, &expected);
    }

    let nested = whole.slice_rows(10..60).unwrap().slice_rows(20..25).unwrap();
    let mut found = vec![0.0; 2 * cols];
    nested.look_up_rows(&[4, 1], &mut found).unwrap();
    assert_eq!(found, [34, 31].map(|row| &decoded[row * cols..][..cols]).concat());
    assert!(nested.look_up_rows(&[4, 5], &mut found).is_err());
    assert!(nested.slice_rows(2..6).is_err());
    assert_eq!(results(nested.slice_rows(5..5).unwrap(), &x), []);
}

#[test]
fn one_expert_of_a_stack() {
    let (geometry, bytes) = random_bytes(Trellis::Tcq4, 3 * 24, 64);
    let shape = Shape::new([3, 24, 64]).unwrap();
    let stack =
        Entry::from_trellis("", geometry.codec, shape, geometry.kept, Bytes::new(bytes)).unwrap();
    let x = gaussian(64, 1.0, 8);
    let expected = plain_product(&x, &stack.to_f32().unwrap()[24 * 64..48 * 64], 64);
    check_results(Product::of(&stack).unwrap().slice_rows(24..48).unwrap(), &x, &expected);
}

#[test]
fn results_do_not_depend_on_the_threads() {
    let weights = random(Trellis::Tcq4, 1100, 320);
    let product = Product::of(&weights).unwrap().slice_rows(7..1090).unwrap();
    for batch in [1, 7] {
        let x = gaussian(batch * 320, 1.0, 9);
        assert_eq!(in_pool(1, || results(product, &x)), in_pool(3, || results(product, &x)));
    }
}
