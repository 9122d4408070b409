//! What takes the pool's place without the feature `threads`.

pub(super) fn with_ready_threads<T>(work: impl FnOnce() -> T) -> T {
    work()
}

pub(super) fn task_count(_work: usize) -> usize {
    1
}

pub(super) fn join(first: impl FnOnce(), second: impl FnOnce()) {
    first();
    second();
}
