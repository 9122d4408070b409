use packmat_kernels::{Activation, Error, Precision, Product, Target, with_ready_threads};
use packmat_tensor::{Codec, Matrix, Tensor};

use crate::{gaussian, in_pool, plain_product, relative_rms, targets};

pub(crate) const MODES: [(Precision, f64); 3] =
    [(Precision::Exact, 1e-6), (Precision::Fast, 1e-3), (Precision::Int8, 2e-2)];

pub(crate) fn decoded(weights: Matrix<'_>) -> Vec<f32> {
    (0..weights.rows())
        .flat_map(|row| weights.row(row).unwrap().to_vec(Target::default()))
        .collect()
}

#[track_caller]
fn check(weights: Matrix<'_>, x: &[f32]) {
    check_modes(weights, x, &MODES);
}

#[track_caller]
fn check_modes(weights: Matrix<'_>, x: &[f32], modes: &[(Precision, f64)]) {
    let expected = plain_product(x, &decoded(weights), weights.cols());
    for target in targets() {
        for &(precision, bound) in modes {
            let mut y = vec![f32::NAN; expected.len()];
            Product::new(weights).target(target).precision(precision).apply(x, &mut y).unwrap();
            let error = relative_rms(&y, &expected);
            let batch = x.len() / weights.cols();
            assert!(
                error <= bound,
                "{weights:?}, batch {batch}, {precision:?} on {target}: {error:e}"
            );
        }
    }
}

