//! What takes the pool's place without the feature `threads`.

pub(super) fn with_ready_threads<T>(work: impl FnOnce() -> T) -> T {
    work()
}

pub(super) fn threads_for(_work: usize) -> usize {
    1
}

pub(super) fn run(numbers: std::ops::Range<usize>, work: &(dyn Fn(usize) + Sync)) {
    numbers.for_each(work);
}

pub(super) fn is_inside() -> bool {
    false
}

pub(super) fn join<A, B>(first: impl FnOnce() -> A, second: impl FnOnce() -> B) -> (A, B) {
    (first(), second())
}
