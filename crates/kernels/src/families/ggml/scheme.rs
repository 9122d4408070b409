//! What a type's products depend on, once its spans are unpacked. Many types share one scheme, and so the
//! code for it.

use packmat_codecs::ggml::{BlockLayout, SPAN, SPAN_WORDS};
use packmat_simd::Simd;

use crate::families::bytes::LARGEST_BYTE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Scheme {
    /// The words of a span that share a scale.
    pub(super) group_words: usize,
    /// Types with offsets have no negative levels, and so no bias to make up for.
    pub(super) has_offsets: bool,
    /// The words whose products certainly add up within 16 bits, up to a group. It is 0 if the levels
    /// fill their bytes.
    pub(super) short_words: usize,
    /// Whether each product is added at once. That pays where registers are short: with several
    /// vectors of rows, or with blocks that are long for their values.
    pub(super) adds_in_order: bool,
}

impl Scheme {
    pub(super) const fn of(layout: &BlockLayout) -> Self {
        let group_words = layout.group_len / (SPAN / SPAN_WORDS);
        // Each half of a lane gets two products from a word. Only the sum without the bias has to
        // fit, since what wraps on the way is undone.
        let fitting = i16::MAX as usize / (2 * LARGEST_BYTE as usize * layout.largest_level());
        let short_words = match fitting {
            _ if layout.fills_bytes() => 0,
            _ if fitting >= group_words => group_words,
            _ => group_words / 2,
        };
        assert!(short_words <= fitting);
        assert!(short_words % group_words == 0 || layout.has_offsets());
        let adds_in_order = 8 * layout.block_bytes > 6 * layout.block_len;
        Self { group_words, has_offsets: layout.has_offsets(), short_words, adds_in_order }
    }

    #[inline(always)]
    pub(super) const fn groups(self) -> usize {
        SPAN_WORDS / self.group_words
    }

    /// Whether the target adds products in 16 bits, which takes two instructions instead of three.
    #[inline(always)]
    pub(super) const fn adds_shorts<S: Simd>(self) -> bool {
        S::PAIRS_BYTES && self.short_words > 0
    }

    /// Whether each two inputs in half a word must add up to a byte, so that nothing saturates.
    #[inline(always)]
    pub(super) const fn limits_pairs<S: Simd>(self) -> bool {
        S::PAIRS_BYTES && self.short_words == 0
    }
}

/// `sums` plus the products of one word. See [`Scheme::adds_shorts`].
#[inline(always)]
pub(super) fn add_products<S: Simd>(
    s: S,
    as_shorts: bool,
    levels: S::Int,
    inputs: S::Int,
    sums: S::Int,
) -> S::Int {
    if as_shorts { s.dot_i8_in_pairs(levels, inputs, sums) } else { s.dot_i8(levels, inputs, sums) }
}

/// `sums` plus the two i16 values in each lane of `shorts`.
#[inline(always)]
pub(super) fn add_halves<S: Simd>(s: S, shorts: S::Int, sums: S::Int) -> S::Int {
    s.dot_i16(shorts, s.splat_u32(0x0001_0001), sums)
}
