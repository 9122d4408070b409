//! Fetching the next operand from memory while a loop goes over the lines of this one.

use std::ops::Range;

use packmat_simd::Simd;

use crate::slices::CACHE_LINE;

#[derive(Clone, Copy)]
pub(crate) enum Upcoming<'a> {
    /// All these bytes, which are about as many as the loop reads, and are read next. So they fit the first-level cache.
    Next(&'a [u8]),
    /// Lines from the start of these bytes on, which lie as those of the loop do.
    Strided(&'a [u8]),
}

/// What one pass over the lines asks for.
#[derive(Clone, Copy)]
pub(crate) struct Prefetcher<'a> {
    bytes: &'a [u8],
    start: usize,
    stride: usize,
    len: usize,
    is_near: bool,
}

impl<'a> Upcoming<'a> {
    /// For a pass that reads this `part` of the bytes of each of `lines` lines, which start `stride` apart.
    #[inline(always)]
    pub(crate) fn during(self, lines: usize, stride: usize, part: Range<usize>) -> Prefetcher<'a> {
        let len = part.end - part.start;
        let (bytes, start, stride) = match self {
            Self::Next(bytes) => (bytes, lines * part.start, len),
            Self::Strided(bytes) => (bytes, part.start, stride),
        };
        Prefetcher { bytes, start, stride, len, is_near: matches!(self, Self::Next(_)) }
    }

    /// Asks for what is left after passes that have read `len` bytes in all.
    #[inline(always)]
    pub(crate) fn finish<S: Simd>(self, s: S, len: usize) {
        if let Self::Next(bytes) = self {
            self.during(1, 0, len..bytes.len().max(len)).at(s, 0);
        }
    }
}

impl Prefetcher<'_> {
    #[inline(always)]
    pub(crate) fn at<S: Simd>(self, s: S, line: usize) {
        // With a single line, the stride is arbitrary.
        let start = line.wrapping_mul(self.stride).wrapping_add(self.start);
        for index in 0..self.len.div_ceil(CACHE_LINE) {
            let offset = start.wrapping_add(index * CACHE_LINE);
            if self.is_near {
                s.prefetch(self.bytes, offset)
            } else {
                s.prefetch_far(self.bytes, offset)
            }
        }
    }
}
