//! Turning a band's totals, which have a lane for each input, into rows of the output.

use std::ops::Range;

use packmat_simd::{Columns, Extras, Kernel, MAX_LANES, Simd};

use super::inputs::Strip;
use super::plan::BAND;
use crate::dense::job::Finiteness;
use crate::finish::Finish;
use crate::slices::prefetch_values;

/// The rows of the output lie far apart, so each is asked for this many rows before its turn.
const AHEAD: usize = 4;

pub(super) struct Outputs<'a, 'b> {
    pub(super) strips: &'a [Strip],
    /// For each strip and row of the band, two vectors.
    pub(super) totals: &'a [f32],
    pub(super) scale: f32,
    /// Room for one vector of inputs' results, a row of [`BAND`] each.
    pub(super) results: &'a mut [f32],
    pub(super) finish: Finish<'a>,
    pub(super) band: Range<usize>,
    /// The row of the weights that `out` starts with.
    pub(super) first: usize,
    pub(super) out: &'a mut Columns<'b, f32>,
}

impl Kernel for Outputs<'_, '_> {
    type Output = Finiteness;
    const EXTRAS: Extras = Extras::Nothing;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Finiteness {
        let Self { strips, totals, scale, results, finish, band, first, out } = self;
        let results = &mut results.as_chunks_mut::<BAND>().0[..S::LANES];
        let cols = band.start - first..band.end - first;
        let mut zeroed = s.splat(0.0);
        let mut input = 0;
        for (strip, totals) in strips.iter().zip(totals.chunks_exact(BAND * 2 * S::LANES)) {
            for lane in (0..strip.batch).step_by(S::LANES) {
                transpose(s, &totals[lane..], band.len(), results);
                // Whole rows at a time, because those of the output often share a set of the cache.
                for (index, results) in (lane..strip.batch).zip(&*results) {
                    if input + AHEAD < out.rows() {
                        prefetch_values(s, out.row(input + AHEAD), cols.clone());
                    }
                    let factors = [strip.outliers.gain(index).recip(), scale];
                    let row = &mut out.row(input)[cols.clone()];
                    let results = &results[..band.len()];
                    zeroed = s.add(zeroed, write(s, results, factors, finish, band.start, row));
                    input += 1;
                }
            }
        }
        Finiteness::of_zeroed_sum(s.sum(zeroed))
    }
}

/// Copies `from` times both `factors` in turn, with the cheap stage of the finish for the columns from
/// `first_col` on. The lanes of the result add up to `from` times 0.
#[inline(always)]
fn write<S: Simd>(
    s: S,
    from: &[f32],
    [first, second]: [f32; 2],
    finish: Finish<'_>,
    first_col: usize,
    to: &mut [f32],
) -> S::F32 {
    const VECTORS: usize = 2;
    let run = VECTORS * S::LANES;
    let mut zeroed = s.splat(0.0);
    for (index, (from, to)) in from.chunks_exact(run).zip(to.chunks_exact_mut(run)).enumerate() {
        let mut results = [zeroed; VECTORS];
        let mut zeros = s.splat(0.0);
        for v in 0..VECTORS {
            let totals = s.load(&from[v * S::LANES..]);
            zeros = s.mul_add(totals, s.splat(0.0), zeros);
            results[v] = s.mul(s.mul(totals, s.splat(first)), s.splat(second));
        }
        zeroed = s.add(zeroed, zeros);
        finish.store(s, first_col + index * run, &mut results, to);
    }
    let done = from.len() / run * run;
    if done < from.len() {
        for index in done..from.len() {
            zeroed = s.add(zeroed, s.splat(from[index] * 0.0));
            to[index] = from[index] * first * second;
        }
        finish.apply_cheap_stage(first_col + done, &mut to[done..]);
    }
    zeroed
}

/// Transposes the first of the two vectors of each of `rows` totals, and perhaps of a few more.
#[inline(always)]
fn transpose<S: Simd>(s: S, totals: &[f32], rows: usize, results: &mut [[f32; BAND]]) {
    for index in 0..rows.min(BAND).div_ceil(S::LANES) {
        let row = index * S::LANES;
        let totals = &totals[row * 2 * S::LANES..][..(2 * S::LANES - 1) * S::LANES];
        let mut square = [s.splat(0.0); MAX_LANES];
        for i in 0..S::LANES {
            square[i] = s.load(&totals[2 * i * S::LANES..]);
        }
        s.transpose(&mut square);
        for lane in 0..S::LANES {
            s.store(square[lane], &mut results[lane][row..]);
        }
    }
}
