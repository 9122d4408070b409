use std::sync::atomic::{AtomicUsize, Ordering};

use packmat_kernels::{Precision, Product, Team, on_this_thread};
use packmat_tensor::{Codec, Tensor};

use crate::{gaussian, results};

static GATHERINGS: AtomicUsize = AtomicUsize::new(0);

fn on_new_threads(threads: usize, work: &(dyn Fn() + Sync)) {
    GATHERINGS.fetch_add(1, Ordering::Relaxed);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
}

/// A runtime may grant fewer threads than it was asked for.
fn on_one_thread(_threads: usize, work: &(dyn Fn() + Sync)) {
    on_new_threads(1, work);
}

#[test]
fn a_team_gives_the_results_of_one_thread() {
    let weights = Tensor::encode(Codec::I8, [1001, 200], &gaussian(1001 * 200, 0.02, 1)).unwrap();
    for batch in [1, 100] {
        let x = gaussian(batch * 200, 1.0, 2);
        let product = Product::new(weights.matrix().unwrap()).precision(Precision::Int8);
        let expected = on_this_thread(|| results(product, &x));
        for on_each_thread in [on_new_threads, on_one_thread] {
            let before = GATHERINGS.load(Ordering::Relaxed);
            let shared = Team { size: 3, on_each_thread }.install(|| results(product, &x));
            assert!(shared == expected, "batch {batch}");
            assert!(GATHERINGS.load(Ordering::Relaxed) > before, "the work was not shared");
        }
    }
}
