//! Fetching the next panel's weights while this one is multiplied.
//!
//! A CPU drops requests that come too many at once. So the inner loop pauses now and then to make
//! a few, and they are spread evenly over the panel's time.

use packmat_codecs::vector::Geometry;
use packmat_simd::Simd;

use super::blocking::Place;
use crate::families::stream::operand::Operand;
use crate::slices::CACHE_LINE;

/// The lines that are asked for together.
const BURST: usize = 4;
/// Pausing more often than after so many words would slow the inner loop.
const SHORTEST_PAUSE: usize = 4;

pub(super) struct Upcoming<'a> {
    bytes: &'a [u8],
    geometry: Geometry,
    stride: usize,
    cols: usize,
    /// The position of the first value of the next row, and the rows from there on.
    position: usize,
    rows: usize,
    /// The offsets that are left of the row at hand.
    offset: usize,
    end: usize,
    pause: usize,
    bursts_per_pause: usize,
}

impl<'a> Upcoming<'a> {
    /// Plans to fetch `place` while the inner loop takes `words` words.
    pub(super) fn new(
        weights: &Operand<'a>,
        geometry: Geometry,
        place: &Place,
        words: usize,
    ) -> Self {
        let mut cols = place.depth.cols.len();
        let mut rows = place.rows.len();
        // Whole rows follow each other, and so are fetched as one.
        if cols == weights.stride {
            cols *= std::mem::replace(&mut rows, 1);
        }
        let row_bytes = geometry.group_offset(cols) + 2 * geometry.group_bytes() + CACHE_LINE;
        let bursts = rows * row_bytes.div_ceil(BURST * CACHE_LINE);
        let pause = 1 << (2 * words / bursts).max(SHORTEST_PAUSE).ilog2();
        Self {
            bytes: weights.bytes,
            geometry,
            stride: weights.stride,
            cols,
            position: weights.start(place.rows.start) + place.depth.cols.start,
            rows,
            offset: 0,
            end: 0,
            pause,
            bursts_per_pause: (bursts * pause).div_ceil(words),
        }
    }

    /// The most words between two calls of [`fetch_some`](Self::fetch_some).
    #[inline(always)]
    pub(super) fn pause(&self) -> usize {
        self.pause
    }

    #[inline(always)]
    pub(super) fn fetch_some<S: Simd>(&mut self, s: S) {
        for _ in 0..self.bursts_per_pause {
            if self.offset >= self.end {
                if self.rows == 0 {
                    self.pause = usize::MAX;
                    return;
                }
                let last = self.geometry.group_offset(self.position + self.cols - 1);
                self.offset = self.geometry.group_offset(self.position);
                // The row need not start with a line.
                self.end = last + self.geometry.group_bytes() + CACHE_LINE;
                self.position += self.stride;
                self.rows -= 1;
            }
            for line in 0..BURST {
                s.prefetch_far(self.bytes, self.offset + CACHE_LINE * line);
            }
            self.offset += BURST * CACHE_LINE;
        }
    }
}
