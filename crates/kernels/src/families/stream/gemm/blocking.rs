//! How a GEMM cuts up its operands for the caches.

use std::ops::Range;

use packmat_codecs::vector::{Geometry, MAX_BLOCK};
use packmat_simd::Target;

use crate::Precision;
use crate::families::Request;
use crate::families::stream::arithmetic::{Arithmetic, Bytes, Floats, Shorts};
use crate::families::stream::operand::Operand;
use crate::ranges::even_part_len;

/// The most words in a row of a panel. The tallest then fills half of a 32 KiB first-level cache.
pub(super) const MAX_DEPTH: usize = 384;
pub(super) const MAX_HEIGHT: usize = height(32);
/// The rows of the weights whose totals are kept at a time: whole panels, and whole vectors.
pub(super) const ROWS_AT_A_TIME: usize = 192;
/// Tasks start at a multiple of this, for the same reason.
pub(in crate::families::stream) const ROW_MULTIPLE: usize = 48;
/// Segments are a multiple of this many values.
pub(super) const GRID_LEN: usize = 32;
/// One depth range of this many inputs stays in a 512 KiB second-level cache.
const MOST_INPUTS_AT_A_TIME: usize = 256;
/// All the transposed inputs should stay in the third-level cache.
const MAX_INPUT_WORDS: usize = 2 << 20;

/// The rows of a panel: with two vectors of sums each, they take three quarters of the registers.
pub(super) const fn height(registers: usize) -> usize {
    registers * 3 / 8
}

/// A range of columns. Only the last of a matrix may end inside a segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct DepthRange {
    pub(super) cols: Range<usize>,
    pub(super) words: Range<usize>,
    pub(super) segments: Range<usize>,
}

/// Where a panel lies in the weights.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) rows: Range<usize>,
    pub(super) depth: DepthRange,
}

pub(super) struct Blocking {
    cols: usize,
    per_word: usize,
    depth_len: usize,
    segment_len: usize,
    copies_integers: bool,
    height: usize,
}

/// The inputs in a panel. The last may have half as many lanes.
pub(in crate::families::stream) fn panel_inputs(target: Target) -> usize {
    2 * target.lanes()
}

/// How many inputs are laid out at a time: whole panels, in parts of even size.
pub(in crate::families::stream) fn part_len(cols: usize, request: Request) -> usize {
    let per_word = match request.precision {
        Precision::Exact => Floats::PER_WORD,
        Precision::Fast => Shorts::PER_WORD,
        Precision::Int8 => Bytes::PER_WORD,
    };
    let most = (MAX_INPUT_WORDS / cols.div_ceil(per_word)).clamp(1, MOST_INPUTS_AT_A_TIME);
    even_part_len(request.batch, most).next_multiple_of(panel_inputs(request.target))
}

/// The longest segments that each lie within one group in every row, if those are of any use.
pub(in crate::families::stream) fn segment_within_groups(
    weights: &Operand<'_>,
    geometry: Geometry,
) -> Option<usize> {
    let stride = if weights.rows > 1 { weights.stride } else { 0 };
    let len = 1 << (weights.origin | stride | geometry.group_len()).trailing_zeros();
    // A row must also start with a block or a group, on any target.
    (len >= geometry.group_len().clamp(GRID_LEN, MAX_BLOCK)).then_some(len)
}

