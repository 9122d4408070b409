//! The GEMM's microkernel: a panel of `R` rows times input panels of `V` vectors.

use std::ops::Range;

use packmat_simd::{Extras, KernelFor, Simd, unroll};

use super::blocking::{DepthRange, GRID_LEN, ROWS_AT_A_TIME, height};
use super::inputs::{GemmInputs, PerSegment};
use super::panel::{GRID_MARGIN, MAX_GRIDS, ROW_WORDS, WORD_MARGIN, WeightPanel};
use super::upcoming::Upcoming;
use crate::families::stream::arithmetic::Arithmetic;
use crate::families::{InputPanel, byte_matrices};

pub(super) struct PanelProduct<'a> {
    pub(super) weights: FilledPanel<'a>,
    pub(super) inputs: &'a [InputPanel],
    /// The weight panel's first row, among those of the totals.
    pub(super) first_row: usize,
    /// For each input panel and row, two vectors.
    pub(super) totals: &'a mut [f32],
    pub(super) upcoming: Upcoming<'a>,
}

/// A weight panel, and what it holds.
#[derive(Clone, Copy)]
pub(super) struct FilledPanel<'a> {
    pub(super) panel: &'a WeightPanel,
    pub(super) depth: &'a DepthRange,
    pub(super) segment_words: usize,
    pub(super) has_shifts: bool,
    /// At each outlier's column, its index among those of all inputs.
    pub(super) outlier_indices: &'a [usize],
    /// The index of the first that the panel has.
    pub(super) first_outlier: usize,
}

impl<A: Arithmetic> KernelFor<A> for PanelProduct<'_> {
    type Output = ();
    const EXTRAS: Extras = if A::PER_WORD == 4 { Extras::BYTE_MATRICES } else { A::EXTRAS };

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        if const { S::REGISTERS >= 32 } {
            self.all_inputs::<S, A, { height(32) }>(s);
        } else {
            self.all_inputs::<S, A, { height(16) }>(s);
        }
    }
}

impl PanelProduct<'_> {
    #[inline(always)]
    fn all_inputs<S: Simd, A: Arithmetic, const R: usize>(self, s: S) {
        let Self { weights, inputs, first_row, totals, mut upcoming } = self;
        for (inputs, totals) in
            inputs.iter().zip(totals.chunks_exact_mut(ROWS_AT_A_TIME * 2 * S::LANES))
        {
            let inputs = &inputs.stream_gemm;
            let totals = &mut totals[first_row * 2 * S::LANES..][..R * 2 * S::LANES];
            let product = Microkernel { weights, inputs, totals };
            if inputs.width == 2 * S::LANES {
                product.run::<S, A, R, 2>(s, &mut upcoming);
            } else {
                product.run::<S, A, R, 1>(s, &mut upcoming);
            }
        }
    }
}

struct Microkernel<'a> {
    weights: FilledPanel<'a>,
    inputs: &'a GemmInputs,
    /// For each row of the panel, two vectors.
    totals: &'a mut [f32],
}

