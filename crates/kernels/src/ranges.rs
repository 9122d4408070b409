//! Cutting ranges of rows and columns up.

use std::ops::Range;

/// `range` in parts of `len`, of which the last may be shorter.
#[inline(always)]
pub(crate) fn parts(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(len).map(move |start| start..end.min(start + len))
}

/// The length of each part but the last, if `count` is cut into as few of at most `most` as will do, and
/// as evenly. `count` is not 0.
pub(crate) fn even_part_len(count: usize, most: usize) -> usize {
    count.div_ceil(count.div_ceil(most))
}

/// What two ranges have in common. Even if that is nothing, it lies within the second.
#[inline(always)]
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.clamp(b.start, b.end);
    start..a.end.clamp(start, b.end)
}

/// The shortest range that holds all of `ranges` that are not empty.
pub(crate) fn hull<'a>(ranges: impl Iterator<Item = &'a Range<usize>>) -> Range<usize> {
    let filled = ranges.filter(|range| !range.is_empty()).cloned();
    filled.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

/// The unbroken runs among `indices` that are wanted.
#[inline(always)]
pub(crate) fn runs(
    mut indices: Range<usize>,
    is_wanted: impl Fn(usize) -> bool + Clone,
) -> impl Iterator<Item = Range<usize>> + Clone {
    std::iter::from_fn(move || {
        let start = indices.find(|&index| is_wanted(index))?;
        Some(start..indices.find(|&index| !is_wanted(index)).unwrap_or(indices.end))
    })
}

/// The indices of those of some rising `numbers` that lie in `range`.
#[inline(always)]
pub(crate) fn within(numbers: &[usize], range: &Range<usize>) -> Range<usize> {
    numbers.partition_point(|&n| n < range.start)..numbers.partition_point(|&n| n < range.end)
}
