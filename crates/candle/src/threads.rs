//! Borrowing the threads that candle has for its own quantized products.

use candle_core::utils::barrier_pool;
use packmat_kernels::Threads;

/// They spin after their work, so a second pool would fight them, and small products gain from them too.
pub(crate) struct CandleThreads;

impl Threads for CandleThreads {
    fn count(&self) -> usize {
        barrier_pool().n_workers() + 1
    }

    fn run(&self, work: &(dyn Fn(usize) + Sync)) {
        // Unlike `execute`, this may be called from one of the pool's own threads.
        barrier_pool().execute_chunked(self.count(), |threads| threads.for_each(work));
    }
}
