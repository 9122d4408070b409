//! The GEMV whose lanes are neighbouring spans of one row, which are a [`Run`].
//!
//! One row's run fits the registers, where the blocks of many rows would be spilled. Its levels are
//! multiplied in the order of memory, and only the products are folded together, until each lane has the
//! sum of one span.
//!
//! ```text
//! for a few rows at a time:
//!     with one slot:  for each row, and each run:  add the run's products to a register
//!     for each run that has further terms, and each row:
//!         unpack it once, add to each slot's total, and pick out the weight of each outlier
//!     add up the lanes of each total
//! ```

use packmat_codecs::ggml::{Codes, Row, Run, SPAN_WORDS, Type, WithType, extras_for, has_codes};
use packmat_simd::{Extras, KernelFor, Simd, unroll};

use super::choice::goes_along_rows;
use super::{Gemv, LEAD_BYTES, ROWS};
use crate::families::ggml::padding::PaddedRows;
use crate::families::ggml::prefetch::NextRows;
use crate::families::ggml::scheme::{Scheme, add_halves, add_products};
use crate::families::ggml::term::{RUN_TERM_VECTORS, RunTerm, SLOTS};
use crate::families::ggml::terms::Terms;
use crate::families::ggml::totals::{Totals, join_planes};

/// Whether nearly every run has only one term. It then pays to go row by row, which unpacks those with
/// outliers twice.
#[inline(always)]
pub(super) fn has_few_terms(slots: usize, outliers: usize, runs: usize) -> bool {
    slots == 1 && 4 * outliers <= runs
}

pub(super) struct AlongRows<'a, 't>(pub(super) Gemv<'a, 't>);

impl WithType for AlongRows<'_, '_> {
    type Output = ();

    fn call<T: Type>(self) {
        self.0.target.run_for::<T, _>(self);
    }
}

impl<T: Type> KernelFor<T> for AlongRows<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::DOT_PRODUCTS.and(extras_for::<T>());

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        if const { goes_along_rows(S::LANES) } {
            self.multiply::<S, T>(s);
        }
    }
}

impl AlongRows<'_, '_> {
    #[inline(always)]
    fn multiply<S: Simd, T: Type>(self, s: S) {
        let Gemv { matrix, weights: PaddedRows { rows, bytes, stride }, terms, tile, .. } = self.0;
        let row_bytes = matrix.row_bytes();
        let slots = terms.slots();
        let goes_row_by_row = const { !has_codes::<S, T>() }
            && has_few_terms(slots, terms.outlier_count(), terms.of_runs::<S>().len());
        let scale = matrix.scale() / Run::<S>::gain::<T>();
        let mut codes = [Codes::zeros(s); ROWS];
        let mut totals = [[s.splat(0.0); ROWS]; SLOTS];
        for (first_row, bytes) in rows.step_by(ROWS).zip(bytes.chunks_exact(ROWS * stride)) {
            let rows = bytes.chunks_exact(stride).map(
                #[inline(always)]
                |row| Row::<S, T>::new(s, &row[..row_bytes]),
            );
            let mut next_rows = NextRows::new(s, bytes, LEAD_BYTES, Row::<S, T>::RUN_BYTES);
            if goes_row_by_row {
                for (row, total) in rows.clone().zip(&mut totals[0]) {
                    *total = multiply_one_slot(s, &row, terms, &mut next_rows);
                }
            } else {
                totals[..slots].fill([s.splat(0.0); ROWS]);
            }
            for (index, terms) in terms.of_runs::<S>().enumerate() {
                let (of_planes, of_outliers) = terms.split_at(slots);
                let of_planes = &of_planes[usize::from(goes_row_by_row)..];
                if of_planes.is_empty() && of_outliers.is_empty() {
                    continue;
                }
                if const { has_codes::<S, T>() } {
                    for (codes, row) in codes.iter_mut().zip(rows.clone()) {
                        *codes = row.codes(index);
                    }
                }
                for (at, row) in (0..ROWS).zip(rows.clone()) {
                    next_rows.fetch_fixed_share();
                    let run = row.run(index, &codes[at]);
                    for (term, totals) in of_planes.iter().map(RunTerm).zip(&mut totals) {
                        totals[at] = multiply_run::<S, T>(s, &run, term, totals[at]);
                    }
                    if !of_outliers.is_empty() {
                        add_outliers::<S, T>(s, &run, of_outliers, at, &mut totals);
                    }
                }
            }
            join_planes(s, terms, scale, &mut totals);
            for (input, totals) in tile.inputs.clone().zip(&totals) {
                let sums = &mut tile.sums[input * tile.stride + first_row - tile.rows.start..];
                for (sums, totals) in
                    sums[..ROWS].as_chunks_mut().0.iter_mut().zip(totals.as_chunks().0)
                {
                    *sums = s.sum4(*totals);
                }
            }
        }
    }
}

