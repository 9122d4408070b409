//! What a product can do around its sums, with weights in every layout: activations, strides and adding.

use packmat_kernels::{Activation, Linear, Precision, Product, Rows, RowsMut, Target};
use packmat_tensor::{
    Block, BlockSparse, Bytes, Codec, DType, Density, Entry, Matrix, Tensor, Trellis,
};

use crate::activations::ACTIVATIONS;
use crate::{gaussian, in_pool, plain_product, relative_rms, results, trellis};

const ROWS: usize = 200;
const COLS: usize = 64;

fn every_layout() -> Vec<Entry> {
    let values = gaussian(ROWS * COLS, 0.1, 1);
    let matrix = Matrix::new(&values[..], ROWS, COLS).unwrap();
    let sparse =
        BlockSparse::prune(matrix, Density::new(0.5).unwrap(), Block::FourByFour, DType::F32);
    let (geometry, bytes) = trellis::random_bytes(Trellis::Tcq4, ROWS, COLS);
    vec![
        Entry::new("w", Tensor::encode(Codec::I8, [ROWS, COLS], &values).unwrap()),
        Entry::from_block_sparse("w", sparse.unwrap()),
        trellis::entry_of(geometry, Bytes::new(bytes)),
        #[cfg(feature = "gguf")]
        {
            let codec = packmat_tensor::Ggml::Q4_0;
            let bytes = crate::ggml::random_bytes(codec, [ROWS, COLS]);
            crate::ggml::entry_of(codec, [ROWS, COLS], Bytes::new(bytes))
        },
    ]
}

#[test]
fn each_activation_follows_the_bias_once() {
    let bias = gaussian(ROWS, 1.0, 2);
    for weights in every_layout() {
        for batch in [1, 33] {
            let mut x = gaussian(batch * COLS, 1.0, 3);
            // This input takes the way for those that cannot be rounded.
            x[(batch - 1) * COLS..]
                .iter_mut()
                .for_each(|x| *x *= if batch > 1 { 1e-35 } else { 1.0 });
            for &precision in Precision::ALL {
                let product = Product::of(&weights).unwrap().precision(precision).bias(&bias);
                let before = results(product, &x);
                for (activation, _) in ACTIVATIONS {
                    let mut expected = before.clone();
                    activation.apply(Target::default(), &mut expected);
                    let got = in_pool(2, || results(product.activation(activation), &x));
                    assert!(got == expected, "{activation:?} after {weights:?}, {precision}");
                }
                assert_eq!(
                    results(product.activation(Activation::Tanh).activation(None), &x),
                    before
                );
            }
        }
    }
}

#[test]
fn strided_and_added_results_match_f64_and_spare_the_gaps() {
    const GAP: f32 = -7.0;
    for weights in every_layout() {
        let product = Product::of(&weights).unwrap().activation(Activation::Relu);
        for [batch, x_gap, y_gap] in
            [[0, 1, 1], [1, 2, 3], [5, 0, 0], [5, 3, 0], [5, 0, 1], [260, 1, 2]]
        {
            let x = gaussian(batch * COLS, 1.0, 4);
            let sums = plain_product(&x, &weights.to_f32().unwrap(), COLS);
            let spread = Vec::from_iter(
                x.chunks(COLS).flat_map(|row| [&vec![f32::NAN; x_gap], row].concat()),
            );
            let x = Rows::new(&spread, x_gap + COLS).unwrap().columns(x_gap..x_gap + COLS).unwrap();
            for adds in [false, true] {
                let mut y = vec![GAP; batch * (ROWS + y_gap)];
                let out = RowsMut::strided(&mut y, [batch, ROWS], ROWS + y_gap).unwrap();
                if adds { product.add_to_rows(x, out) } else { product.apply_to_rows(x, out) }
                    .unwrap();

                let start = if adds { GAP.into() } else { 0.0 };
                let expected = Vec::from_iter(sums.iter().map(|sum| start + sum.max(0.0)));
                let rows = y.chunks(ROWS + y_gap);
                let got = Vec::from_iter(rows.clone().flat_map(|row| &row[..ROWS]).copied());
                assert!(relative_rms(&got, &expected) < 1e-6, "{weights:?}, batch {batch}");
                assert!(rows.flat_map(|row| &row[ROWS..]).all(|&value| value == GAP));
            }
        }
    }
}

#[test]
fn a_product_without_columns_adds_its_bias() {
    let product = Product::new(Matrix::new(&[0f32; 0][..], 2, 0).unwrap()).bias(&[1.0, 2.0]);
    let mut y = [10.0; 4];
    let x = Rows::<f32>::strided(&[], [2, 0], 5).unwrap();
    product.add_to_rows(x, RowsMut::new(&mut y, 2).unwrap()).unwrap();
    assert_eq!(y, [11.0, 12.0, 11.0, 12.0]);
}

#[test]
fn rows_that_do_not_fit_are_named() {
    let message = |rows: Result<Rows<'_>, _>| {
        rows.map_err(|error: packmat_kernels::Error| error.to_string()).unwrap_err()
    };
    let values = [0.0; 12];
    assert!(message(Rows::new(&values, 5)).contains("not whole rows of 5"));
    assert!(message(Rows::new(&values, 0)).contains("not whole rows of 0"));
    assert!(message(Rows::strided(&values, [2, 4], 3)).contains("overlap"));
    assert!(message(Rows::strided(&values, [3, 4], 5)).contains("cannot hold 3 rows"));
    assert!(message(Rows::strided(&values, [3, 4], usize::MAX)).contains("cannot hold"));
    assert!(message(Rows::new(&values, 4).unwrap().columns(2..5)).contains("not among the 4"));

    let product = Product::new(Matrix::new(&values[..], 3, 4).unwrap());
    let mut y = [0.0; 6];
    let error =
        product.apply_to_rows(Rows::new(&values, 4).unwrap(), RowsMut::new(&mut y, 3).unwrap());
    assert!(error.unwrap_err().to_string().contains("the output is [2, 3], but must be [3, 3]"));
}

#[test]
fn a_linear_outlives_its_entry_and_multiplies_as_its_product() {
    let x = gaussian(3 * COLS, 1.0, 5);
    let bias = gaussian(ROWS, 1.0, 6);
    for weights in every_layout() {
        let product = Product::of(&weights).unwrap().bias(&bias).precision(Precision::Int8);
        let expected = results(product.activation(Activation::Silu), &x);
        let linear = Linear::new(&weights).unwrap().precision(Precision::Int8);
        drop(weights);
        assert!(linear.clone().bias(vec![0.0; 3]).is_err());
        let linear = linear.bias(bias.clone()).unwrap().activation(Activation::Silu);
        assert_eq!(in_pool(1, || results(linear.product(), &x)), expected);
    }
}
