//! The microkernel: how a span meets its terms.

use packmat_codecs::ggml::{SPAN_WORDS, SpanParts, StoredSpan};
use packmat_simd::{Simd, unroll};

use super::scheme::{Scheme, add_halves, add_products};
use super::term::Term;
use super::totals::Totals;
use crate::families::byte_matrices;

/// A scheme as a type. The branches on it are then gone before the loops around them are unrolled, which
/// saves most of the time that these kernels would take to compile.
pub(super) trait Microkernel {
    const SCHEME: Scheme;

    /// Adds the products of the spans of some vectors of rows and some terms to `totals`, which are those
    /// of the terms' slots.
    #[inline(always)]
    fn multiply<S: Simd, const VECTORS: usize, const TERMS: usize>(
        s: S,
        spans: &[impl SpanParts<S>; VECTORS],
        terms: &[Term; TERMS],
        totals: &mut [[S::F32; VECTORS]; TERMS],
    ) {
        let mut sums = Self::group_sums(s, spans, terms, 0);
        let mut second = sums;
        if const { Self::SCHEME.groups() == 2 } {
            for term in 0..TERMS {
                for vector in 0..VECTORS {
                    sums[term][vector] = s.mul(sums[term][vector], spans[vector].scale(0));
                }
            }
            second = Self::group_sums(s, spans, terms, 1);
        }
        unroll!(for index in 0..TERMS {
            let term = &terms[index];
            let step = s.splat(term.step());
            for (vector, total) in totals[index].iter_mut().enumerate() {
                let span = &spans[vector];
                let mut sum = if const { Self::SCHEME.groups() == 2 } {
                    let both = s.mul_add(second[index][vector], span.scale(1), sums[index][vector]);
                    s.mul_add(both, step, *total)
                } else {
                    s.mul_add(sums[index][vector], s.mul(span.scale(0), step), *total)
                };
                for group in 0..const { Self::SCHEME.groups() } {
                    sum = Self::add_offsets(s, span, term, group, sum);
                }
                *total = sum;
            }
        });
    }

    /// The same for the term of an outlier, which meets only one word of a span in memory.
    #[inline(always)]
    fn multiply_outlier<S: Simd, const VECTORS: usize>(
        s: S,
        spans: &[StoredSpan<'_, S>; VECTORS],
        term: &Term,
        totals: &mut Totals<S, VECTORS>,
    ) {
        let word = term.only_word();
        let group = word / Self::SCHEME.group_words;
        let inputs = s.splat_u32(term.word(word));
        let step = s.splat(term.step());
        for (span, total) in spans.iter().zip(&mut totals[term.slot()]) {
            let mut levels =
                Self::add_word(s, span.levels(word), inputs, Self::start(s, term, group));
            if const { Self::SCHEME.adds_shorts::<S>() } {
                levels = add_halves(s, levels, s.splat_u32(0));
            }
            let levels = s.i32_to_f32(levels);
            // In the order of `multiply`, so that both routes round alike.
            let sum = if const { Self::SCHEME.groups() == 2 } {
                s.mul_add(s.mul(levels, span.scale(group)), step, *total)
            } else {
                s.mul_add(levels, s.mul(span.scale(group), step), *total)
            };
            *total = Self::add_offsets(s, span, term, group, sum);
        }
    }

    /// The sums of the products of one group's levels, without their bias.
    #[inline(always)]
    fn group_sums<S: Simd, const VECTORS: usize, const TERMS: usize>(
        s: S,
        spans: &[impl SpanParts<S>; VECTORS],
        terms: &[Term; TERMS],
        group: usize,
    ) -> [[S::F32; VECTORS]; TERMS] {
        let mut sums = [[s.splat_u32(0); VECTORS]; TERMS];
        for term in 0..TERMS {
            sums[term] = [Self::start(s, &terms[term], group); VECTORS];
        }
        let first = group * Self::SCHEME.group_words;
        if const { byte_matrices::takes::<S>(TERMS) } {
            Self::add_in_matrices(s, spans, terms, first, &mut sums);
        } else {
            Self::add_words(s, spans, terms, first, &mut sums);
        }
        let mut floats = [[s.splat(0.0); VECTORS]; TERMS];
        for term in 0..TERMS {
            for vector in 0..VECTORS {
                floats[term][vector] = s.i32_to_f32(sums[term][vector]);
            }
        }
        floats
    }

    /// Adds the words of the group that starts with `first`.
    #[inline(always)]
    fn add_words<S: Simd, const VECTORS: usize, const TERMS: usize>(
        s: S,
        spans: &[impl SpanParts<S>; VECTORS],
        terms: &[Term; TERMS],
        first: usize,
        sums: &mut [[S::Int; VECTORS]; TERMS],
    ) {
        let mut widened = [[s.splat_u32(0); VECTORS]; TERMS];
        unroll!(for word in 0..SPAN_WORDS {
            if word < Self::SCHEME.group_words {
                for term in 0..TERMS {
                    let inputs = s.splat_u32(terms[term].word(first + word));
                    for vector in 0..VECTORS {
                        let sum = &mut sums[term][vector];
                        *sum = Self::add_word(s, spans[vector].levels(first + word), inputs, *sum);
                        if const { Self::SCHEME.adds_shorts::<S>() }
                            && (word + 1) % Self::SCHEME.short_words == 0
                        {
                            widened[term][vector] = add_halves(s, *sum, widened[term][vector]);
                            *sum = s.splat_u32(0);
                        }
                    }
                }
            }
        });
        if const { Self::SCHEME.adds_shorts::<S>() } {
            *sums = widened;
        }
    }

    #[inline(always)]
    fn add_word<S: Simd>(s: S, levels: S::Int, inputs: S::Int, sums: S::Int) -> S::Int {
        let sums = add_products(s, const { Self::SCHEME.adds_shorts::<S>() }, levels, inputs, sums);
        if const { Self::SCHEME.adds_in_order } { s.opaque(sums) } else { sums }
    }

    /// The same on a target that multiplies small matrices of bytes.
    #[inline(always)]
    fn add_in_matrices<S: Simd, const VECTORS: usize, const TERMS: usize>(
        s: S,
        spans: &[impl SpanParts<S>; VECTORS],
        terms: &[Term; TERMS],
        first: usize,
        sums: &mut [[S::Int; VECTORS]; TERMS],
    ) {
        byte_matrices::interleave(s, sums);
        for word in (first..first + Self::SCHEME.group_words).step_by(2) {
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
    fn start<S: Simd>(s: S, term: &Term, group: usize) -> S::Int {
        s.splat_u32(if const { Self::SCHEME.has_offsets } { 0 } else { term.start(group) })
    }

    /// `sum` plus the products of a group's offsets, if the type has any.
    #[inline(always)]
    fn add_offsets<S: Simd>(
        s: S,
        span: &impl SpanParts<S>,
        term: &Term,
        group: usize,
        sum: S::F32,
    ) -> S::F32 {
        if const { Self::SCHEME.has_offsets } {
            s.mul_add(span.offset(group), s.splat(term.sum(group)), sum)
        } else {
            sum
        }
    }
}
