//! The race of dense products.

use candle_core::quantized::GgmlDType;
use packmat_benches::inputs::{COLD_BYTES, activations, gaussian};
use packmat_benches::limits;
use packmat_kernels::Target;
use packmat_tensor::Codec;
use serde_json::json;

use crate::contenders::{self, Contender, Round};
use crate::ggml;

/// Contenders take turns, so that a slow moment of the machine does not single one out.
const TURNS: usize = 5;
/// The rows of the weights whose results are checked.
const CHECKED_ROWS: usize = 192;

fn contenders(shape: [usize; 2]) -> Vec<Contender> {
    let weights = gaussian(shape[0] * shape[1], 0.02);
    let mut all: Vec<Contender> =
        Codec::ALL.iter().flat_map(|&codec| contenders::packmat(codec, shape, &weights)).collect();
    for (kind, bits) in
        [(c"f16", 16.0), (c"q8_0", 8.5), (c"q4_0", 4.5), (c"q4_K", 4.5), (c"iq4_nl", 4.5)]
    {
        all.extend(
            [false, true]
                .into_iter()
                .filter_map(|repack| ggml::contender(kind, bits, repack, shape, &weights)),
        );
    }
    all.extend(
        [GgmlDType::Q8_0, GgmlDType::Q4_0, GgmlDType::Q4K]
            .into_iter()
            .filter_map(|dtype| contenders::candle(dtype, shape, &weights)),
    );
    all.extend(contenders::f32_libraries(shape, &weights));
    all.iter_mut().for_each(|contender| {
        contender.decoded = contender.decoded[..CHECKED_ROWS * shape[1]].to_vec()
    });
    all
}

/// Relative RMS against f64 on the contender's own decoded weights.
fn error(contender: &Contender, [rows, cols]: [usize; 2], x: &[f32], y: &[f32]) -> f64 {
    let (mut noise, mut signal) = (0.0, 0.0);
    for (x, y) in x.chunks(cols).zip(y.chunks(rows)).rev().take(8) {
        for (weights, &got) in contender.decoded.chunks(cols).zip(y) {
            let exact: f64 =
                weights.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
            (noise, signal) = (noise + (f64::from(got) - exact).powi(2), signal + exact * exact);
        }
    }
    (noise / signal).sqrt()
}

pub fn race(shape @ [rows, cols]: [usize; 2]) {
    let (all, threads) = (contenders(shape), rayon::current_num_threads());
    let (peak, bandwidth) =
        (limits::fma_peak(Target::default()), limits::read_bandwidth(COLD_BYTES));
    let machine = json!({
        "target": Target::default().name(), "fma_peak": peak, "bandwidth": bandwidth,
        "ggml_avx2": ggml::shim_has_avx2(), "ggml_avx512": ggml::shim_has_avx512(),
    });
    println!("{}", json!({ "machine": machine }));
    for batch in [1, 4, 32, 256] {
        let (x, mut y) = (activations(batch, cols), vec![0.0; batch * rows]);
        let mut results = vec![(0f64, 0.0); all.len()];
        for _ in 0..TURNS {
            for (contender, (rate, worst)) in all.iter().zip(&mut results) {
                // A small batch reads its weights from memory, as a model that generates text does.
                let distinct = if batch <= 4 { contender.copies } else { 1 };
                let products = distinct.max(100_000_000 / (batch * rows * cols));
                y.fill(f32::NAN);
                let seconds = (contender.run)(Round { x: &x, batch, products, distinct }, &mut y);
                (*rate, *worst) = (
                    rate.max((products * rows * cols) as f64 / seconds),
                    error(contender, shape, &x, &y),
                );
            }
        }
        for (Contender { library, kind, bits, .. }, (rate, error)) in all.iter().zip(results) {
            let bound = match *library {
                "packmat" if kind.ends_with("fast") => 1e-3,
                "packmat" => 1e-6,
                _ => 0.1,
            };
            assert!(error <= bound, "{library} {kind} is off by {error:e} at batch {batch}");
            let share = (rate * bits / 8.0 / bandwidth).max(2.0 * batch as f64 * rate / peak)
                / threads as f64;
            let product = json!({
                "shape": shape, "threads": threads, "batch": batch, "library": library, "kind": kind, "bits": bits,
                "weights_per_second": rate, "share": share, "error": error,
            });
            println!("{}", json!({ "product": product }));
        }
    }
}
