//! Rounding inputs to terms.
//!
//! The lanes are spans here. So finding a step, packing bytes and adding them up all go lane by lane,
//! and the finished terms are transposed into their places.

use packmat_codecs::ggml::{BlockLayout, SPAN, SPAN_WORDS, place_in_run};
use packmat_simd::{Extras, Kernel, MAX_LANES, ROUNDER, Simd, Strided};

use super::columns::Columns;
use super::scheme::{Scheme, add_products};
use super::term::{Outlier, RUN_TERM_VECTORS, RunTerm, Term};
use crate::Rows;
use crate::families::bytes::{LARGEST_BYTE, PAIR_FACTOR};
use crate::families::outliers::copy_ordinary;

/// Spans below this are negligible beside their row. The steps of all planes stay normal numbers.
const LEAST_FULL_SCALE: f32 = 1e-20;

pub(super) struct Round<'a> {
    pub(super) layout: &'a BlockLayout,
    pub(super) x: Rows<'a>,
    pub(super) columns: Columns,
    pub(super) planes: usize,
    pub(super) gains: &'a [f32],
    /// In the order of their inputs.
    pub(super) outliers: &'a mut [Outlier],
    /// Where the terms of each span begin.
    pub(super) bounds: &'a [usize],
    /// Room for one input, and whole vectors of spans.
    pub(super) values: &'a mut [f32],
    pub(super) room: Room<'a>,
}

pub(super) enum Room<'a> {
    Terms(&'a mut [Term]),
    RunTerms(&'a mut [f32]),
}

/// The words of a term, for a span in each lane.
type TermVectors<S> = [<S as Simd>::Int; Term::WORDS];

impl Kernel for Round<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::DOT_PRODUCTS;

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let scheme = Scheme::of(self.layout);
        let bias = self.layout.bias(S::BYTE_BIAS);
        let spans = self.columns.padded_len() / SPAN;
        let mut outliers = self.outliers.iter().peekable();
        for (input, x) in self.x.iter().enumerate() {
            copy_ordinary(s, x, 0, self.gains[input], &[], self.values);
            while let Some(outlier) = outliers.next_if(|outlier| outlier.input == input) {
                self.values[outlier.column] = 0.0;
            }
            self.columns.open_gap(self.values);
            for first in (0..spans).step_by(S::LANES) {
                let mut values = spans_in_lanes(s, &self.values[first * SPAN..]);
                let mut step = s.splat(1.0);
                for plane in 0..self.planes {
                    // Further planes count in the steps of the one before.
                    let least = if plane == 0 { LEAST_FULL_SCALE } else { 0.5 };
                    let full_scale = full_scale(s, &values, scheme.limits_pairs::<S>(), least);
                    step = s.mul(step, s.div(full_scale, s.splat(LARGEST_BYTE)));
                    let mut term = round(s, &mut values, s.div(s.splat(LARGEST_BYTE), full_scale));
                    let slot = input * self.planes + plane;
                    complete(s, scheme, bias, step, slot, &mut term);
                    match &mut self.room {
                        Room::Terms(terms) => {
                            store(s, &term, &self.bounds[first..spans], &mut terms[slot..]);
                        }
                        Room::RunTerms(room) => {
                            let place = self.bounds[first / S::LANES] + slot;
                            run_terms::<S>(room)[place] = of_run(s, self.layout, &term);
                        }
                    }
                }
            }
        }
        self.add_outliers(s, scheme, bias);
    }
}

impl Round<'_> {
    #[inline(always)]
    fn add_outliers<S: Simd>(&mut self, s: S, scheme: Scheme, bias: u8) {
        let slots = self.gains.len() * self.planes;
        self.outliers.sort_unstable_by_key(|outlier| (outlier.column, outlier.input));
        for (earlier, &Outlier { input, column }) in self.outliers.iter().enumerate() {
            let value = self.x.row(input)[column] * self.gains[input];
            let column = self.columns.place(column);
            let slot = input * self.planes;
            let place = (column / self.columns.per_term + 1) * slots + earlier;
            match &mut self.room {
                Room::Terms(terms) => {
                    let word = column % SPAN / 4;
                    let mut term = [s.splat_u32(0); Term::WORDS];
                    term[word] = s.splat_u32(1 << (8 * (column % 4)));
                    term[Term::ONLY_WORD] = s.splat_u32(word as u32);
                    complete(s, scheme, bias, s.splat(value), slot, &mut term);
                    for (word, vector) in terms[place].0.iter_mut().zip(term) {
                        *word = bytemuck::cast_slice(&[vector])[0];
                    }
                }
                Room::RunTerms(room) => {
                    run_terms::<S>(room)[place] =
                        outlier_of_run(s, self.layout, column, value, slot);
                }
            }
        }
    }
}

/// Each value of the first spans, with a span in each lane.
#[inline(always)]
fn spans_in_lanes<S: Simd>(s: S, values: &[f32]) -> [S::F32; SPAN] {
    let spans = Strided::new(s, bytemuck::cast_slice(values), size_of::<[f32; SPAN]>());
    let mut transposed = [s.splat(0.0); SPAN];
    for word in 0..SPAN_WORDS {
        let four = spans.words(size_of::<[f32; 4]>() * word);
        for index in 0..4 {
            transposed[4 * word + index] = s.as_f32(four[index]);
        }
    }
    transposed
}

