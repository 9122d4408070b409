//! Cutting a small batch into *passes*: the few inputs that one reading of the weights serves.
//!
//! A microkernel is compiled for each number of inputs in a pass. A fallback target has only the smallest
//! and the largest, which saves a tenth of the build.

use std::ops::Range;

use packmat_simd::{Simd, Target};

/// Whether `S` has a microkernel for so many inputs, of at most `most`.
pub(super) const fn is_compiled<S: Simd>(inputs: usize, most: usize) -> bool {
    !S::IS_FALLBACK || inputs == 1 || inputs == most
}

/// Passes that have a microkernel, of as even a size as may be.
pub(super) fn passes(
    target: Target,
    batch: usize,
    most: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + Clone + use<> {
    let is_fallback = target.is_fallback();
    let whole = batch / most;
    let count = if is_fallback { whole + batch % most } else { batch.div_ceil(most) };
    let start = move |pass: usize| match is_fallback {
        true => pass + pass.min(whole) * (most - 1),
        false => batch * pass / count,
    };
    (0..count).map(move |pass| start(pass)..start(pass + 1))
}

#[test]
fn passes_cover_the_batch_in_sizes_that_are_compiled() {
    for (target, batch) in
        Target::supported().flat_map(|target| (1..14).map(move |batch| (target, batch)))
    {
        let all = passes(target, batch, 4);
        assert!(all.clone().flatten().eq(0..batch));
        let shortest = all.clone().map(|pass| pass.len()).min().unwrap();
        for len in all.map(|pass| pass.len()) {
            assert!(if target.is_fallback() {
                [1, 4].contains(&len)
            } else {
                len <= 4.min(shortest + 1)
            });
        }
    }
}
