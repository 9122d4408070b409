//! A pool that survives `fork`.
//!
//! A forked child has none of its parent's threads, so work that it gave to rayon's global pool
//! would wait for ever. This pool is made anew in each process.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};

struct Kept {
    process: u32,
    threads: Option<NonZeroUsize>,
    pool: Arc<ThreadPool>,
}

static KEPT: Mutex<Option<Kept>> = Mutex::new(None);

/// Runs `work` on so many threads, or on one for each core.
pub(crate) fn in_pool<T: Send>(
    threads: Option<NonZeroUsize>,
    work: impl FnOnce() -> T + Send,
) -> Result<T, ThreadPoolBuildError> {
    Ok(pool_of(threads)?.install(work))
}

pub(crate) fn new_pool(threads: Option<NonZeroUsize>) -> Result<ThreadPool, ThreadPoolBuildError> {
    ThreadPoolBuilder::new().num_threads(threads.map_or(0, NonZeroUsize::get)).build()
}

fn pool_of(threads: Option<NonZeroUsize>) -> Result<Arc<ThreadPool>, ThreadPoolBuildError> {
    let build = || new_pool(threads).map(Arc::new);
    // Never waited for, since the thread that held it at a fork would not exist to release it.
    let Ok(mut kept) = KEPT.try_lock() else { return build() };
    let process = std::process::id();
    // Dropping the parent's pool would try to wake its threads.
    std::mem::forget(kept.take_if(|kept| kept.process != process));
    if let Some(kept) = kept.as_ref().filter(|kept| kept.threads == threads) {
        return Ok(Arc::clone(&kept.pool));
    }
    let pool = build()?;
    *kept = Some(Kept { process, threads, pool: Arc::clone(&pool) });
    Ok(pool)
}
