//! Several products in one call, gates, and the three types of float.

use packmat_kernels::{Activation, Engine, Float, Precision, Product, Rows, RowsMut, Workspace};
use packmat_tensor::{Matrix, bf16, f16};

use crate::dense::MODES;
use crate::{each_dense_family, gaussian, plain_product, relative_rms, results, targets};

const COLS: usize = 96;

#[test]
fn several_products_give_what_each_does_alone() {
    let weights = [70, 33].map(|rows| each_dense_family([rows, COLS]));
    for target in targets() {
        // Each type comes twice, so it shares its inputs, and in two precisions, so it may not.
        let both = |weights| {
            [Precision::Int8, Precision::Exact]
                .map(|precision| Product::of(weights).unwrap().target(target).precision(precision))
        };
        let products = Vec::from_iter(weights.iter().flatten().flat_map(both));
        for batch in [1, 32] {
            let x = gaussian(batch * COLS, 1.0, 1);
            let mut all = Vec::from_iter(
                products.iter().map(|product| vec![f32::NAN; batch * product.shape()[0]]),
            );
            let outputs = products.iter().zip(&mut all);
            let mut outputs = Vec::from_iter(
                outputs
                    .map(|(product, y)| product.to(RowsMut::new(y, product.shape()[0]).unwrap())),
            );
            Engine::new().multiply(Rows::new(&x, COLS).unwrap(), &mut outputs).unwrap();
            for (&product, y) in products.iter().zip(all) {
                assert!(y == results(product, &x), "{product:?}, batch {batch}");
            }
        }
    }
}

#[test]
#[cfg(not(target_arch = "wasm32"))]
fn several_products_take_one_parallel_region() {
    let weights = each_dense_family([300, 256]);
    for batch in [1, 96] {
        let x = gaussian(batch * 256, 1.0, 1);
        let (_, regions) = crate::sharing::check_sharing(|mut engine| {
            let mut y = vec![vec![f32::NAN; batch * 300]; weights.len()];
            let products = weights
                .iter()
                .map(|weights| Product::of(weights).unwrap().precision(Precision::Int8));
            let gate = products.clone().next_back().unwrap().activation(Activation::Silu);
            let outputs = products
                .zip(&mut y)
                .map(|(up, y)| up.to(RowsMut::new(y, 300).unwrap()).gated_by(gate));
            engine.multiply(Rows::new(&x, 256).unwrap(), &mut Vec::from_iter(outputs)).unwrap();
            y
        });
        assert_eq!(regions, 1);
    }
}

#[test]
fn a_gate_of_any_family_multiplies_the_finished_results() {
    // At a batch of 70, the gate's results are held in several parts.
    for (rows, batch) in [(50, 1), (50, 5), (530, 70)] {
        let weights = each_dense_family([rows, 32]);
        let [gate_bias, up_bias, before] =
            [(rows, 2), (rows, 3), (batch * rows, 4)].map(|(len, seed)| gaussian(len, 1.0, seed));
        let x = gaussian(batch * 32, 1.0, 1);
        for (gate, up) in weights.iter().zip(weights.iter().cycle().skip(1)) {
            let [gates, ups] =
                [gate, up].map(|weights| plain_product(&x, &weights.to_f32().unwrap(), 32));
            let expected = Vec::from_iter((0..batch * rows).map(|at| {
                let gate = gates[at] + f64::from(gate_bias[at % rows]);
                let up = ups[at] + f64::from(up_bias[at % rows]);
                f64::from(before[at]) + gate / (1.0 + (-gate).exp()) * up
            }));
            for (target, (precision, bound)) in targets().zip(MODES.into_iter().cycle()) {
                let of =
                    |weights| Product::of(weights).unwrap().target(target).precision(precision);
                let gate = of(gate).bias(&gate_bias).activation(Activation::Silu);
                let mut y = before.clone();
                let output = of(up)
                    .bias(&up_bias)
                    .added_to(RowsMut::new(&mut y, rows).unwrap())
                    .gated_by(gate);
                Engine::new().multiply(Rows::new(&x, 32).unwrap(), &mut [output]).unwrap();
                assert!(relative_rms(&y, &expected) < 2.0 * bound, "{gate:?}, batch {batch}");
            }
        }
    }
}