impl Microkernel<'_> {
    #[inline(always)]
    fn run<S: Simd, A: Arithmetic, const R: usize, const V: usize>(
        mut self,
        s: S,
        upcoming: &mut Upcoming<'_>,
    ) {
        let width = V * S::LANES;
        let Range { start, end } = self.weights.depth.words;
        let inputs = &self.inputs.words.get()[start * width..end * width];
        let len = end - start;
        if const { !A::ROUNDS } {
            let mut sums = [[s.splat_u32(0); V]; R];
            self.add_words::<S, A, R, V>(s, inputs, 0..len, upcoming, &mut sums);
            return self.add_to_totals::<S, R, V>(s, bytemuck::cast(sums));
        }

        self.add_to_totals::<S, R, V>(s, self.outliers(s));
        let described = &self.inputs.segments.get()
            [PerSegment::Steps.offset(self.weights.depth.segments.start, width)..];
        let described = described.chunks_exact(PerSegment::Steps.offset(1, width));
        for (segment, described) in (0..self.weights.depth.segments.len()).zip(described) {
            let mut sums = [[s.splat_u32(0); V]; R];
            if A::bias::<S>() != 0 {
                for v in 0..V {
                    let start =
                        s.load_int(&described[PerSegment::Start.offset(0, width) + v * S::LANES..]);
                    for r in 0..R {
                        sums[r][v] = start;
                    }
                }
            }
            let first = segment * self.weights.segment_words;
            self.add_words::<S, A, R, V>(
                s,
                inputs,
                first..len.min(first + self.weights.segment_words),
                upcoming,
                &mut sums,
            );
            let grid = GRID_MARGIN + (first * A::PER_WORD / GRID_LEN).min(MAX_GRIDS);
            if self.weights.has_shifts {
                self.add_on_grids::<S, R, V, true>(s, grid, described, sums);
            } else {
                self.add_on_grids::<S, R, V, false>(s, grid, described, sums);
            }
        }
    }

    /// The inner loop.
    #[inline(always)]
    fn add_words<S: Simd, A: Arithmetic, const R: usize, const V: usize>(
        &self,
        s: S,
        inputs: &[f32],
        words: Range<usize>,
        upcoming: &mut Upcoming<'_>,
        sums: &mut [[S::Int; V]; R],
    ) {
        let width = V * S::LANES;
        // A window has one word of each row, so the loop needs no bounds checks.
        let window = (R - 1) * ROW_WORDS + 1;
        let weights = &self.weights.panel.rows.words.as_flattened()[WORD_MARGIN..];
        let mut weights = &weights[words.start..words.end + window - 1];
        let mut inputs = &inputs[words.start * width..words.end * width];
        if const { A::PER_WORD == 4 && byte_matrices::takes::<S>(R) } {
            // It leaves an odd word to the loop below.
            let pairs = inputs.chunks_exact(2 * width);
            inputs = pairs.remainder();
            byte_matrices::interleave(s, sums);
            for (index, pair) in pairs.enumerate() {
                if 2 * index % upcoming.pause() == 0 {
                    upcoming.fetch_some(s);
                }
                let mut vectors = [[s.splat_u32(0); V]; 2];
                for at in 0..2 * V {
                    vectors[at / V][at % V] = s.load_int(&pair[at * S::LANES..]);
                }
                let window = &weights[..window + 1];
                byte_matrices::add_two_words(
                    s,
                    vectors,
                    #[inline(always)]
                    |r| [window[r * ROW_WORDS].to_bits(), window[r * ROW_WORDS + 1].to_bits()],
                    sums,
                );
                weights = &weights[2..];
            }
            byte_matrices::interleave(s, sums);
        }
        while !inputs.is_empty() {
            upcoming.fetch_some(s);
            let stretch;
            (stretch, inputs) = inputs.split_at(upcoming.pause().min(inputs.len() / width) * width);
            let windows = weights.windows(window);
            weights = &weights[stretch.len() / width..];
            for (weights, inputs) in windows.zip(stretch.chunks_exact(width)) {
                for r in 0..R {
                    let weights = s.as_int(s.splat(weights[r * ROW_WORDS]));
                    for v in 0..V {
                        sums[r][v] =
                            A::mul_add(s, weights, s.load_int(&inputs[v * S::LANES..]), sums[r][v]);
                    }
                }
            }
        }
    }

    /// Adds `sums` to the totals of the earlier depth ranges, if there are any.
    #[inline(always)]
    fn add_to_totals<S: Simd, const R: usize, const V: usize>(
        &mut self,
        s: S,
        mut sums: [[S::F32; V]; R],
    ) {
        if self.weights.depth.cols.start > 0 {
            for r in 0..R {
                for v in 0..V {
                    sums[r][v] = s.add(sums[r][v], s.load(&self.totals[(2 * r + v) * S::LANES..]));
                }
            }
        }
        for r in 0..R {
            for v in 0..V {
                s.store(sums[r][v], &mut self.totals[(2 * r + v) * S::LANES..]);
            }
        }
    }

    /// Adds to the totals what one segment's sums of integers stand for.
    #[inline(always)]
    fn add_on_grids<S: Simd, const R: usize, const V: usize, const SHIFTED: bool>(
        &mut self,
        s: S,
        grid: usize,
        described: &[f32],
        sums: [[S::Int; V]; R],
    ) {
        let mut input_steps = [s.splat(0.0); V];
        let mut negated = [s.splat(0.0); V];
        for v in 0..V {
            input_steps[v] =
                s.load(&described[PerSegment::Steps.offset(0, V * S::LANES) + v * S::LANES..]);
            negated[v] =
                s.load(&described[PerSegment::NegatedSum.offset(0, V * S::LANES) + v * S::LANES..]);
        }
        // Or the compiler carries the totals through the inner loop, and has to spill them there.
        let totals = &mut std::hint::black_box(&mut *self.totals)[..R * 2 * S::LANES];
        let rows = &self.weights.panel.rows;
        unroll!(for r in 0..R {
            let step = s.splat(rows.steps[r][grid]);
            let shift = s.splat(rows.shifts[r][grid]);
            for v in 0..V {
                let place = &mut totals[(2 * r + v) * S::LANES..];
                let mut total = s.load(place);
                if SHIFTED {
                    total = s.mul_add(negated[v], shift, total);
                }
                let sum = s.mul(s.i32_to_f32(sums[r][v]), input_steps[v]);
                s.store(s.mul_add(sum, step, total), place);
            }
        });
    }

    /// The products of the inputs' outliers in this depth range, in f32.
    #[inline(always)]
    fn outliers<S: Simd, const R: usize, const V: usize>(&self, s: S) -> [[S::F32; V]; R] {
        let mut sums = [[s.splat(0.0); V]; R];
        let values = self.inputs.outlier_values.get().chunks_exact(V * S::LANES);
        for (&column, values) in self.inputs.outliers.columns().iter().zip(values) {
            // The outliers of other depth ranges fall outside the panel's columns, on either side.
            let index =
                self.weights.outlier_indices[column].wrapping_sub(self.weights.first_outlier);
            let Some(weights) = self.weights.panel.columns.get(index) else {
                continue;
            };
            for r in 0..R {
                for v in 0..V {
                    sums[r][v] =
                        s.mul_add(s.splat(weights[r]), s.load(&values[v * S::LANES..]), sums[r][v]);
                }
            }
        }
        sums
    }
}
