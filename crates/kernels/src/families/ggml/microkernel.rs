//! The microkernel: how a span meets its terms. Many types share one scheme, and so the code for it.

use packmat_codecs::ggml::{BlockLayout, SPAN, SPAN_WORDS, SpanParts, StoredSpan};
use packmat_simd::{Simd, unrolled};

use super::term::Term;
use super::totals::Totals;
use crate::families::byte_matrices;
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
    fn has_two_groups(self) -> bool {
        self.group_words < SPAN_WORDS
    }

    /// Whether the target adds products in 16 bits, which takes two instructions instead of three.
    #[inline(always)]
    fn adds_shorts<S: Simd>(self) -> bool {
        S::PAIRS_BYTES && self.short_words > 0
    }

    /// Whether each two inputs in half a word must add up to a byte, so that nothing saturates.
    #[inline(always)]
    pub(super) fn limits_pairs<S: Simd>(self) -> bool {
        S::PAIRS_BYTES && self.short_words == 0
    }

    /// `sums` plus the products of one word.
    #[inline(always)]
    pub(super) fn add_products<S: Simd>(
        self,
        s: S,
        levels: S::Int,
        inputs: S::Int,
        sums: S::Int,
    ) -> S::Int {
        let sums = if self.adds_shorts::<S>() {
            s.dot_i8_in_pairs(levels, inputs, sums)
        } else {
            s.dot_i8(levels, inputs, sums)
        };
        if self.adds_in_order { s.opaque(sums) } else { sums }
    }

    /// Adds the products of the spans of some vectors of rows and some terms to `totals`,
    /// which are those of the terms' slots.
    #[inline(always)]
    pub(super) fn multiply<S: Simd, const VECTORS: usize, const TERMS: usize>(
        self,
        s: S,
        spans: &[impl SpanParts<S>; VECTORS],
        terms: &[Term; TERMS],
        totals: &mut [[S::F32; VECTORS]; TERMS],
    ) {
        let has_two_groups = self.has_two_groups();
        let mut sums = self.group_sums(s, spans, terms, 0);
        if has_two_groups {
            for term in 0..TERMS {
                for vector in 0..VECTORS {
                    sums[term][vector] = s.mul(sums[term][vector], spans[vector].scale(0));
                }
            }
        }
        let second = if has_two_groups { self.group_sums(s, spans, terms, 1) } else { sums };
        unrolled::<TERMS>(
            #[inline(always)]
            |index| {
                let term = &terms[index];
                let step = s.splat(term.step());
                for (vector, total) in totals[index].iter_mut().enumerate() {
                    let span = &spans[vector];
                    let mut sum = if has_two_groups {
                        let both =
                            s.mul_add(second[index][vector], span.scale(1), sums[index][vector]);
                        s.mul_add(both, step, *total)
                    } else {
                        s.mul_add(sums[index][vector], s.mul(span.scale(0), step), *total)
                    };
                    for group in 0..SPAN_WORDS / self.group_words {
                        sum = self.add_offsets(s, span, term, group, sum);
                    }
                    *total = sum;
                }
            },
        );
    }

    /// The same for the term of an outlier, which meets only one word of a span in memory.
    #[inline(always)]
    pub(super) fn multiply_outlier<S: Simd, const VECTORS: usize>(
        self,
        s: S,
        spans: &[StoredSpan<'_, S>; VECTORS],
        term: &Term,
        totals: &mut Totals<S, VECTORS>,
    ) {
        let word = term.only_word();
        let group = word / self.group_words;
        let inputs = s.splat_u32(term.word(word));
        let step = s.splat(term.step());
        for (span, total) in spans.iter().zip(&mut totals[term.slot()]) {
            let mut levels =
                self.add_products(s, span.levels(word), inputs, self.start(s, term, group));
            if self.adds_shorts::<S>() {
                levels = add_halves(s, levels, s.splat_u32(0));
            }
            let levels = s.i32_to_f32(levels);
            // In the order of `multiply`, so that both routes round alike.
            let sum = if self.has_two_groups() {
                s.mul_add(s.mul(levels, span.scale(group)), step, *total)
            } else {
                s.mul_add(levels, s.mul(span.scale(group), step), *total)
            };
            *total = self.add_offsets(s, span, term, group, sum);
        }
    }

    /// The sums of the products of one group's levels, without their bias.
    #[inline(always)]
    fn group_sums<S: Simd, const VECTORS: usize, const TERMS: usize>(
        self,
        s: S,
        spans: &[impl SpanParts<S>; VECTORS],
        terms: &[Term; TERMS],
        group: usize,
    ) -> [[S::F32; VECTORS]; TERMS] {
        let zero = s.splat_u32(0);
        let mut sums = [[zero; VECTORS]; TERMS];
        let mut widened = sums;
        for term in 0..TERMS {
            sums[term] = [self.start(s, &terms[term], group); VECTORS];
        }
        let in_matrices = const { byte_matrices::takes::<S>(TERMS) };
        if in_matrices {
            self.add_in_matrices(s, spans, terms, group, &mut sums);
        }
        unrolled::<SPAN_WORDS>(
            #[inline(always)]
            |word| {
                if in_matrices || word / self.group_words != group {
                    return;
                }
                let is_full = self.adds_shorts::<S>() && (word + 1) % self.short_words == 0;
                for term in 0..TERMS {
                    let inputs = s.splat_u32(terms[term].word(word));
                    for vector in 0..VECTORS {
                        let sum = &mut sums[term][vector];
                        *sum = self.add_products(s, spans[vector].levels(word), inputs, *sum);
                        if is_full {
                            widened[term][vector] = add_halves(s, *sum, widened[term][vector]);
                            *sum = zero;
                        }
                    }
                }
            },
        );
        let whole = if self.adds_shorts::<S>() { widened } else { sums };
        let mut floats = [[s.splat(0.0); VECTORS]; TERMS];
        for term in 0..TERMS {
            for vector in 0..VECTORS {
                floats[term][vector] = s.i32_to_f32(whole[term][vector]);
            }
        }
        floats
    }

    #[inline(always)]
    fn add_in_matrices<S: Simd, const VECTORS: usize, const TERMS: usize>(
        self,
        s: S,
        spans: &[impl SpanParts<S>; VECTORS],
        terms: &[Term; TERMS],
        group: usize,
        sums: &mut [[S::Int; VECTORS]; TERMS],
    ) {
        byte_matrices::interleave(s, sums);
        for word in (group * self.group_words..(group + 1) * self.group_words).step_by(2) {
            let mut levels = [[s.splat_u32(0); VECTORS]; 2];
            for vector in 0..VECTORS {
                [levels[0][vector], levels[1][vector]] =
                    [spans[vector].levels(word), spans[vector].levels(word + 1)];
            }
            byte_matrices::add_two_words(
                s,
                levels,
                #[inline(always)]
                |term| [terms[term].word(word), terms[term].word(word + 1)],
                sums,
            );
        }
        byte_matrices::interleave(s, sums);
    }

    /// What the sums of a group's products start at.
    #[inline(always)]
    fn start<S: Simd>(self, s: S, term: &Term, group: usize) -> S::Int {
        s.splat_u32(if self.has_offsets { 0 } else { term.start(group) })
    }

    /// `sum` plus the products of a group's offsets, if the type has any.
    #[inline(always)]
    fn add_offsets<S: Simd>(
        self,
        s: S,
        span: &impl SpanParts<S>,
        term: &Term,
        group: usize,
        sum: S::F32,
    ) -> S::F32 {
        if self.has_offsets {
            s.mul_add(span.offset(group), s.splat(term.sum(group)), sum)
        } else {
            sum
        }
    }
}

/// `sums` plus the two i16 values in each lane of `shorts`.
#[inline(always)]
fn add_halves<S: Simd>(s: S, shorts: S::Int, sums: S::Int) -> S::Int {
    s.dot_i16(shorts, s.splat_u32(0x0001_0001), sums)
}
