//! A panel of inputs as a list of terms, sorted by the span that they belong to.
//!
//! Each input has one to three *planes*, each of which holds what those before it left over. A plane
//! has a term for every span, and a *slot* for its total. An outlier is left out of the planes. It
//! gets a term whose only byte is a 1 and whose step is its value, so it is exact in any precision.
//!
//! For the GEMV along rows, a term covers a whole run of spans, and that of an outlier names the place of its weight.

use std::ops::Range;

use packmat_codecs::ggml::{BlockLayout, SPAN};
use packmat_simd::{MAX_LANES, Simd, Target};

use super::columns::Columns;
use super::rounding::{Room, Round};
use super::term::{Lanes, Outlier, RUN_TERM_VECTORS, RunTerm, Term};
use crate::families::outliers::{Outliers, Tolerance};
use crate::scratch::{Words, first_items};
use crate::{Precision, Rows};

/// A value with this share of its row's ordinary energy is an outlier. Just below that, and if it
/// meets only zeros, it brings the error of its span to two thirds of the precision's bound.
const OUTLIER_SHARE: f32 = 25.0 / SPAN as f32;
/// If a row has more outliers than these, and a further one for each span, they count as ordinary.
const FEW_OUTLIERS: usize = 64;

#[derive(Default)]
pub(in crate::families) struct Terms {
    lanes: Lanes,
    terms: Vec<Term>,
    /// These take their place if the lanes are spans.
    run_terms: Words,
    /// Where each span's terms begin, and where the last span's end. Those of the planes come first,
    /// in the order of their slots.
    bounds: Vec<usize>,
    /// For each input, a power of two that it was multiplied by. It is NaN if the input cannot be
    /// written as terms.
    gains: Vec<f32>,
    planes: usize,
    outliers: Vec<Outlier>,
    finder: Outliers,
    /// Room for one input.
    values: Words,
}

impl Terms {
    /// `lanes` is told the number of outliers.
    pub(super) fn pack(
        &mut self,
        target: Target,
        layout: &BlockLayout,
        lanes: impl FnOnce(usize) -> Lanes,
        precision: Precision,
        x: Rows<'_>,
    ) {
        self.planes = precision.planes();
        self.find_outliers(target, x);
        let lanes = lanes(self.outliers.len());
        self.lanes = lanes;
        let columns = Columns::new(x.width(), lanes, target);

        self.bounds.clear();
        self.bounds.resize(columns.term_count() + 1, self.slots());
        self.bounds[0] = 0;
        for outlier in &self.outliers {
            self.bounds[columns.place(outlier.column) / columns.per_term + 1] += 1;
        }
        for span in 1..self.bounds.len() {
            self.bounds[span] += self.bounds[span - 1];
        }
        let count = self.bounds[self.bounds.len() - 1];
        target.run(Round {
            layout,
            x,
            columns,
            planes: self.planes,
            gains: &self.gains,
            outliers: &mut self.outliers,
            bounds: &self.bounds,
            values: self.values.resize(x.width().next_multiple_of(MAX_LANES * SPAN)),
            room: match lanes {
                Lanes::Rows => Room::Terms(first_items(&mut self.terms, count)),
                Lanes::Spans => {
                    Room::RunTerms(self.run_terms.resize(count * RUN_TERM_VECTORS * target.lanes()))
                }
            },
        });
        if lanes == Lanes::Rows {
            for &end in &self.bounds[1..] {
                self.terms[end - 1].0[Term::IS_LAST] = 1;
            }
        }
    }

    fn find_outliers(&mut self, target: Target, x: Rows<'_>) {
        self.gains.clear();
        self.outliers.clear();
        for input in 0..x.len() {
            let tolerance = Tolerance { share: OUTLIER_SHARE, most: usize::MAX };
            let is_suited =
                self.finder.find(target, x.slice(input..input + 1), Some(tolerance)).is_ok();
            self.gains.push(if is_suited { self.finder.gain(0) } else { f32::NAN });
            let columns = self.finder.columns();
            if columns.len() <= FEW_OUTLIERS + x.width() / SPAN {
                self.outliers.extend(columns.iter().map(|&column| Outlier { input, column }));
            }
        }
    }

    pub(super) fn lanes(&self) -> Lanes {
        self.lanes
    }

    #[inline(always)]
    pub(super) fn planes(&self) -> usize {
        self.planes
    }

    #[inline(always)]
    pub(super) fn slots(&self) -> usize {
        self.gains.len() * self.planes
    }

    /// What each input's results must be divided by.
    #[inline(always)]
    pub(super) fn gains(&self) -> &[f32] {
        &self.gains
    }

    /// For each of some spans, the terms of the planes and those of the outliers.
    #[inline(always)]
    pub(super) fn of_spans(&self, spans: Range<usize>) -> impl Iterator<Item = (&[Term], &[Term])> {
        let (terms, slots) = (&self.terms[..], self.slots());
        self.bounds[spans.start..=spans.end].array_windows().map(
            #[inline(always)]
            move |&[start, end]| terms[start..end].split_at(slots),
        )
    }

    /// For each run, the vectors of each of its [`RunTerm`]s.
    #[inline(always)]
    pub(super) fn of_runs<S: Simd>(
        &self,
    ) -> impl ExactSizeIterator<Item = &[[S::Int; RUN_TERM_VECTORS]]> {
        let (terms, _) = bytemuck::cast_slice(self.run_terms.get()).as_chunks();
        self.bounds.array_windows().map(
            #[inline(always)]
            |&[start, end]| &terms[start..end],
        )
    }

    /// For each run, the term of the first slot.
    #[inline(always)]
    pub(super) fn first_of_runs<S: Simd>(&self) -> impl Iterator<Item = RunTerm<'_, S>> {
        let (terms, _) = bytemuck::cast_slice(self.run_terms.get()).as_chunks();
        self.bounds[..self.bounds.len() - 1].iter().map(
            #[inline(always)]
            |&start| RunTerm(&terms[start]),
        )
    }

    #[inline(always)]
    pub(super) fn outlier_count(&self) -> usize {
        self.outliers.len()
    }

    /// Those of the first span, and what follows them.
    #[inline(always)]
    pub(super) fn all(&self) -> &[Term] {
        &self.terms
    }
}
