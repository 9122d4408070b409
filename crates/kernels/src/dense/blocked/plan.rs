//! How the blocked route cuts up its operands.

use std::ops::Range;

use packmat_codecs::vector::{Geometry, MAX_BLOCK};
use packmat_simd::Target;

use crate::dense::arithmetic::Arithmetic;
use crate::dense::job::Weights;
use crate::ranges::even_part_len;

/// The most words in a row of a panel. The tallest then fills half of a 32 KiB first-level cache.
pub(super) const DEPTH: usize = 384;
pub(super) const MAX_HEIGHT: usize = height(32);
/// The rows of the weights whose totals are kept at a time: whole panels, and whole vectors.
pub(super) const BAND: usize = 192;
/// Tasks start at a multiple of this, for the same reason.
pub(super) const ROW_MULTIPLE: usize = 48;
/// Segments are a multiple of this many values.
pub(super) const GRID_LEN: usize = 32;
/// One slab of this many inputs stays in a 512 KiB second-level cache.
const MOST_INPUTS_AT_A_TIME: usize = 256;
/// All the transposed inputs should stay in the third-level cache.
const MAX_INPUT_WORDS: usize = 2 << 20;

/// The rows of a panel: with two vectors of sums each, they take three quarters of the registers.
pub(super) const fn height(registers: usize) -> usize {
    registers * 3 / 8
}

/// A range of columns. Only the last of a matrix may end inside a segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Slab {
    pub(super) cols: Range<usize>,
    pub(super) words: Range<usize>,
    pub(super) segments: Range<usize>,
}

/// Where a panel lies in the weights.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) rows: Range<usize>,
    pub(super) slab: Slab,
}

pub(super) struct Plan {
    cols: usize,
    per_word: usize,
    slab_len: usize,
    segment_len: usize,
    copies_integers: bool,
    lanes: usize,
    height: usize,
}

/// The longest segments that each lie within one group in every row, if those are of any use.
pub(in crate::dense) fn segment_within_groups(
    weights: &Weights<'_>,
    geometry: Geometry,
) -> Option<usize> {
    let stride = if weights.rows > 1 { weights.stride } else { 0 };
    let len = 1 << (weights.origin | stride | geometry.group_len()).trailing_zeros();
    // A row must also start with a block or a group, on any target.
    (len >= geometry.group_len().clamp(GRID_LEN, MAX_BLOCK)).then_some(len)
}

impl Plan {
    /// `copyable` is the codec's geometry if it has integers for this arithmetic.
    pub(super) fn new<A: Arithmetic>(
        weights: &Weights<'_>,
        copyable: Option<Geometry>,
        batch: usize,
        target: Target,
    ) -> Self {
        let cols = weights.cols;
        let slabs = cols.div_ceil(DEPTH * A::PER_WORD);
        let even = cols.div_ceil(slabs).next_multiple_of(MAX_BLOCK);
        let within_groups = copyable
            .and_then(|geometry| segment_within_groups(weights, geometry))
            .filter(|&len| batch as f32 <= A::COPIED_BATCH * len as f32);
        let segment_len = within_groups.unwrap_or(even).min(A::SEGMENT);
        Self {
            cols,
            per_word: A::PER_WORD,
            slab_len: even.next_multiple_of(segment_len),
            segment_len,
            copies_integers: within_groups.is_some(),
            lanes: target.lanes(),
            height: height(target.registers()),
        }
    }

    #[inline(always)]
    pub(super) fn cols(&self) -> usize {
        self.cols
    }

    /// The columns that are rounded with one step: a segment, or two that are half a block each.
    #[inline(always)]
    pub(super) fn rounded_len(&self) -> usize {
        self.segment_len.max(MAX_BLOCK)
    }

    /// The words whose products are added up as integers.
    #[inline(always)]
    pub(super) fn segment_words(&self) -> usize {
        self.segment_len / self.per_word
    }

    /// Whether panels take the codec's own integers, instead of rounding its values.
    pub(super) fn copies_integers(&self) -> bool {
        self.copies_integers
    }

    pub(super) fn height(&self) -> usize {
        self.height
    }

    /// The inputs in a strip. The last strip may have half as many lanes.
    pub(super) fn strip_rows(&self) -> usize {
        2 * self.lanes
    }

