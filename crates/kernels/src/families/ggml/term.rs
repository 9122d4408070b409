//! One span of one input, as the products read it.

use packmat_codecs::ggml::SPAN_WORDS;

/// The planes in a panel. Their totals stay in the first-level cache.
pub(super) const SLOTS: usize = 64;

/// 32 values as bytes, times a step. It fills a cache line.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(super) struct Term(pub(super) [u32; Term::WORDS]);

impl Term {
    pub(super) const WORDS: usize = 16;
    /// Where its parts are. The bytes come first.
    pub(super) const STARTS: usize = SPAN_WORDS;
    pub(super) const SUMS: usize = Self::STARTS + 2;
    pub(super) const STEP: usize = Self::SUMS + 2;
    pub(super) const SLOT: usize = Self::STEP + 1;
    pub(super) const IS_LAST: usize = Self::SLOT + 1;
    pub(super) const ONLY_WORD: usize = Self::IS_LAST + 1;

    #[inline(always)]
    pub(super) fn word(&self, index: usize) -> u32 {
        self.0[index]
    }

    /// What a group's sums of products start at, to make up for the bias of the levels.
    #[inline(always)]
    pub(super) fn start(&self, group: usize) -> u32 {
        self.0[Self::STARTS + group]
    }

    /// The sum of a group's values, which meets its offset.
    #[inline(always)]
    pub(super) fn sum(&self, group: usize) -> f32 {
        f32::from_bits(self.0[Self::SUMS + group])
    }

    #[inline(always)]
    pub(super) fn step(&self) -> f32 {
        f32::from_bits(self.0[Self::STEP])
    }

    #[inline(always)]
    pub(super) fn slot(&self) -> usize {
        self.0[Self::SLOT] as usize % SLOTS
    }

    /// For an outlier, the word that is not zero.
    #[inline(always)]
    pub(super) fn only_word(&self) -> usize {
        self.0[Self::ONLY_WORD] as usize % SPAN_WORDS
    }

    /// Whether the next term belongs to the next span.
    #[inline(always)]
    pub(super) fn is_last(&self) -> bool {
        self.0[Self::IS_LAST] != 0
    }
}

/// A value that gets a term of its own.
#[derive(Clone, Copy)]
pub(super) struct Outlier {
    pub(super) input: usize,
    pub(super) column: usize,
}