#[inline(always)]
fn multiply_one_slot<S: Simd, T: Type>(
    s: S,
    row: &Row<'_, S, T>,
    terms: &Terms,
    next_rows: &mut NextRows<'_, S>,
) -> S::F32 {
    let mut total = s.splat(0.0);
    for (index, term) in terms.first_of_runs::<S>().enumerate() {
        next_rows.fetch_fixed_share();
        total = multiply_run::<S, T>(s, &row.run(index, &Codes::zeros(s)), term, total);
    }
    total
}

/// `total` plus the product of each span.
#[inline(always)]
fn multiply_run<S: Simd, T: Type>(
    s: S,
    run: &Run<S>,
    term: RunTerm<'_, S>,
    mut total: S::F32,
) -> S::F32 {
    let scheme = const { Scheme::of(&T::LAYOUT) };
    if scheme.has_offsets {
        for group in 0..scheme.groups() {
            total = s.mul_add(run.offsets[group], s.as_f32(term.starts_or_sums(group)), total);
        }
    }
    let sums = group_sums::<S, T>(s, run, term);
    let first = s.i32_to_f32(sums[0]);
    if const { Scheme::of(&T::LAYOUT).groups() == 2 } {
        let both = s.mul_add(s.i32_to_f32(sums[1]), run.scales[1], s.mul(first, run.scales[0]));
        s.mul_add(both, term.steps(s), total)
    } else {
        s.mul_add(first, s.mul(run.scales[0], term.steps(s)), total)
    }
}

/// Each picks its one weight out of the run of row `at`.
#[inline(always)]
fn add_outliers<S: Simd, T: Type>(
    s: S,
    run: &Run<S>,
    terms: &[[S::Int; RUN_TERM_VECTORS]],
    at: usize,
    totals: &mut Totals<S, ROWS>,
) {
    // Indexing takes this copy to memory, where the run itself must not go.
    let mut levels = [s.splat_u32(0); SPAN_WORDS];
    unroll!(for vector in 0..SPAN_WORDS {
        levels[vector] = s.opaque(run.levels[vector]);
    });
    let scheme = const { Scheme::of(&T::LAYOUT) };
    let without_bias = s.splat_u32(const { (T::LAYOUT.bias(S::BYTE_BIAS) as u32).wrapping_neg() });
    for term in terms.iter().map(RunTerm::<S>) {
        let (vector, shuffle) = term.place_of_level();
        let level = s.shuffle_segments(levels[vector], shuffle);
        let level = s.i32_to_f32(s.dot_i8(level, s.splat_u8(1), without_bias));
        let [scale, offset] = match term.group() {
            0 => [run.scales[0], run.offsets[0]],
            _ => [run.scales[1], run.offsets[1]],
        };
        let weight =
            if scheme.has_offsets { s.mul_add(level, scale, offset) } else { s.mul(level, scale) };
        let total = &mut totals[term.slot()][at];
        *total = s.mul_add(weight, term.steps(s), *total);
    }
}

/// For each group of each span, the sum of the products of its levels, without their bias.
#[inline(always)]
fn group_sums<S: Simd, T: Type>(s: S, run: &Run<S>, term: RunTerm<'_, S>) -> [S::Int; 2] {
    let scheme = const { Scheme::of(&T::LAYOUT) };
    let as_shorts = const { Scheme::of(&T::LAYOUT).adds_shorts::<S>() };
    let stays_short = as_shorts && scheme.short_words == scheme.group_words;
    let zero = s.splat_u32(0);
    let mut of_groups = [zero; 2];
    unroll!(for group in 0..2 {
        if group < const { Scheme::of(&T::LAYOUT).groups() } {
            let mut products = [zero; 4];
            for (index, sums) in products.iter_mut().enumerate() {
                for half in 0..2 / scheme.groups() {
                    let vector = 2 * index + group + half;
                    *sums =
                        add_products(s, as_shorts, run.levels[vector], term.bytes(vector), *sums);
                }
            }
            let [a, b, c, d] = products;
            let mut pairs = [fold::<S, T>(s, as_shorts, a, b), fold::<S, T>(s, as_shorts, c, d)];
            if as_shorts && !stays_short {
                pairs = [add_halves(s, pairs[0], zero), add_halves(s, pairs[1], zero)];
            }
            let mut sums = fold::<S, T>(s, stays_short, pairs[0], pairs[1]);
            if !scheme.has_offsets {
                sums = add(s, stays_short, sums, term.starts_or_sums(group));
            }
            of_groups[group] = if stays_short { add_halves(s, sums, zero) } else { sums };
        }
    });
    of_groups
}

/// In each segment, the sums of each two neighbouring lanes: first those of `a`, then those of `b`. A lattice's
/// levels are in their spans' lanes already.
#[inline(always)]
fn fold<S: Simd, T: Type>(s: S, as_shorts: bool, a: S::Int, b: S::Int) -> S::Int {
    let [a, b] = if const { T::LAYOUT.is_lattice() } { [a, b] } else { s.unzip_segments(a, b) };
    add(s, as_shorts, a, b)
}

#[inline(always)]
fn add<S: Simd>(s: S, as_shorts: bool, a: S::Int, b: S::Int) -> S::Int {
    if as_shorts { s.add_i16(a, b) } else { s.add_i32(a, b) }
}
