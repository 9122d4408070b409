//! The bound of each precision, row by row, on inputs that are made to break it.

use packmat_codecs::vector::{Decoder, StreamFormat, WithFormat};
use packmat_kernels::{Precision, Product, Target};
use packmat_tensor::{Codec, Matrix, Stream, Tensor};

use crate::dense::{MODES, decoded, for_each_codec};
use crate::{gaussian, plain_product, relative_rms, targets};

/// Enough results for the error of one input's to be near its mean.
const ROWS: usize = 48;

fn product(weights: Matrix<'_>, x: &[f32], target: Target, precision: Precision) -> Vec<f32> {
    let mut y = vec![f32::NAN; x.len() / weights.cols() * weights.rows()];
    Product::new(weights).target(target).precision(precision).apply(x, &mut y).unwrap();
    y
}

/// Each input's results are within the bound on their own.
#[track_caller]
fn check_each_row(weights: Matrix<'_>, x: &[f32], modes: &[(Precision, f64)]) {
    let expected = plain_product(x, &decoded(weights), weights.cols());
    for target in targets() {
        for &(precision, bound) in modes {
            let y = product(weights, x, target, precision);
            let rows = y.chunks(weights.rows()).zip(expected.chunks(weights.rows()));
            for (input, (y, expected)) in rows.enumerate() {
                let error = relative_rms(y, expected);
                let batch = x.len() / weights.cols();
                assert!(
                    error <= bound,
                    "{weights:?}, input {input} of {batch}, {precision:?} on {target}: {error:e}"
                );
            }
        }
    }
}

