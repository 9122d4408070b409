//! Timing contenders in turns, on weights that are not in the cache.

use std::time::Instant;

use packmat_benches::inputs::{gaussian, mapped_copies};
use packmat_kernels::with_ready_threads;
use packmat_tensor::{Codec, Encoding, Ggml, Store, Trellis};

/// One type of each family.
pub(crate) const FAMILIES: [Encoding; 3] =
    [Encoding::Codec(Codec::I8), Encoding::Ggml(Ggml::Q4_0), Encoding::Trellis(Trellis::Tcq4)];

/// Mapped copies of a random matrix, of at least `bytes` in all.
pub(crate) fn copies(codec: Encoding, shape: [usize; 2], bytes: usize) -> Store {
    let store = mapped_copies(codec, shape, &gaussian(shape[0] * shape[1], 0.02), bytes);
    store.verify(&()).unwrap();
    store
}

/// The best seconds of each contender. `run` gets its number, and a number that rises with every call.
pub(crate) fn best_of<const N: usize>(turns: usize, mut run: impl FnMut(usize, usize)) -> [f64; N] {
    let mut best = [f64::INFINITY; N];
    for call in 0..turns * N {
        let start = Instant::now();
        run(call % N, call);
        best[call % N] = best[call % N].min(start.elapsed().as_secs_f64());
    }
    best
}

pub(crate) fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
    pool.install(|| with_ready_threads(work))
}