pub(crate) fn for_each_codec(rows: usize, cols: usize, deviation: f32, test: impl Fn(Matrix<'_>)) {
    let values = gaussian(rows * cols, deviation, cols as u64);
    for &codec in Codec::ALL {
        test(Tensor::encode(codec, [rows, cols], &values).unwrap().matrix().unwrap());
    }
}

#[test]
fn rows_of_any_length() {
    for (rows, cols) in
        [(300, 1), (70, 3), (37, 64), (21, 255), (21, 257), (19, 576), (9, 1152), (7, 4544)]
    {
        for_each_codec(rows, cols, 0.7, |weights| {
            for batch in [2, 13] {
                check(weights, &gaussian(batch * cols, 1.0, 1));
            }
        });
    }
}

#[test]
fn batches_and_heights_across_every_tile() {
    for_each_codec(17, 96, 0.02, |weights| {
        for batch in (1..=9).chain([12, 16, 17, 24, 33, 47]) {
            check(weights, &gaussian(batch * 96, 1.0, 2));
        }
    });
    for (rows, cols, batch) in [(1100, 5, 1), (205, 9, 16), (5, 7, 270)] {
        for_each_codec(rows, cols, 0.02, |weights| check(weights, &gaussian(batch * cols, 1.0, 3)));
    }
}

#[test]
fn strided_and_offset_views() {
    for_each_codec(12, 333, 0.1, |whole| {
        let view =
            Matrix::strided(whole.stream().slice(77..12 * 333).unwrap(), 11, 200, 320).unwrap();
        for weights in
            [view, view.slice_rows(3..10).unwrap().scaled(-2.5), whole.slice_rows(5..12).unwrap()]
        {
            for batch in [3, 14] {
                check(weights, &gaussian(batch * weights.cols(), 1.0, 4));
            }
        }
    });
}

#[test]
fn long_rows_outliers_and_extreme_magnitudes() {
    for_each_codec(6, 20_000, 0.02, |weights| check(weights, &gaussian(20_000, 1.0, 5)));
    for_each_codec(8, 2304, 0.02, |weights| {
        for batch in [2, 13] {
            let mut x = gaussian(batch * 2304, 1.0, 6);
            x.iter_mut().step_by(256).for_each(|x| *x *= 50.0);
            check(weights, &x);
        }
    });
    for (weight, input) in [(1e-4, 1e30), (1e3, 1e-28)] {
        for_each_codec(8, 128, weight, |weights| {
            [2, 13].iter().for_each(|batch| check(weights, &gaussian(batch * 128, input, 7)))
        });
    }
}

#[test]
fn rounded_weights_cannot_overflow() {
    // Everything as large as its type allows, and of one sign.
    let values: Vec<f32> =
        (0..2 * 4096).map(|i| if i % 128 == 0 { -1.875 } else { 1.875 }).collect();
    for codec in [Codec::Bf16, Codec::I8, Codec::Nuq] {
        for batch in [1, 13] {
            let weights = Tensor::encode(codec, [2, 4096], &values).unwrap();
            check_modes(weights.matrix().unwrap(), &vec![3.0; batch * 4096], &MODES[1..]);
        }
    }
}

#[test]
fn nan_stays_in_its_own_row_and_column() {
    for batch in [3, 14] {
        let mut weights = gaussian(5 * 70, 1.0, 8);
        let mut x = gaussian(batch * 70, 1.0, 9);
        (weights[2 * 70], x[70 + 69]) = (f32::NAN, f32::NAN);
        let finite = Tensor::encode(Codec::I8, [5, 70], &gaussian(5 * 70, 1.0, 8)).unwrap();
        for (matrix, bad_row) in
            [(Matrix::new(&weights[..], 5, 70).unwrap(), 2), (finite.matrix().unwrap(), 9)]
        {
            for (target, (precision, _)) in
                targets().flat_map(|target| MODES.map(|mode| (target, mode)))
            {
                let mut y = vec![0.0; batch * 5];
                Product::new(matrix).target(target).precision(precision).apply(&x, &mut y).unwrap();
                assert!(
                    y.iter()
                        .enumerate()
                        .all(|(i, y)| y.is_nan() == (i / 5 == 1 || i % 5 == bad_row)),
                    "{target}: {y:?}"
                );
            }
        }
    }
}

#[test]
fn results_do_not_depend_on_threads() {
    let values = gaussian(1001 * 200, 0.02, 10);
    let bias = gaussian(1001, 1.0, 11);
    for codec in [Codec::Bf16, Codec::I8, Codec::Nuq] {
        let weights = Tensor::encode(codec, [1001, 200], &values).unwrap();
        for ((precision, bound), batch) in
            MODES.into_iter().flat_map(|mode| [(mode, 1), (mode, 17), (mode, 100)])
        {
            let x = gaussian(batch * 200, 1.0, 12);
            let product = Product::new(weights.matrix().unwrap())
                .precision(precision)
                .bias(&bias)
                .activation(Activation::Relu);
            let [one, three] = [1, 3].map(|threads| {
                let mut y = vec![0.0; batch * 1001];
                in_pool(threads, || with_ready_threads(|| product.apply(&x, &mut y))).unwrap();
                y
            });
            assert!(one == three, "{codec}, {precision:?}, batch {batch}");
            let sums = plain_product(&x, &decoded(weights.matrix().unwrap()), 200);
            let expected: Vec<f64> = sums
                .iter()
                .zip(bias.iter().cycle())
                .map(|(y, &b)| (y + f64::from(b)).max(0.0))
                .collect();
            assert!(relative_rms(&three, &expected) < bound);
        }
    }
}

#[test]
fn ready_threads_nest_and_run_side_by_side() {
    let nested = || {
        with_ready_threads(|| rayon::join(|| with_ready_threads(|| 1), || with_ready_threads(|| 2)))
    };
    assert_eq!(in_pool(3, || rayon::join(nested, nested)), ((1, 2), (1, 2)));
}

#[test]
fn lengths_are_checked_and_empty_products_work() {
    let weights = Matrix::new(&[1.0f32; 6][..], 2, 3).unwrap();
    assert!(matches!(
        Product::new(weights).apply(&[0.0; 4], &mut [0.0; 2]),
        Err(Error::Batch { found: 4, cols: 3 })
    ));
    assert!(matches!(
        Product::new(weights).apply(&[0.0; 3], &mut [0.0; 3]),
        Err(Error::Length { expected: 2, .. })
    ));
    assert!(Product::new(weights).bias(&[0.0]).apply(&[0.0; 3], &mut [0.0; 2]).is_err());
    Product::new(weights).apply(&[], &mut []).unwrap();
    let mut y = [9.0; 2];
    Product::new(Matrix::new(&[0f32; 0][..], 2, 0).unwrap())
        .bias(&[1.0, 2.0])
        .apply(&[], &mut y)
        .unwrap();
    assert_eq!(y, [1.0, 2.0]);
}

#[test]
fn rows_are_looked_up() {
    for_each_codec(5, 99, 3.0, |table| {
        let all = decoded(table);
        let mut out = [0.0; 2 * 99];
        Product::new(table).look_up_rows(&[4, 1], &mut out).unwrap();
        assert_eq!(out[..], [&all[4 * 99..], &all[99..2 * 99]].concat());
        assert!(Product::new(table).look_up_rows(&[0, 5], &mut out).is_err());
    });
}