/// The magnitude that the largest byte is to stand for.
#[inline(always)]
fn full_scale<S: Simd>(s: S, values: &[S::F32; SPAN], limits_pairs: bool, least: f32) -> S::F32 {
    let mut largest = s.splat(least);
    for &[a, b] in values.as_chunks().0 {
        let mut pair = s.max(s.abs(a), s.abs(b));
        if limits_pairs {
            let sum = s.mul(s.abs(s.add(a, b)), s.splat(PAIR_FACTOR));
            pair = s.max(pair, sum);
        }
        largest = s.max(largest, pair);
    }
    largest
}

/// Rounds `values * factor` to the bytes of a term, and leaves in `values` what that lost.
#[inline(always)]
fn round<S: Simd>(s: S, values: &mut [S::F32; SPAN], factor: S::F32) -> TermVectors<S> {
    let mut term = [s.splat_u32(0); Term::WORDS];
    for (word, values) in term.iter_mut().zip(values.as_chunks_mut::<4>().0) {
        for (byte, value) in values.iter_mut().enumerate() {
            let rounded = s.mul_add(*value, factor, s.splat(ROUNDER));
            *value = s.mul_add(*value, factor, s.sub(s.splat(ROUNDER), rounded));
            let lowest = s.and(s.as_int(rounded), s.splat_u32(0xFF));
            *word = s.or(*word, s.shl_u32(lowest, 8 * byte as u8));
        }
    }
    term
}

/// Fills in all of a term but its bytes.
#[inline(always)]
fn complete<S: Simd>(
    s: S,
    scheme: Scheme,
    bias: u8,
    step: S::F32,
    slot: usize,
    term: &mut TermVectors<S>,
) {
    let zero = s.splat_u32(0);
    for group in 0..scheme.groups() {
        let mut sum = zero;
        let mut start = zero;
        for &word in &term[group * scheme.group_words..][..scheme.group_words] {
            if scheme.has_offsets {
                sum = s.dot_i8(s.splat_u8(1), word, sum);
            } else {
                let negated = s.sub_u8(zero, word);
                start =
                    add_products(s, scheme.adds_shorts::<S>(), s.splat_u8(bias), negated, start);
            }
        }
        term[Term::STARTS + group] = start;
        term[Term::SUMS + group] = s.as_int(s.mul(s.i32_to_f32(sum), step));
    }
    term[Term::STEP] = s.as_int(step);
    term[Term::SLOT] = s.splat_u32(slot as u32);
}

/// Stores each lane's term, as far as there are `places`.
#[inline(always)]
fn store<S: Simd>(s: S, term: &TermVectors<S>, places: &[usize], terms: &mut [Term]) {
    for first in (0..Term::WORDS).step_by(S::LANES) {
        let mut square = [s.splat(0.0); MAX_LANES];
        for word in 0..S::LANES {
            square[word] = s.as_f32(term[first + word]);
        }
        s.transpose(&mut square);
        for (&place, words) in places.iter().zip(&square[..S::LANES]) {
            s.store_int(s.as_int(*words), &mut terms[place].0[first..]);
        }
    }
}

/// The terms of all lanes as the vectors of one [`RunTerm`].
#[inline(always)]
fn of_run<S: Simd>(
    s: S,
    layout: &BlockLayout,
    term: &TermVectors<S>,
) -> [S::Int; RUN_TERM_VECTORS] {
    let mut vectors = [s.splat_u32(0); RUN_TERM_VECTORS];
    for (half, &words) in term[..SPAN_WORDS].as_chunks().0.iter().enumerate() {
        let words = if layout.is_lattice() { words } else { s.transpose_segments(words) };
        for (index, bytes) in words.into_iter().enumerate() {
            vectors[2 * index + half] = bytes;
        }
    }
    vectors[RunTerm::<S>::STEPS] = term[Term::STEP];
    vectors[RunTerm::<S>::SLOT] = term[Term::SLOT];
    let from = if layout.has_offsets() { Term::SUMS } else { Term::STARTS };
    vectors[RunTerm::<S>::STARTS_OR_SUMS..][..2].copy_from_slice(&term[from..][..2]);
    vectors
}

#[inline(always)]
fn outlier_of_run<S: Simd>(
    s: S,
    layout: &BlockLayout,
    column: usize,
    value: f32,
    slot: usize,
) -> [S::Int; RUN_TERM_VECTORS] {
    /// A shuffle makes zeros of these three bytes.
    const ONLY_LOWEST_BYTE: u32 = 0x8080_8000;
    let (vector, byte) = place_in_run(layout, column);
    let mut steps = [0.0; MAX_LANES];
    steps[column / SPAN % S::LANES] = value;
    let mut vectors = [s.splat_u32(0); RUN_TERM_VECTORS];
    vectors[RunTerm::<S>::LEVEL_VECTOR] = s.splat_u32(vector as u32);
    vectors[RunTerm::<S>::LEVEL_SHUFFLE] = s.splat_u32(ONLY_LOWEST_BYTE | byte as u32);
    vectors[RunTerm::<S>::GROUP] = s.splat_u32((column % SPAN / layout.group_len) as u32);
    vectors[RunTerm::<S>::STEPS] = s.as_int(s.load(&steps));
    vectors[RunTerm::<S>::SLOT] = s.splat_u32(slot as u32);
    vectors
}

#[inline(always)]
fn run_terms<S: Simd>(room: &mut [f32]) -> &mut [[S::Int; RUN_TERM_VECTORS]] {
    bytemuck::cast_slice_mut(room).as_chunks_mut().0
}
