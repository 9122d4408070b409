//! One span of one input, or one run of spans, as the products read it.

use packmat_codecs::ggml::SPAN_WORDS;
use packmat_simd::Simd;

/// The planes in a panel. Their totals stay in the first-level cache.
pub(super) const SLOTS: usize = 64;

/// What the lanes of a kernel hold, which decides the form of its terms.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Lanes {
    /// It reads a [`Term`] for each span.
    #[default]
    Rows,
    /// It reads a [`RunTerm`] for each run.
    Spans,
}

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

/// The room that a [`RunTerm`] takes.
pub(super) const RUN_TERM_VECTORS: usize = SPAN_WORDS + 4;

/// The terms of a [`Run`](packmat_codecs::ggml::Run)'s spans, in the order of its levels and scales.
#[derive(Clone, Copy)]
pub(super) struct RunTerm<'a, S: Simd>(pub(super) &'a [S::Int; RUN_TERM_VECTORS]);

impl<S: Simd> RunTerm<'_, S> {
    /// Where its parts are. The bytes come first.
    pub(super) const STEPS: usize = SPAN_WORDS;
    pub(super) const STARTS_OR_SUMS: usize = Self::STEPS + 1;
    pub(super) const SLOT: usize = Self::STARTS_OR_SUMS + 2;
    /// An outlier has these in place of bytes. Its step is its value in its span's lane, and 0 in the others.
    pub(super) const LEVEL_VECTOR: usize = 0;
    pub(super) const LEVEL_SHUFFLE: usize = 1;
    pub(super) const GROUP: usize = 2;

    #[inline(always)]
    pub(super) fn bytes(self, vector: usize) -> S::Int {
        self.0[vector]
    }

    /// Each span's [`Term::sum`] for a type with offsets, and otherwise its [`Term::start`].
    #[inline(always)]
    pub(super) fn starts_or_sums(self, group: usize) -> S::Int {
        self.0[Self::STARTS_OR_SUMS + group]
    }

    #[inline(always)]
    pub(super) fn steps(self, s: S) -> S::F32 {
        s.as_f32(self.0[Self::STEPS])
    }

    #[inline(always)]
    pub(super) fn slot(self) -> usize {
        self.number(Self::SLOT) % SLOTS
    }

    /// For an outlier, the vector that has its level, and the shuffle that leaves only that in each lane.
    #[inline(always)]
    pub(super) fn place_of_level(self) -> (usize, S::Int) {
        (self.number(Self::LEVEL_VECTOR) % SPAN_WORDS, self.0[Self::LEVEL_SHUFFLE])
    }

    /// For an outlier, that within its span.
    #[inline(always)]
    pub(super) fn group(self) -> usize {
        self.number(Self::GROUP)
    }

    #[inline(always)]
    fn number(self, vector: usize) -> usize {
        bytemuck::cast_slice::<_, u32>(&self.0[vector..])[0] as usize
    }
}

/// A value that gets a term of its own.
#[derive(Clone, Copy)]
pub(super) struct Outlier {
    pub(super) input: usize,
    pub(super) column: usize,
}
