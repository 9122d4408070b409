//! What the blocks of all types are unpacked into.

use packmat_simd::Simd;

use crate::ggml::{SPAN, Type};

/// The words that hold the levels of a span, one in each byte.
pub const SPAN_WORDS: usize = SPAN / 4;
/// Where the other parts of a stored span begin, in vectors.
const SCALES: usize = SPAN_WORDS;
const OFFSETS: usize = SCALES + 2;
/// The room that a stored span takes.
pub const SPAN_VECTORS: usize = OFFSETS + 2;

/// 32 values of each lane's block.
#[derive(Clone, Copy)]
pub struct Span<S: Simd> {
    pub(super) levels: [S::Int; SPAN_WORDS],
    pub(super) scales: [S::F32; 2],
    pub(super) offsets: [S::F32; 2],
}

/// A span as [`Unpack`](super::Unpack) stores it. Its parts are loaded one by one, where they are needed.
#[derive(Clone, Copy)]
pub struct StoredSpan<'a, S>(S, &'a [f32]);

impl<'a, S: Simd> StoredSpan<'a, S> {
    /// The room that it takes.
    pub const LEN: usize = SPAN_VECTORS * S::LANES;

    /// The one that `from` starts with.
    #[inline(always)]
    pub fn new(s: S, from: &'a [f32]) -> Self {
        Self(s, &from[..Self::LEN])
    }
}

/// A span in registers or in memory.
pub trait SpanParts<S: Simd> {
    /// Four levels of each lane, with the layout's [`bias`](crate::ggml::BlockLayout::bias) added.
    fn levels(&self, word: usize) -> S::Int;
    /// That of the span's first group, or of its second.
    fn scale(&self, group: usize) -> S::F32;
    /// The same, for a type that has offsets.
    fn offset(&self, group: usize) -> S::F32;
}

impl<S: Simd> SpanParts<S> for Span<S> {
    #[inline(always)]
    fn levels(&self, word: usize) -> S::Int {
        self.levels[word]
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> S::F32 {
        self.scales[group]
    }

    #[inline(always)]
    fn offset(&self, group: usize) -> S::F32 {
        self.offsets[group]
    }
}

impl<S: Simd> SpanParts<S> for StoredSpan<'_, S> {
    #[inline(always)]
    fn levels(&self, word: usize) -> S::Int {
        self.0.load_int(&self.1[word * S::LANES..])
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> S::F32 {
        self.0.load(&self.1[(SCALES + group) * S::LANES..])
    }

    #[inline(always)]
    fn offset(&self, group: usize) -> S::F32 {
        self.0.load(&self.1[(OFFSETS + group) * S::LANES..])
    }
}

impl<S: Simd> Span<S> {
    /// Leaves out what the type lacks.
    #[inline(always)]
    pub(super) fn store<T: Type>(self, s: S, to: &mut [f32]) {
        let to = &mut to[..StoredSpan::<S>::LEN];
        for word in 0..SPAN_WORDS {
            s.store_int(self.levels[word], &mut to[word * S::LANES..]);
        }
        for group in 0..SPAN / T::LAYOUT.group_len {
            s.store(self.scales[group], &mut to[(SCALES + group) * S::LANES..]);
            if T::LAYOUT.has_offsets() {
                s.store(self.offsets[group], &mut to[(OFFSETS + group) * S::LANES..]);
            }
        }
    }
}
