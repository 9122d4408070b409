//! Every kernel on every target, against plain f64. One binary, since an emulator boots for each.

mod activations;
mod aggregates;
mod attention;
mod bounds;
mod convolutions;
mod dense;
mod engine;
mod experts;
#[cfg(feature = "gguf")]
mod ggml;
#[cfg(unix)]
mod guard_pages;
mod reductions;
mod rows;
#[cfg(not(target_arch = "wasm32"))]
mod sharing;
mod sparse;
mod trellis;
mod views;
mod weights;

use std::env;
use std::sync::LazyLock;

use packmat_kernels::{Product, Target};
use packmat_tensor::{Codec, Entry, Tensor, Trellis};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;

/// All that this CPU has. An emulator is slow, so it names in `PACKMAT_TEST_TARGETS` those that are
/// its job.
fn targets() -> impl Iterator<Item = Target> + Clone {
    static TARGETS: LazyLock<Vec<Target>> =
        LazyLock::new(|| match env::var("PACKMAT_TEST_TARGETS") {
            Ok(names) => names.split(',').map(|name| name.parse().unwrap()).collect(),
            Err(_) => Target::supported().collect(),
        });
    TARGETS.iter().copied()
}

fn gaussian(len: usize, deviation: f32, seed: u64) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    (0..len).map(|_| deviation * rng.sample::<f32, _>(StandardNormal)).collect()
}

/// A matrix in each family whose rows can be cut. `cols` is a multiple of 32.
fn each_dense_family([rows, cols]: [usize; 2]) -> Vec<Entry> {
    let values = gaussian(rows * cols, 0.1, rows as u64);
    vec![
        Entry::new("i8", Tensor::encode(Codec::I8, [rows, cols], &values).unwrap()),
        trellis::random(Trellis::Tcq4, rows, cols),
        #[cfg(feature = "gguf")]
        ggml::random(packmat_tensor::Ggml::Q4_0, [rows, cols]),
    ]
}

/// X·Wᵀ in f64.
fn plain_product(x: &[f32], weights: &[f32], cols: usize) -> Vec<f64> {
    let dot = |x: &[f32], row: &[f32]| {
        x.iter().zip(row).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum()
    };
    x.chunks(cols).flat_map(|x| weights.chunks(cols).map(move |row| dot(x, row))).collect()
}

fn relative_rms(got: &[f32], expected: &[f64]) -> f64 {
    assert_eq!(got.len(), expected.len());
    let noise: f64 =
        got.iter().zip(expected).map(|(&got, expected)| (f64::from(got) - expected).powi(2)).sum();
    (noise / expected.iter().map(|x| x * x).sum::<f64>().max(f64::MIN_POSITIVE)).sqrt()
}

fn results(product: Product<'_>, x: &[f32]) -> Vec<f32> {
    let [rows, cols] = product.shape();
    let mut y = vec![f32::NAN; x.len() / cols * rows];
    product.apply(x, &mut y).unwrap();
    y
}

#[track_caller]
fn check_results(product: Product<'_>, x: &[f32], expected: &[f64]) {
    for target in targets() {
        for (precision, bound) in dense::MODES {
            let y = results(product.target(target).precision(precision), x);
            let error = relative_rms(&y, expected);
            let batch = x.len() / product.shape()[1];
            assert!(
                error <= bound,
                "{product:?}, batch {batch}, {precision} on {target}: {error:e}"
            );
        }
    }
}

#[track_caller]
fn check_product(weights: &Entry, x: &[f32]) {
    let expected = plain_product(x, &weights.to_f32().unwrap(), weights.shape()[1]);
    check_results(Product::of(weights).unwrap(), x, &expected);
}

/// WebAssembly has no threads, so there the tests show nothing about them.
fn in_pool<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    if cfg!(target_arch = "wasm32") {
        return work();
    }
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}
