//! Memory that each thread keeps between calls.

use std::cell::RefCell;

const LINE: usize = 64;

thread_local! {
    /// A stack, because a thread that waits for another may start other work meanwhile.
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// Lends `len` values that start on a cache line and hold whatever was left in them.
pub(crate) fn with_scratch<T>(len: usize, work: impl FnOnce(&mut [f32]) -> T) -> T {
    let mut memory =
        SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten().unwrap_or_default();
    if memory.len() < len + LINE {
        memory = vec![0.0; len + LINE];
    }
    let start = memory.as_ptr().addr().wrapping_neg() % LINE / size_of::<f32>();
    let result = work(&mut memory[start..][..len]);
    // This fails only while the thread exits, and then the memory is not needed again.
    let _ = SPARE.try_with(|spare| spare.borrow_mut().push(memory));
    result
}
