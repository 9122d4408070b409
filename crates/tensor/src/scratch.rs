//! Buffers that each thread keeps, since fresh memory costs a page fault for every 4 KiB.

use std::cell::RefCell;

use crate::pieces::TASK;

thread_local! {
    /// What is lent out is not in here, so work can borrow further buffers.
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// Lends `len` values that hold whatever was left in them.
pub(crate) fn with_values<R>(len: usize, work: impl FnOnce(&mut [f32]) -> R) -> R {
    let mut values =
        SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten().unwrap_or_default();
    values.resize(len.max(values.len()), 0.0);
    let result = work(&mut values[..len]);
    // A task of f64 is the most that is worth keeping.
    if values.len() <= 2 * TASK {
        // This fails only while the thread exits.
        let _ = SPARE.try_with(|spare| spare.borrow_mut().push(values));
    }
    result
}

/// The same for bytes.
pub(crate) fn with_bytes<R>(len: usize, work: impl FnOnce(&mut [u8]) -> R) -> R {
    with_values(len.div_ceil(4), |values| work(&mut bytemuck::cast_slice_mut(values)[..len]))
}
