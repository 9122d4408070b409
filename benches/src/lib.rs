//! What packmat's benchmarks measure, and how.

mod cases;
pub mod inputs;
pub mod layouts;
pub mod limits;

use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use cases::{Case, Limit, Work, cases};
use packmat_kernels::Precision;
use packmat_tensor::{Codec, DType, Encoding, Trellis};

/// packmat's own codecs.
pub fn codecs() -> impl Iterator<Item = Encoding> {
    let streams = Codec::ALL.iter().copied().map(Encoding::Codec);
    streams.chain(Trellis::ALL.iter().rev().copied().map(Encoding::Trellis))
}

/// The type that a codec gives.
pub fn dtype(codec: Encoding) -> DType {
    match codec {
        Encoding::Codec(codec) => codec.into(),
        Encoding::Trellis(codec) => DType::Trellis(codec),
        Encoding::Ggml(codec) => DType::Ggml(codec),
        other => unreachable!("{other} is never timed"),
    }
}

/// The codec's name, and the precision's unless it is exact.
pub fn label(codec: Encoding, precision: Precision) -> String {
    if precision == Precision::Exact { codec.to_string() } else { format!("{codec} {precision}") }
}

/// How long `iterations` calls take.
pub fn time(iterations: u64, mut work: impl FnMut()) -> Duration {
    let start = Instant::now();
    (0..iterations).for_each(|_| work());
    start.elapsed()
}

/// The seconds of one call, as the best of the samples that fit into `budget`. Other users of the
/// machine can only make a sample slower.
pub fn best_seconds(budget: Duration, mut work: impl FnMut()) -> f64 {
    let start = Instant::now();
    let once = time(1, &mut work);
    let iterations = (budget.as_secs_f64() / 32.0 / once.as_secs_f64().max(1e-7)).max(1.0) as u64;
    let mut best = once.as_secs_f64();
    loop {
        best = best.min(time(iterations, &mut work).as_secs_f64() / iterations as f64);
        if start.elapsed() >= budget {
            return best;
        }
    }
}

/// Runs `work` in a pool of one thread.
pub fn on_one_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    static POOL: LazyLock<rayon::ThreadPool> =
        LazyLock::new(|| rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap());
    POOL.install(work)
}

/// Makes the Rust code of the manual compile as part of the tests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/first-engine.md")]
#[doc = include_str!("../../docs/products.md")]
#[doc = include_str!("../../docs/attention.md")]
struct Manual;
