//! The race of dense products.

use std::time::{Duration, Instant};

use candle_core::quantized::GgmlDType;
use packmat_benches::best_seconds;
use packmat_benches::inputs::{COLD_BYTES, activations, aligned, gaussian};
use packmat_benches::limits::{self, MultiplyAdd, PREFETCH_DISTANCES};
use packmat_kernels::{Precision, Target};
use serde_json::json;

use crate::contenders::{self, BUDGET, Contender, Round, Width};
use crate::shim::Fork;
use crate::{ggml_contenders, runtimes};

/// Contenders take turns, so that a slow moment of the machine does not single one out.
const TURNS: usize = 24;
/// One that has had this much time in a heat, and a few turns, sits the others out.
const ALLOWANCE: Duration = Duration::from_millis(250);
const LEAST_TURNS: usize = 3;
/// The rows of the weights whose results are checked.
const CHECKED_ROWS: usize = 192;

fn contenders(width: Width, shape: [usize; 2], precisions: &[Precision]) -> Vec<Contender> {
    let weights = gaussian(shape[0] * shape[1], 0.02);
    let mut all = contenders::packmat(width, shape, &weights, precisions);
    all.extend(ggml_contenders::all(width, shape, &weights));
    // The others choose their instructions at run time, so they cannot be held to fewer.
    if Target::supported().next() == Some(Target::default()) {
        let candle = |dtype| contenders::candle(dtype, shape, &weights);
        match width {
            Width::Floats => all.extend(contenders::f32_libraries(shape, &weights)),
            Width::Bytes => all.extend(candle(GgmlDType::Q8_0)),
            Width::Narrower => {
                all.extend([GgmlDType::Q4_0, GgmlDType::Q4K].into_iter().filter_map(candle))
            }
        }
        all.extend(runtimes::all(width, shape, &weights));
    }
    all
}

/// Relative RMS against f64 on the first rows of a contender's own decoded weights.
pub fn error(decoded: &[f32], [rows, cols]: [usize; 2], x: &[f32], y: &[f32]) -> f64 {
    let mut noise = 0.0;
    let mut signal = 0.0;
    for (x, y) in x.chunks(cols).zip(y.chunks(rows)).rev().take(8) {
        for (weights, &got) in decoded.chunks(cols).zip(y) {
            let exact: f64 =
                weights.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
            (noise, signal) = (noise + (f64::from(got) - exact).powi(2), signal + exact * exact);
        }
    }
    (noise / signal).sqrt()
}

/// A contender's results at one batch.
#[derive(Clone, Default)]
struct Score {
    weights_per_second: f64,
    error: f64,
    spent: Duration,
}

/// Bytes per second, with all threads reading.
fn read_bandwidth(buffer: &[u8]) -> f64 {
    let share = buffer.len() / rayon::current_num_threads();
    let read = |ahead| {
        rayon::broadcast(|thread| limits::read(&buffer[thread.index() * share..][..share], ahead));
    };
    let rate = |ahead| buffer.len() as f64 / best_seconds(BUDGET, || read(ahead));
    PREFETCH_DISTANCES.map(rate).into_iter().fold(0.0, f64::max)
}

/// One turn. It also checks the results, the first time.
fn take_turn(
    contender: &Contender,
    shape @ [rows, cols]: [usize; 2],
    x: &[f32],
    y: &mut [f32],
    score: &mut Score,
) {
    let batch = x.len() / cols;
    // A small batch reads its weights from memory, as a model that generates text does.
    let distinct = if batch <= 8 { contender.copies } else { 1 };
    let products = distinct.max(100_000_000 / (batch * rows * cols));
    y.fill(f32::NAN);
    let start = Instant::now();
    let seconds = (contender.run)(Round { x, batch, products, distinct }, y);
    if score.spent.is_zero() {
        score.error = error(&contender.decoded, shape, x, y);
    }
    score.spent += start.elapsed();
    score.weights_per_second =
        score.weights_per_second.max((products * rows * cols) as f64 / seconds);
}

/// Times the contenders at one batch, and prints their results. `after_turn` may measure a limit.
pub fn heat(
    all: &[Contender],
    shape @ [rows, cols]: [usize; 2],
    batch: usize,
    mut after_turn: impl FnMut(),
) {
    let x = activations(batch, cols);
    let mut y = vec![0.0; batch * rows];
    let mut scores = vec![Score::default(); all.len()];
    for turn in 0..TURNS {
        for (contender, score) in all.iter().zip(&mut scores) {
            if turn < LEAST_TURNS || score.spent < ALLOWANCE {
                take_turn(contender, shape, &x, &mut y, score);
            }
        }
        after_turn();
    }
    for (contender, Score { weights_per_second, error, .. }) in all.iter().zip(scores) {
        let Contender { library, kind, bits, bound, .. } = contender;
        if error.is_nan() || error > *bound {
            // ik_llama.cpp accepts some shapes that it then does not multiply.
            assert_ne!(*library, "packmat", "{kind} is off by {error:e} at batch {batch}");
            eprintln!("left out: {library} {kind} is off by {error:e} at batch {batch}");
            continue;
        }
        let product = json!({
            "shape": shape, "threads": rayon::current_num_threads(), "batch": batch, "library": library,
            "kind": kind, "bits": bits, "weights_per_second": weights_per_second, "error": error,
        });
        println!("{}", json!({ "product": product }));
    }
}

/// Frees the decoded weights that no check needs.
pub fn keep_checked_rows(all: &mut [Contender], cols: usize) {
    for contender in all {
        contender.decoded = contender.decoded[..CHECKED_ROWS * cols].to_vec();
    }
}

/// The short race has only `int8`, and no floats.
pub fn race(shape: [usize; 2], is_short: bool) {
    let precisions = if is_short { &[Precision::Int8] } else { Precision::ALL };
    let threads = rayon::current_num_threads();
    let cold = aligned(&vec![1u8; COLD_BYTES]);
    let mut bandwidth = 0f64;
    for width in [Width::Floats, Width::Bytes, Width::Narrower].into_iter().skip(is_short.into()) {
        let mut all = contenders(width, shape, precisions);
        keep_checked_rows(&mut all, shape[1]);
        heat(&all, shape, 1, || bandwidth = bandwidth.max(read_bandwidth(&cold)));
        for batch in [4, 8, 16, 32, 256] {
            heat(&all, shape, batch, || ());
        }
    }
    let target = Target::default();
    let machine = json!({
        "shape": shape, "threads": threads, "target": target.name(), "bandwidth": bandwidth,
        "fma_peak": MultiplyAdd::Floats.peak(target), "byte_peak": MultiplyAdd::Bytes.peak(target),
        "peers_use_avx512": Fork::Llama.load().has_avx512() && Fork::Ik.load().has_avx512(),
    });
    println!("{}", json!({ "machine": machine }));
}
