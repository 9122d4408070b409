//! Where the columns of an input stand among its terms.

use packmat_codecs::ggml::{SPAN, record_len};
use packmat_simd::Target;

use super::term::Lanes;

/// The GEMV along rows reads whole records. If a row has a *tail* beyond those, it reads one more that ends
/// with the row. So a gap of zeros comes before the tail, for the columns that it reads twice.
#[derive(Clone, Copy)]
pub(super) struct Columns {
    pub(super) per_term: usize,
    len: usize,
    tail_start: usize,
    gap: usize,
}

impl Columns {
    pub(super) fn new(len: usize, lanes: Lanes, target: Target) -> Self {
        let (per_term, record) = match lanes {
            Lanes::Rows => (SPAN, SPAN),
            Lanes::Spans => (target.lanes() * SPAN, record_len(target.lanes())),
        };
        Self {
            per_term,
            len,
            tail_start: len - len % record,
            gap: len.next_multiple_of(record) - len,
        }
    }

    #[inline(always)]
    pub(super) fn padded_len(self) -> usize {
        self.len + self.gap
    }

    /// The terms of each plane.
    #[inline(always)]
    pub(super) fn term_count(self) -> usize {
        self.padded_len() / self.per_term
    }

    #[inline(always)]
    pub(super) fn place(self, column: usize) -> usize {
        if column < self.tail_start { column } else { column + self.gap }
    }

    /// Moves the values of an input to their places.
    #[inline(always)]
    pub(super) fn open_gap(self, values: &mut [f32]) {
        if self.gap > 0 {
            values.copy_within(self.tail_start..self.len, self.tail_start + self.gap);
            values[self.tail_start..][..self.gap].fill(0.0);
        }
    }
}
