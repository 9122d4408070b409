//! Work that is shared among threads gives the results of one.

use std::cell::Cell;

use packmat_kernels::{Activation, FixedProduct, Precision, Product, Team, on_this_thread};
use packmat_tensor::{Block, Codec, DType, Fixed, Matrix, Tensor, Trellis};

use crate::{gaussian, in_pool, results, sparse, trellis};

thread_local! {
    /// How often this thread has called its team.
    static GATHERINGS: Cell<usize> = const { Cell::new(0) };
}

fn on_new_threads(threads: usize, work: &(dyn Fn() + Sync)) {
    GATHERINGS.set(GATHERINGS.get() + 1);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
}

/// A runtime may grant fewer threads than it was asked for.
fn on_one_thread(_threads: usize, work: &(dyn Fn() + Sync)) {
    on_new_threads(1, work);
}

/// It also fails if the work is too small to be shared. A pool shares what a team does.
#[track_caller]
fn check_sharing<T: PartialEq + Send>(case: &str, work: impl Fn() -> T + Sync) {
    let expected = on_this_thread(&work);
    for on_each_thread in [on_new_threads, on_one_thread] {
        GATHERINGS.set(0);
        assert!(Team { size: 3, on_each_thread }.install(&work) == expected, "{case}");
        assert!(GATHERINGS.get() > 0, "{case} was not shared");
    }
    assert!(in_pool(3, &work) == expected, "{case} in a pool");
}

#[track_caller]
fn check_product(product: Product<'_>, batches: &[usize]) {
    for &batch in batches {
        let x = gaussian(batch * product.shape()[1], 1.0, 2);
        check_sharing(&format!("{:?}, batch {batch}", product.shape()), || results(product, &x));
    }
}

#[test]
fn products_with_all_their_weights() {
    let check = |product: Product<'_>| check_product(product, &[1, 14]);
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
        check_sharing(&format!("{shape:?} in fixed point"), || {
            let mut y = vec![i16::MIN; batch * rows];
            product.apply(&x, &mut y).unwrap();
            y
        });
    }
}
