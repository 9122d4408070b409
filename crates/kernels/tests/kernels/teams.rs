use std::sync::atomic::{AtomicUsize, Ordering};

use packmat_kernels::{Precision, Product, Team, on_this_thread};
use packmat_tensor::{Block, Codec, DType, Matrix, Tensor, Trellis};

use crate::{gaussian, results, sparse, trellis};

static GATHERINGS: AtomicUsize = AtomicUsize::new(0);

fn on_new_threads(threads: usize, work: &(dyn Fn() + Sync)) {
    GATHERINGS.fetch_add(1, Ordering::Relaxed);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
}

/// A runtime may grant fewer threads than it was asked for.
fn on_one_thread(_threads: usize, work: &(dyn Fn() + Sync)) {
    on_new_threads(1, work);
}

#[track_caller]
fn check_teams(product: Product<'_>) {
    for batch in [1, 14] {
        let x = gaussian(batch * product.shape()[1], 1.0, 2);
        let expected = on_this_thread(|| results(product, &x));
        for on_each_thread in [on_new_threads, on_one_thread] {
            let before = GATHERINGS.load(Ordering::Relaxed);
            let shared = Team { size: 3, on_each_thread }.install(|| results(product, &x));
            assert!(shared == expected, "{product:?}, batch {batch}");
            assert!(GATHERINGS.load(Ordering::Relaxed) > before, "{product:?} was not shared");
        }
    }
}

#[test]
fn a_team_gives_the_results_of_one_thread() {
    let values = gaussian(1101 * 256, 0.02, 1);
    let dense = Tensor::encode(Codec::I8, [1101, 256], &values).unwrap();
    check_teams(Product::new(dense.matrix().unwrap()).precision(Precision::Int8));
    check_teams(Product::untransposed(Matrix::new(&values[..], 256, 1101).unwrap()));
    check_teams(Product::of(&trellis::random(Trellis::Tcq4, 1101, 256)).unwrap());
    let (sparse, _) = sparse::layer([1101, 256], &values, Block::FourByFour, DType::F32);
    check_teams(Product::sparse(&sparse));
    #[cfg(feature = "gguf")]
    check_teams(
        Product::of(&crate::ggml::random(packmat_tensor::Ggml::Q4_K, [1101, 256])).unwrap(),
    );
}
