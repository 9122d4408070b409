//! Asks memory for the next rows while these are multiplied.

use packmat_simd::Simd;

use crate::slices::CACHE_LINE;

/// As many bytes as the rows at hand have, which are asked for in equal shares.
pub(super) struct NextRows<'a, S> {
    s: S,
    rows: &'a [u8],
    /// Where the first stream's next share starts.
    offset: usize,
    share_per_stream: usize,
}

impl<'a, S: Simd> NextRows<'a, S> {
    /// Memory is fastest when it is read in order, and in more than one place. So the bytes come from
    /// the two halves of the next rows, and not from each of them. A target without a dot product of
    /// bytes is bound by arithmetic instead, and is faster with the fewer requests of one stream.
    const STREAMS: usize = if S::PAIRS_BYTES { 1 } else { 2 };

    /// They start `lead_bytes` after the end of `rows`.
    #[inline(always)]
    pub(super) fn new(s: S, rows: &'a [u8], lead_bytes: usize, share_bytes: usize) -> Self {
        let share_per_stream = share_bytes.div_ceil(Self::STREAMS);
        Self { s, rows, offset: rows.len() + lead_bytes, share_per_stream }
    }

    /// For rows that are read side by side. Each of those needs its first bytes as soon as the rows before are
    /// done, so no stream may end among them.
    #[inline(always)]
    pub(super) fn side_by_side(
        s: S,
        rows: &'a [u8],
        lead_bytes: usize,
        share_bytes: usize,
    ) -> Self {
        let of_other_streams = rows.len() - rows.len() / Self::STREAMS;
        Self::new(s, rows, lead_bytes.max(of_other_streams + lead_bytes / 2), share_bytes)
    }

    /// For a share whose size the compiler knows.
    #[inline(always)]
    pub(super) fn fetch_fixed_share(&mut self) {
        for line in 0..self.share_per_stream.div_ceil(CACHE_LINE) {
            self.fetch_lines(self.offset + line * CACHE_LINE);
        }
        self.offset += self.share_per_stream;
    }

    /// For a share that is known only at run time.
    #[inline(always)]
    pub(super) fn fetch_share(&mut self) {
        let mut offset = self.offset;
        self.offset += self.share_per_stream;
        while offset < self.offset {
            self.fetch_lines(offset);
            offset += CACHE_LINE;
            // Or the compiler unrolls the loop, which then takes longer to enter than to run.
            std::hint::black_box(());
        }
    }

    #[inline(always)]
    fn fetch_lines(&self, offset: usize) {
        for stream in 0..Self::STREAMS {
            self.s.prefetch_far(self.rows, offset + stream * (self.rows.len() / Self::STREAMS));
        }
    }
}
