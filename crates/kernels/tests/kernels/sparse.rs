use packmat_kernels::{Activation, FixedProduct, Product, activation};
use packmat_tensor::{Block, BlockSparse, DType, Density, Entry, Fixed, Matrix};

use crate::{gaussian, plain_product, relative_rms, results, targets};

const BLOCKS: [Block; 2] = [Block::FourByFour, Block::OneByOne];

pub(crate) fn layer(
    [rows, cols]: [usize; 2],
    weights: &[f32],
    block: Block,
    dtype: DType,
) -> (BlockSparse, Vec<f32>) {
    let layer = BlockSparse::prune(
        Matrix::new(weights, rows, cols).unwrap(),
        Density::new(0.5).unwrap(),
        block,
        dtype,
    )
    .unwrap();
    (
        layer.clone().with_bias(&gaussian(rows, 1.0, 2)).unwrap(),
        Entry::from_block_sparse("", layer).to_f32().unwrap(),
    )
}

#[test]
fn float_products_of_any_shape_and_batch() {
    let types = [DType::F32, DType::Bf16, DType::Fixed16(Fixed::new(3).unwrap())];
    let cases = [([30, 45], &[1, 2, 3, 4, 5, 11][..]), ([270, 6], &[2]), ([5, 9000], &[1])];
    for ((shape @ [rows, cols], batches), block) in
        cases.into_iter().flat_map(|case| BLOCKS.map(|block| (case, block)))
    {
        for dtype in types {
            let (layer, dense) = layer(shape, &gaussian(rows * cols, 1.0, 1), block, dtype);
            for (&batch, target) in
                batches.iter().flat_map(|batch| targets().map(move |target| (batch, target)))
            {
                let x = gaussian(batch * cols, 1.0, 3);
                let bias = layer.bias().unwrap().iter().cycle();
                let expected: Vec<f64> = plain_product(&x, &dense, cols)
                    .iter()
                    .zip(bias)
                    .map(|(y, &b)| (y + f64::from(b)).max(0.0))
                    .collect();
                let y = results(
                    Product::sparse(&layer).activation(Activation::Relu).target(target),
                    &x,
                );
                let error = relative_rms(&y, &expected);
                assert!(error < 2e-6, "{shape:?} {block} {dtype} {batch} on {target}: {error:e}");
            }
        }
    }
}

#[test]
fn extreme_integers_wrap_round_and_saturate_alike_on_every_target() {
    let shape @ [rows, cols] = [14, 27];
    let [weight_format, input, output] = [2, 1, 1].map(|bits| Fixed::<i16>::new(bits).unwrap());
    for (block, batch, size) in
        BLOCKS.into_iter().flat_map(|block| [(block, 1, 1e6), (block, 2, 1e6), (block, 7, 0.5)])
    {
        let (layer, dense) =
            layer(shape, &gaussian(rows * cols, size, 4), block, DType::Fixed16(weight_format));
        let x: Vec<i16> =
            gaussian(batch * cols, size, 5).iter().map(|&x| input.encode(x)).collect();
        let plain = |x: &[i16], row: usize| {
            let products = dense[row * cols..]
                .iter()
                .zip(x)
                .map(|(&w, &x)| i64::from(weight_format.encode(w)) * i64::from(x));
            let bias = (f64::from(layer.bias().unwrap()[row]) * f64::from(1 << 27)).round() as i64;
            ((products.sum::<i64>() + bias + (1 << 12)) as i32 >> 13).clamp(-32_768, 32_767) as i16
        };
        let expected: Vec<i16> =
            (0..batch * rows).map(|i| plain(&x[i / rows * cols..][..cols], i % rows)).collect();
        for target in targets() {
            let mut y = vec![0; batch * rows];
            FixedProduct::new(&layer, input, output)
                .unwrap()
                .target(target)
                .apply(&x, &mut y)
                .unwrap();
            assert_eq!(y, expected, "{block} on {target}");
        }
        assert!(FixedProduct::new(&layer, input, Fixed::<i32>::new(3).unwrap()).is_err());
    }
}

#[test]
fn a_gru_step_matches_its_formula() {
    let old = gaussian(21, 1.0, 6);
    let g = gaussian(63, 2.0, 7);
    let c = gaussian(63, 2.0, 8);
    let gate = |i: usize| 1.0 / (1.0 + f64::from(-g[i] - c[i]).exp());
    let step = |i: usize| {
        let t = (f64::from(c[42 + i]) + gate(i) * f64::from(g[42 + i])).tanh();
        t + gate(21 + i) * (f64::from(old[i]) - t)
    };
    for target in targets() {
        let mut state = old.clone();
        activation::gru_step(target, &mut state, &g, &c).unwrap();
        assert!(relative_rms(&state, &(0..21).map(step).collect::<Vec<_>>()) < 1e-6);
    }
}
