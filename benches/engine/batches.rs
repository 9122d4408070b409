//! Whether a larger batch is ever slower, for each operation, than a smaller one.

use packmat_benches::inputs::{COLD_BYTES, activations};
use packmat_benches::{codecs, label};
use packmat_kernels::{Precision, Product};
use packmat_tensor::{Encoding, Ggml};

use crate::turns::{best_of, copies, on_threads};

const SHAPE: [usize; 2] = [1536, 2048];
const BATCHES: usize = 64;
const GGML: [Ggml; 5] = [Ggml::Q8_0, Ggml::Q6_K, Ggml::Q5_K, Ggml::Q4_K, Ggml::Q4_0];

pub(crate) fn run() {
    let [rows, cols] = SHAPE;
    println!(
        "| {rows}×{cols}, one thread | GOP/s at 1 | At 64 | The worst batch | Against the best smaller one |"
    );
    println!("| --- | --- | --- | --- | --- |");
    let x = activations(BATCHES, cols);
    let mut y = vec![0.0; BATCHES * rows];
    for codec in codecs().chain(GGML.map(Encoding::from)) {
        let store = copies(codec, SHAPE, COLD_BYTES);
        for &precision in Precision::ALL {
            let seconds: [f64; BATCHES] = on_threads(1, || {
                best_of(5, |index, call| {
                    let weights = &store.entries()[call % store.entries().len()];
                    let product = Product::of(weights).unwrap().precision(precision);
                    product.apply(&x[..(index + 1) * cols], &mut y[..(index + 1) * rows]).unwrap();
                })
            });
            let speed = |batch: usize| (2 * batch * rows * cols) as f64 / seconds[batch - 1] / 1e9;
            let ratio = |batch: usize| speed(batch) / (1..batch).map(speed).fold(0.0, f64::max);
            let worst = (2..=BATCHES).min_by(|&a, &b| ratio(a).total_cmp(&ratio(b))).unwrap();
            let name = label(codec, precision);
            println!(
                "| {name} | {:.0} | {:.0} | {worst} | {:.2} |",
                speed(1),
                speed(BATCHES),
                ratio(worst)
            );
        }
    }
}
