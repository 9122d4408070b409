//! Asks memory for the next rows while these are multiplied.

use packmat_simd::Simd;

use crate::slices::CACHE_LINE;

/// Memory is fastest when it is read in order, and in more than one place. So the bytes come from the
/// two halves of the next rows, and not from each of them.
const STREAMS: usize = 2;

/// Asks for share `index` of as many bytes as `rows` have, which start `lead_bytes` after their end.
#[inline(always)]
pub(super) fn prefetch_share<S: Simd>(
    s: S,
    rows: &[u8],
    lead_bytes: usize,
    index: usize,
    share_bytes: usize,
) {
    let per_stream = share_bytes.div_ceil(STREAMS);
    for stream in 0..STREAMS {
        let start = rows.len() + lead_bytes + stream * (rows.len() / STREAMS) + index * per_stream;
        for line in 0..per_stream.div_ceil(CACHE_LINE) {
            s.prefetch_far(rows, start + line * CACHE_LINE);
        }
    }
}