/// The results must be those of f32, rounded once.
fn check_float_type<T: Float + PartialEq>(narrow: fn(f32) -> T, widen: fn(T) -> f32) {
    const ROWS: usize = 77;
    for weights in each_dense_family([ROWS, COLS]) {
        for (target, batch) in targets().zip([18, 1].into_iter().cycle()) {
            let product = Product::of(&weights).unwrap().target(target);
            let x = Vec::from_iter(gaussian(batch * (COLS + 3), 1.0, 1).into_iter().map(narrow));
            let wide =
                Vec::from_iter(x.chunks(COLS + 3).flat_map(|row| &row[3..]).copied().map(widen));
            let x = Rows::new(&x, COLS + 3).unwrap().columns(3..COLS + 3).unwrap();
            for before in [0.0, 1.5] {
                let mut y = vec![narrow(1.5); batch * (ROWS + 1)];
                let out = RowsMut::strided(&mut y, [batch, ROWS], ROWS + 1).unwrap();
                if before == 0.0 {
                    product.apply_to_rows(x, out)
                } else {
                    product.add_to_rows(x, out)
                }
                .unwrap();
                let sums = results(product, &wide);
                let with_gap =
                    |row: &[f32]| Vec::from_iter(row.iter().map(|sum| before + sum).chain([1.5]));
                assert!(sums.chunks(ROWS).flat_map(with_gap).map(narrow).eq(y), "{product:?}");
            }
        }
    }
}

#[test]
fn inputs_and_results_may_be_narrow_floats() {
    check_float_type(f16::from_f32_const, f16::to_f32_const);
    check_float_type(bf16::from_f32_const, bf16::to_f32_const);
}

#[test]
fn an_infinite_input_is_added_once_and_spares_the_others() {
    for weights in each_dense_family([40, COLS]) {
        let values = weights.to_f32().unwrap();
        let mut x = gaussian(20 * COLS, 1.0, 1);
        [x[3 * COLS + 5], x[9 * COLS]] = [f32::INFINITY, f32::NAN];
        let mut y = vec![1.0; 20 * 40];
        let product = Product::of(&weights).unwrap().precision(Precision::Fast);
        product
            .add_to_rows(Rows::new(&x, COLS).unwrap(), RowsMut::new(&mut y, 40).unwrap())
            .unwrap();
        for (&got, sum) in y.iter().zip(plain_product(&x, &values, COLS)) {
            let (got, expected) = (f64::from(got), sum + 1.0);
            let is_same = got == expected || got.is_nan() && expected.is_nan();
            assert!(
                is_same || (got - expected).abs() < 1e-2,
                "{weights:?}: {got} is not {expected}"
            );
        }
    }
}

#[test]
fn a_call_with_one_misfit_writes_nothing() {
    let ones = [1.0f32; 6];
    let [wide, tall] = [[2, 3], [3, 2]]
        .map(|[rows, cols]| Product::new(Matrix::new(&ones[..], rows, cols).unwrap()));
    let mut workspace = Workspace::default();
    let mut engine = Engine::new().workspace(&mut workspace);
    let x = Rows::new(&ones, 3).unwrap();
    let [mut first, mut second] = [[0.0f32; 4]; 2];
    for (other, gate, cause) in [
        (tall, None, "the input"),
        (wide, Some(tall), "the gate"),
        (wide.bias(&ones), None, "the bias"),
    ] {
        let other = other.to(RowsMut::new(&mut second, 2).unwrap());
        let other = gate.into_iter().fold(other, |output, gate| output.gated_by(gate));
        let outputs = &mut [wide.to(RowsMut::new(&mut first, 2).unwrap()), other];
        let message = engine.multiply(x, outputs).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!([first, second], [[0.0; 4]; 2]);

    let outputs = &mut [wide.added_to(RowsMut::new(&mut first, 2).unwrap())];
    engine.multiply(x, outputs).unwrap();
    engine.multiply(x, outputs).unwrap();
    assert_eq!(first, [6.0; 4]);
}