/// Gaussian weights, but for `columns`, which are times `factor`.
fn with_columns(cols: usize, columns: &[usize], factor: f32, test: impl Fn(Matrix<'_>)) {
    let mut values = gaussian(ROWS * cols, 0.05, 20);
    for row in values.chunks_mut(cols) {
        columns.iter().for_each(|&column| row[column] *= factor);
    }
    for &codec in &[Codec::Bf16, Codec::I8, Codec::Sfp, Codec::Nuq] {
        test(Tensor::encode(codec, [ROWS, cols], &values).unwrap().matrix().unwrap());
    }
}

#[test]
fn one_large_input_meets_a_column_of_small_weights() {
    // Each row of the batch has another size, so that some lie just under what counts as an outlier.
    let sizes =
        [4.0, 7.0, 10.0, 14.0, 19.0, 26.0, 36.0, 50.0, 70.0, 100.0, 140.0, 200.0, 1e3, 2e4, 1e5];
    for (cols, factor) in [(128, 0.0), (576, 0.0), (333, 1e-4), (1792, 1e-3)] {
        with_columns(cols, &[77], factor, |weights| {
            for (seed, size) in sizes.into_iter().enumerate() {
                let mut x = gaussian(cols, 1.0, seed as u64);
                x[77] = size;
                check_each_row(weights, &x, &MODES[1..]);
                if cols < 1000 && seed % 2 == 0 {
                    x.extend(gaussian(15 * cols, 1.0, 21));
                    check_each_row(weights, &x, &MODES[1..]);
                }
            }
        });
    }
}

#[test]
fn an_outlier_at_the_end_of_the_range_wipes_nothing_out() {
    let mut values = gaussian(ROWS * 256, 0.05, 30);
    values.iter_mut().step_by(256).for_each(|weight| *weight = 0.0);
    let weights = Tensor::encode(Codec::I8, [ROWS, 256], &values).unwrap();
    for batch in [1, 16] {
        let mut x = gaussian(batch * 256, 1e-9, 31);
        x[0] = 3e38;
        check_each_row(weights.matrix().unwrap(), &x, &MODES);
    }
}

#[test]
fn each_input_has_its_own_outliers_and_its_own_size() {
    let cols = 640;
    let columns: Vec<usize> = (0..40).map(|input| input * 13 + 5).collect();
    with_columns(cols, &columns, 0.0, |weights| {
        for batch in [4, 9, 40] {
            let mut x = gaussian(batch * cols, 1.0, 22);
            for (input, row) in x.chunks_mut(cols).enumerate() {
                row[columns[input]] = [1e5, -300.0, 2e4][input % 3];
                let size = [1.0, 1e-20, 1e12, 1e-5][input % 4];
                row.iter_mut().for_each(|x| *x *= size);
            }
            check_each_row(weights, &x, &MODES);
        }
    });
}

#[test]
fn many_outliers_and_inputs_that_are_mostly_zero() {
    let cols = 768;
    let columns: Vec<usize> = (0..20).map(|index| index * 37).collect();
    with_columns(cols, &columns, 0.0, |weights| {
        for batch in [2, 16] {
            let mut x = gaussian(batch * cols, 1.0, 23);
            columns.iter().for_each(|&column| x[column] = 500.0);
            x[cols..2 * cols]
                .iter_mut()
                .enumerate()
                .for_each(|(col, x)| *x *= f32::from(col % 100 == 1));
            check_each_row(weights, &x, &MODES);
            // Now there are too many to take one by one.
            x[cols..2 * cols].iter_mut().step_by(4).for_each(|x| *x = 3.0);
            check_each_row(weights, &x, &MODES);
        }
    });
}

#[test]
fn weights_near_2e33_and_inputs_near_1e_minus_36() {
    for (weight, input) in [(2e33, 1.0), (2e33, 1e-36), (0.3, 1e-36), (1e-4, 1e33)] {
        let values = gaussian(ROWS * 384, weight, 24);
        for &codec in Codec::ALL.iter().filter(|&&codec| codec != Codec::F16 || weight < 1e4) {
            let weights = Tensor::encode(codec, [ROWS, 384], &values).unwrap();
            for batch in [2, 16] {
                check_each_row(
                    weights.matrix().unwrap(),
                    &gaussian(batch * 384, input, 25),
                    &MODES,
                );
            }
        }
    }
}

#[test]
fn no_sum_saturates() {
    // Every byte at the end of its range, and every input as large as the others and of one sign.
    let cols = 4096;
    for byte in [0x80, 0x7F] {
        let i8_group = [&[0x80, 0x3F, 0, 0][..], &[byte; 128]].concat();
        let nuq_group = [[byte | 0x7F; 16].as_slice(), &[0; 128]].concat();
        for (codec, group) in [(Codec::I8, i8_group), (Codec::Nuq, nuq_group)] {
            let bytes = group.repeat(2 * cols / codec.group_len());
            let weights =
                Matrix::new(Stream::new(codec, &bytes, 2 * cols).unwrap(), 2, cols).unwrap();
            for (batch, input) in [(1, 3.0), (4, -3.0), (16, 3.0), (100, -3.0)] {
                // Equal inputs round alike, so the slightest saturation shows.
                check_each_row(
                    weights,
                    &vec![input; batch * cols],
                    &[(Precision::Fast, 1e-3), (Precision::Int8, 1e-3)],
                );
            }
        }
    }
}

#[test]
fn any_operands_stay_within_the_documented_bound() {
    // Heavy tails on both sides, so that large values coarsen the segments of small ones.
    let rows = 16;
    let cols = 512;
    let heavy =
        |len, seed| -> Vec<f32> { gaussian(len, 1.0, seed).iter().map(|x| x.powi(5)).collect() };
    let sum = |values: &[f32]| values.iter().map(|&x| f64::from(x.abs())).sum::<f64>();
    let largest = |values: &[f32]| values.iter().map(|&x| f64::from(x.abs())).fold(0.0, f64::max);
    for &codec in Codec::ALL {
        let tensor = Tensor::encode(codec, [rows, cols], &heavy(rows * cols, 26)).unwrap();
        let weights = tensor.matrix().unwrap();
        let values = decoded(weights);
        for batch in [3, 16] {
            let x = heavy(batch * cols, 27);
            let expected = plain_product(&x, &values, cols);
            let scale = |x, w| largest(x) * sum(w) + largest(w) * sum(x);
            let scales: Vec<f64> = x
                .chunks(cols)
                .flat_map(|x| values.chunks(cols).map(move |w| scale(x, w)))
                .collect();
            for target in targets() {
                for (precision, share) in [(Precision::Fast, 0.001), (Precision::Int8, 0.008)] {
                    let y = product(weights, &x, target, precision);
                    for ((&y, exact), scale) in y.iter().zip(&expected).zip(&scales) {
                        assert!(
                            (f64::from(y) - exact).abs() <= share * scale,
                            "{codec} on {target}"
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn infinities_give_what_they_give_exactly() {
    for_each_codec(5, 192, 1.0, |weights| {
        for batch in [2, 16] {
            let mut x = gaussian(batch * 192, 1.0, 28);
            x[3] = f32::INFINITY;
            for target in targets() {
                let exact = product(weights, &x, target, Precision::Exact);
                assert!(
                    exact[..5].iter().all(|y| !y.is_finite())
                        && exact[5..].iter().all(|y| y.is_finite())
                );
                for precision in [Precision::Fast, Precision::Int8] {
                    let y = product(weights, &x, target, precision);
                    assert_eq!(format!("{y:?}"), format!("{exact:?}"));
                }
            }
        }
    });
}

/// Whether a codec has a decoder to 8-bit integers.
struct HasBytes;

impl WithFormat for HasBytes {
    type Output = bool;

    fn call<F: StreamFormat>(self) -> bool {
        F::Bytes::EXISTS
    }
}

/// Otherwise the other tests would pass on exact products alone.
#[test]
fn integers_are_really_used() {
    for_each_codec(ROWS, 4096, 0.05, |weights| {
        let has_integers = weights.codec().with_format(HasBytes);
        for batch in [1, 64].into_iter().filter(|&batch| has_integers || batch > 1) {
            let x = gaussian(batch * 4096, 1.0, 29);
            let expected = plain_product(&x, &decoded(weights), 4096);
            for target in targets().filter(|target| target.lanes() > 1) {
                let error =
                    |precision| relative_rms(&product(weights, &x, target, precision), &expected);
                assert!(error(Precision::Fast) > 2e-6, "{weights:?}, batch {batch} on {target}");
                assert!(error(Precision::Int8) > 1e-3, "{weights:?}, batch {batch} on {target}");
            }
        }
    });
}