    /// How many inputs of `batch` are laid out at a time: whole strips, in parts of even size.
    pub(super) fn part(&self, batch: usize) -> usize {
        let most =
            (MAX_INPUT_WORDS / self.cols.div_ceil(self.per_word)).clamp(1, MOST_INPUTS_AT_A_TIME);
        even_part_len(batch, most).next_multiple_of(self.strip_rows())
    }

    #[inline(always)]
    pub(super) fn slabs(&self) -> usize {
        self.cols.div_ceil(self.slab_len)
    }

    #[inline(always)]
    pub(super) fn slab(&self, index: usize) -> Slab {
        let cols = index * self.slab_len..self.cols.min((index + 1) * self.slab_len);
        let words = cols.start / self.per_word..cols.end.div_ceil(self.per_word);
        let segments = cols.start / self.segment_len..cols.end.div_ceil(self.segment_len);
        Slab { cols, words, segments }
    }

    /// The panels of a band in their order, each with the one that follows it. After the last
    /// comes the first of the next band, whether or not there is one.
    pub(super) fn panels(&self, band: Range<usize>) -> impl Iterator<Item = (Place, Place)> {
        let Range { start, end } = band;
        (0..self.slabs()).flat_map(move |index| {
            let slab = self.slab(index);
            (start..end).step_by(self.height).map(move |row| {
                let place = Place { rows: row..end.min(row + self.height), slab: slab.clone() };
                let (row, slab) = match place.rows.end {
                    row if row < end => (row, slab.clone()),
                    _ if index + 1 < self.slabs() => (start, self.slab(index + 1)),
                    _ => (end, self.slab(0)),
                };
                (place, Place { rows: row..row + self.height, slab })
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dense::arithmetic::{Bytes, Floats, Shorts};
    use crate::ranges::parts;

    const GROUPS_OF_256: Geometry = Geometry::header_first(16, 256, 4);

    fn weights(cols: usize, origin: usize) -> Weights<'static> {
        Weights { bytes: &[], origin, rows: 500, cols, stride: cols, scale: 1.0 }
    }

    fn check_slabs<A: Arithmetic>(cols: usize, copyable: Option<Geometry>) {
        let plan = Plan::new::<A>(&weights(cols, 0), copyable, 32, Target::default());
        let slabs: Vec<Slab> = (0..plan.slabs()).map(|index| plan.slab(index)).collect();
        assert!(slabs.iter().flat_map(|slab| slab.cols.clone()).eq(0..cols));
        assert!(slabs.iter().flat_map(|slab| slab.words.clone()).eq(0..cols.div_ceil(A::PER_WORD)));
        assert!(
            slabs
                .iter()
                .flat_map(|slab| slab.segments.clone())
                .eq(0..cols.div_ceil(plan.segment_len))
        );
        assert!(slabs.iter().all(|slab| slab.words.len() <= DEPTH && slab.words.start % 16 == 0));
        assert!(plan.segment_len <= A::SEGMENT && plan.segment_len.is_multiple_of(GRID_LEN));
    }

    #[test]
    fn slabs_cover_the_columns_in_whole_segments() {
        for cols in (1..5000).step_by(37).chain((32..5000).step_by(32)) {
            check_slabs::<Floats>(cols, None);
            for copyable in [None, Some(GROUPS_OF_256), Some(Geometry::whole_groups(32, 18))] {
                check_slabs::<Shorts>(cols, copyable);
                check_slabs::<Bytes>(cols, copyable);
            }
        }
    }

    #[test]
    fn a_copied_segment_never_crosses_groups() {
        let segment = |cols, origin| segment_within_groups(&weights(cols, origin), GROUPS_OF_256);
        assert_eq!(segment(2304, 0), Some(256));
        assert_eq!(segment(2304, 128), Some(128));
        assert_eq!(segment(576, 0), Some(64));
        assert_eq!(segment(96, 0), None);
        assert_eq!(segment(2305, 0), None);
    }

    #[test]
    fn each_panel_is_announced_by_the_one_before() {
        let plan = Plan::new::<Floats>(&weights(1000, 0), None, 32, Target::default());
        let panels: Vec<_> = parts(48..500, BAND).flat_map(|band| plan.panels(band)).collect();
        let covered: usize =
            panels.iter().map(|(place, _)| place.rows.len() * place.slab.cols.len()).sum();
        assert_eq!(covered, (500 - 48) * 1000);
        for pair in panels.windows(2) {
            let announced = &pair[0].1;
            let next = &pair[1].0;
            assert_eq!((announced.rows.start, &announced.slab), (next.rows.start, &next.slab));
        }
    }
}
