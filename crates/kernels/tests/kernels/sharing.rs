//! Work that is shared among threads gives the results of one.

use std::cell::Cell;

use packmat_kernels::{
    Activation, Engine, FixedProduct, Precision, Product, Rows, RowsMut, Threads, on_this_thread,
};
use packmat_tensor::{Block, Codec, DType, Fixed, Matrix, Tensor, Trellis};

use crate::{gaussian, in_pool, sparse, trellis};

/// It claims three threads. A runtime may grant fewer, or even none.
struct Spawning {
    granted: usize,
    regions: Cell<usize>,
}

impl Threads for Spawning {
    fn count(&self) -> usize {
        3
    }

    fn run(&self, work: &(dyn Fn(usize) + Sync)) {
        self.regions.set(self.regions.get() + 1);
        std::thread::scope(|scope| {
            (0..self.granted).for_each(|thread| drop(scope.spawn(move || work(thread))));
        });
    }
}

/// Gives the results and the number of parallel regions. It fails if the work is too small to be shared.
#[track_caller]
pub(crate) fn check_sharing<T: PartialEq + Send>(
    work: impl Fn(Engine<'_>) -> T + Sync,
) -> (T, usize) {
    let expected = on_this_thread(|| work(Engine::new()));
    let [regions, ..] = [3, 1, 0].map(|granted| {
        let threads = Spawning { granted, regions: Cell::new(0) };
        assert!(work(Engine::new().threads(&threads)) == expected, "on {granted} threads");
        threads.regions.get()
    });
    assert!(regions > 0, "it was not shared");
    assert!(in_pool(3, || work(Engine::new())) == expected, "in a pool");
    (expected, regions)
}

#[track_caller]
fn check_inputs(product: Product<'_>, x: &[f32]) {
    let [rows, cols] = product.shape();
    check_sharing(|mut engine| {
        let mut y = vec![f32::NAN; x.len() / cols * rows];
        let output = product.to(RowsMut::new(&mut y, rows).unwrap());
        engine.multiply(Rows::new(x, cols).unwrap(), &mut [output]).unwrap();
        Vec::from_iter(y.into_iter().map(f32::to_bits))
    });
}

#[track_caller]
fn check_product(product: Product<'_>, batches: &[usize]) {
    for &batch in batches {
        check_inputs(product, &gaussian(batch * product.shape()[1], 1.0, 2));
    }
}

#[test]
fn one_panel_that_cannot_be_rounded_changes_the_plan_for_all_threads() {
    let weights = Tensor::encode(Codec::I8, [200, 128], &gaussian(200 * 128, 0.02, 1)).unwrap();
    let mut x = gaussian(96 * 128, 1.0, 2);
    x[90 * 128] = f32::INFINITY;
    check_inputs(Product::new(weights.matrix().unwrap()).precision(Precision::Int8), &x);
}

#[test]
fn products_with_all_their_weights() {
    let check = |product: Product<'_>| check_product(product, &[1, 14, 80]);
    let values = gaussian(1101 * 256, 0.02, 1);
    let dense = Tensor::encode(Codec::I8, [1101, 256], &values).unwrap();
    check(Product::new(dense.matrix().unwrap()).precision(Precision::Int8));
    check(Product::untransposed(Matrix::new(&values[..], 256, 1101).unwrap()));
    check(Product::of(&trellis::random(Trellis::Tcq4, 1101, 256)).unwrap());
    #[cfg(feature = "gguf")]
    check(Product::of(&crate::ggml::random(packmat_tensor::Ggml::Q4_K, [1101, 256])).unwrap());
}

#[test]
fn sparse_products_in_floats_and_in_fixed_point() {
    let format = Fixed::<i16>::new(3).unwrap();
    // Many bands of rows; fewer rows of blocks than threads; and neither, in single weights.
    let cases = [
        ([2251, 61], Block::FourByFour, 3),
        ([5, 24_001], Block::FourByFour, 3),
        ([301, 256], Block::OneByOne, 7),
    ];
    for (shape @ [rows, cols], block, batch) in cases {
        let weights = gaussian(rows * cols, 1.0, 1);
        let (layer, _) = sparse::layer(shape, &weights, block, DType::Fixed16(format));
        check_product(Product::sparse(&layer).activation(Activation::Relu), &[batch]);

        let x = Vec::from_iter(gaussian(batch * cols, 0.02, 2).iter().map(|&x| format.encode(x)));
        let product = FixedProduct::new(&layer, format, format).unwrap();
        let results = || {
            let mut y = vec![i16::MIN; batch * rows];
            product.apply(&x, &mut y).unwrap();
            y
        };
        assert!(in_pool(3, results) == on_this_thread(results), "{shape:?} in fixed point");
    }
}