impl Blocking {
    /// `copyable` is the codec's geometry if it has integers for this arithmetic.
    pub(super) fn new<A: Arithmetic>(
        weights: &Operand<'_>,
        copyable: Option<Geometry>,
        batch: usize,
        target: Target,
    ) -> Self {
        let cols = weights.cols;
        let depth_ranges = cols.div_ceil(MAX_DEPTH * A::PER_WORD);
        let even = cols.div_ceil(depth_ranges).next_multiple_of(MAX_BLOCK);
        let within_groups = copyable
            .and_then(|geometry| segment_within_groups(weights, geometry))
            .filter(|&len| batch as f32 <= A::COPIED_BATCH * len as f32);
        let segment_len = within_groups.unwrap_or(even).min(A::SEGMENT);
        Self {
            cols,
            per_word: A::PER_WORD,
            depth_len: even.next_multiple_of(segment_len),
            segment_len,
            copies_integers: within_groups.is_some(),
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

    #[inline(always)]
    pub(super) fn depth_ranges(&self) -> usize {
        self.cols.div_ceil(self.depth_len)
    }

    #[inline(always)]
    pub(super) fn depth(&self, index: usize) -> DepthRange {
        let cols = index * self.depth_len..self.cols.min((index + 1) * self.depth_len);
        let words = cols.start / self.per_word..cols.end.div_ceil(self.per_word);
        let segments = cols.start / self.segment_len..cols.end.div_ceil(self.segment_len);
        DepthRange { cols, words, segments }
    }

    /// The panels of some rows in their order, each with the one that follows it. After the last
    /// comes the first of the next rows, whether or not there is one.
    pub(super) fn panels(&self, rows: Range<usize>) -> impl Iterator<Item = (Place, Place)> {
        let Range { start, end } = rows;
        (0..self.depth_ranges()).flat_map(move |index| {
            let depth = self.depth(index);
            (start..end).step_by(self.height).map(move |row| {
                let place = Place { rows: row..end.min(row + self.height), depth: depth.clone() };
                let (row, depth) = match place.rows.end {
                    row if row < end => (row, depth.clone()),
                    _ if index + 1 < self.depth_ranges() => (start, self.depth(index + 1)),
                    _ => (end, self.depth(0)),
                };
                (place, Place { rows: row..row + self.height, depth })
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ranges::parts;

    const GROUPS_OF_256: Geometry = Geometry::header_first(16, 256, 4);

    fn weights(cols: usize, origin: usize) -> Operand<'static> {
        Operand { bytes: &[], origin, rows: 500, cols, stride: cols, scale: 1.0 }
    }

    fn check_depth_ranges<A: Arithmetic>(cols: usize, copyable: Option<Geometry>) {
        let blocking = Blocking::new::<A>(&weights(cols, 0), copyable, 32, Target::default());
        let depth_ranges: Vec<DepthRange> =
            (0..blocking.depth_ranges()).map(|index| blocking.depth(index)).collect();
        assert!(depth_ranges.iter().flat_map(|depth| depth.cols.clone()).eq(0..cols));
        assert!(
            depth_ranges
                .iter()
                .flat_map(|depth| depth.words.clone())
                .eq(0..cols.div_ceil(A::PER_WORD))
        );
        assert!(
            depth_ranges
                .iter()
                .flat_map(|depth| depth.segments.clone())
                .eq(0..cols.div_ceil(blocking.segment_len))
        );
        assert!(
            depth_ranges
                .iter()
                .all(|depth| depth.words.len() <= MAX_DEPTH && depth.words.start % 16 == 0)
        );
        assert!(
            blocking.segment_len <= A::SEGMENT && blocking.segment_len.is_multiple_of(GRID_LEN)
        );
    }

    #[test]
    fn depth_ranges_cover_the_columns_in_whole_segments() {
        for cols in (1..5000).step_by(37).chain((32..5000).step_by(32)) {
            check_depth_ranges::<Floats>(cols, None);
            for copyable in [None, Some(GROUPS_OF_256), Some(Geometry::whole_groups(32, 18))] {
                check_depth_ranges::<Shorts>(cols, copyable);
                check_depth_ranges::<Bytes>(cols, copyable);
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
        let blocking = Blocking::new::<Floats>(&weights(1000, 0), None, 32, Target::default());
        let panels: Vec<_> =
            parts(48..500, ROWS_AT_A_TIME).flat_map(|rows| blocking.panels(rows)).collect();
        let covered: usize =
            panels.iter().map(|(place, _)| place.rows.len() * place.depth.cols.len()).sum();
        assert_eq!(covered, (500 - 48) * 1000);
        for pair in panels.windows(2) {
            let announced = &pair[0].1;
            let next = &pair[1].0;
            assert_eq!((announced.rows.start, &announced.depth), (next.rows.start, &next.depth));
        }
    }
}
