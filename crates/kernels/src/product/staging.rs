//! Products whose rows lie apart, or whose results are added.
//!
//! The routes want unbroken rows, and may write a result twice: if rounding turns out not to suit
//! the operands, they start again. So such an operand goes through scratch memory, in parts of the
//! batch.

use std::ops::Range;

use packmat_simd::Target;

use crate::activation::scaled_add;
use crate::ranges::{even_part_len, parts};
use crate::scratch::with_scratch;
use crate::{Error, Rows, RowsMut};

/// The routes take about as many at a time themselves.
const MOST_INPUTS: usize = 256;
/// With fewer, reading the weights again would cost more than any miss of the cache.
const LEAST_INPUTS: usize = 32;
/// A part should stay in the third-level cache.
const PART_VALUES: usize = 2 << 20;

#[derive(Clone, Copy)]
pub(super) enum Writing {
    Over,
    Adding(Target),
}

/// `multiply` takes unbroken rows, and its weights have `rows` rows of `cols`.
pub(super) fn apply(
    [rows, cols]: [usize; 2],
    multiply: impl Fn(&[f32], &mut [f32]) -> Result<(), Error>,
    x: Rows<'_>,
    mut y: RowsMut<'_>,
    writing: Writing,
) -> Result<(), Error> {
    let [batch, _] = x.shape();
    x.check_shape("the input", [batch, cols])?;
    y.check_shape("the output", [batch, rows])?;
    if batch == 0 || rows == 0 {
        return Ok(());
    }
    if let (Writing::Over, Some(x), Some(y)) = (writing, x.unbroken(0..batch), y.unbroken(0..batch))
    {
        return multiply(x, y);
    }
    let staged_cols = if x.unbroken(0..batch).is_some() { 0 } else { cols };
    let most = (PART_VALUES / (rows + staged_cols)).clamp(LEAST_INPUTS, MOST_INPUTS);
    // Parts of even size, in whole vectors.
    for inputs in parts(0..batch, even_part_len(batch, most).next_multiple_of(LEAST_INPUTS)) {
        with_unbroken(x, inputs.clone(), |x| match (writing, y.unbroken(inputs.clone())) {
            (Writing::Over, Some(y)) => multiply(x, y),
            _ => with_scratch(inputs.len() * rows, |results| {
                multiply(x, results)?;
                for (input, results) in inputs.zip(results.chunks(rows)) {
                    match writing {
                        Writing::Over => y.row(input).copy_from_slice(results),
                        Writing::Adding(target) => scaled_add(target, y.row(input), 1.0, results)?,
                    }
                }
                Ok(())
            }),
        })?;
    }
    Ok(())
}

fn with_unbroken<T>(x: Rows<'_>, inputs: Range<usize>, work: impl FnOnce(&[f32]) -> T) -> T {
    if let Some(x) = x.unbroken(inputs.clone()) {
        return work(x);
    }
    let [_, cols] = x.shape();
    with_scratch(inputs.len() * cols, |copy| {
        inputs.zip(copy.chunks_mut(cols)).for_each(|(input, to)| to.copy_from_slice(x.row(input)));
        work(copy)
    })
}
