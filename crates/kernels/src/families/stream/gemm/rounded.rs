//! Rounding rows of real numbers into rows of a panel. The inputs pass through here too.

use std::ops::Range;

use packmat_codecs::vector::{MAX_BLOCK, four};
use packmat_simd::{Extras, KernelFor, Simd, Target};

use super::blocking::GRID_LEN;
use super::panel::{GRID_MARGIN, ROW_GRIDS, ROW_WORDS, WORD_MARGIN};
use crate::families::stream::arithmetic::Arithmetic;
use crate::families::stream::rounding::{Rounding, extreme_step, round};
use crate::ranges::parts;

/// The rows that are rounded together. They share the slow steps: joining lanes, and dividing.
pub(super) const LINES: usize = 4;
/// The most values of a row that are held unrounded.
const MAX_PIECE: usize = 768;
/// The values from one unrounded row to the next.
pub(super) const LINE_STRIDE: usize = MAX_PIECE + 16;

/// Cuts the columns of a depth into pieces of whole segments that fit into a line.
pub(super) fn pieces(cols: Range<usize>, segment_len: usize) -> impl Iterator<Item = Range<usize>> {
    parts(cols, MAX_PIECE / segment_len * segment_len)
}

/// A piece of `len` values is followed by zeros up to here.
#[inline(always)]
pub(super) fn padded(len: usize) -> usize {
    len.next_multiple_of(MAX_BLOCK)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    /// These get the arithmetic's bias.
    Weights,
    Inputs,
}

pub(super) struct Round<'a> {
    pub(super) side: Side,
    /// [`LINES`] lines, of which there is one for each row of `words`.
    pub(super) lines: &'a [f32],
    /// Where in its depth range the piece lies.
    pub(super) piece: Range<usize>,
    /// Whole blocks, on any target.
    pub(super) segment_len: usize,
    pub(super) words: &'a mut [[f32; ROW_WORDS]],
    pub(super) steps: &'a mut [[f32; ROW_GRIDS]],
}

impl Round<'_> {
    pub(super) fn run<A: Arithmetic>(self, target: Target) {
        assert!(self.segment_len.is_multiple_of(MAX_BLOCK));
        target.run_for::<A, _>(self);
    }
}

/// The widest block of any target. Each is rounded with one step, or shares it with its neighbours.
type Block = [f32; MAX_BLOCK];

impl<A: Arithmetic> KernelFor<A> for Round<'_> {
    type Output = ();
    // Narrowing to bytes is a shuffle.
    const EXTRAS: Extras =
        if A::PER_WORD == 4 { A::EXTRAS.and(Extras::BYTE_TABLES) } else { A::EXTRAS };

    /// All steps are found first, so that no segment waits for its own division.
    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        let Round { side, lines, piece, segment_len, words: rows, steps: row_steps } = self;
        let Some(rounding) = A::ROUNDING else { return };
        let blocks = piece.len().div_ceil(MAX_BLOCK);
        // Where the rows run out, the last stands in.
        let lines: [&[Block]; LINES] = four(
            #[inline(always)]
            |line| &lines[line.min(rows.len() - 1) * LINE_STRIDE..].as_chunks().0[..blocks],
        );

        let limits_pairs = side == Side::Inputs && A::limits_pairs::<S>();
        let mut gains = [[0.0; LINES]; MAX_PIECE / MAX_BLOCK];
        let segments = (0..blocks)
            .step_by(segment_len / MAX_BLOCK)
            .map(|first| first..blocks.min(first + segment_len / MAX_BLOCK));
        for (segment, gains) in segments.clone().zip(&mut gains) {
            let grid = GRID_MARGIN + (piece.start + segment.start * MAX_BLOCK) / GRID_LEN;
            let steps = segment_steps(s, rounding, limits_pairs, lines, segment);
            *gains = four(
                #[inline(always)]
                |line| steps[line].recip(),
            );
            for (row, step) in row_steps.iter_mut().zip(steps).take(rows.len()) {
                row[grid..][..MAX_BLOCK / GRID_LEN].fill(step);
            }
        }

        let bias = if side == Side::Weights { A::bias::<S>() } else { 0 };
        for (line, row) in rows.iter_mut().enumerate().take(LINES) {
            let words = &mut row[WORD_MARGIN + piece.start / A::PER_WORD..];
            let mut words = words.chunks_exact_mut(MAX_BLOCK / A::PER_WORD);
            for (segment, gains) in segments.clone().zip(&gains) {
                for (block, words) in lines[line][segment].iter().zip(&mut words) {
                    pack::<S, A>(s, block, gains[line], bias, words);
                }
            }
        }
    }
}

/// The step of some blocks of each line.
#[inline(always)]
fn segment_steps<S: Simd>(
    s: S,
    rounding: Rounding,
    limits_pairs: bool,
    lines: [&[Block]; LINES],
    blocks: Range<usize>,
) -> [f32; LINES] {
    let mut measures = [s.splat(0.0); LINES];
    for block in blocks.clone() {
        for line in 0..LINES {
            let measure = measure_block(s, rounding, limits_pairs, &lines[line][block]);
            measures[line] = rounding.merge(s, measures[line], measure);
        }
    }
    let measures = s.fold4(
        measures,
        #[inline(always)]
        |a, b| rounding.merge(s, a, b),
    );
    let mut steps = four(
        #[inline(always)]
        |line| rounding.step(measures[line]),
    );
    for line in 0..LINES {
        if !rounding.is_reliable(measures[line]) {
            steps[line] = extreme_step(lines[line][blocks.clone()].as_flattened());
        }
    }
    steps
}

#[inline(always)]
fn measure_block<S: Simd>(s: S, rounding: Rounding, limits_pairs: bool, block: &Block) -> S::F32 {
    let mut measure = s.splat(0.0);
    for values in block.chunks_exact(S::LANES) {
        measure = rounding.measure(s, measure, s.load(values));
    }
    if limits_pairs {
        for values in block.chunks_exact(2 * S::LANES) {
            measure = rounding.measure_pairs(s, measure, pair_sums(s, values));
        }
    }
    measure
}

/// The sum of each even value of two vectors and the next, in some order.
#[inline(always)]
fn pair_sums<S: Simd>(s: S, values: &[f32]) -> S::F32 {
    // The first vector's pairs are whole in the even lanes, and the second's in the odd ones.
    let first = s.add(s.load(values), s.load(&values[1..]));
    let second = s.add(s.load(&values[S::LANES - 1..]), s.load(&values[S::LANES..]));
    let even = s.and(s.as_int(first), s.repeat_pair(&[u32::MAX, 0], 0));
    let odd = s.and(s.as_int(second), s.repeat_pair(&[0, u32::MAX], 0));
    s.as_f32(s.or(even, odd))
}

#[inline(always)]
fn pack<S: Simd, A: Arithmetic>(s: S, block: &Block, gain: f32, bias: u8, words: &mut [f32]) {
    let gain = s.splat(gain);
    for (values, to) in
        block.chunks_exact(A::PER_WORD * S::LANES).zip(words.chunks_exact_mut(S::LANES))
    {
        let rounded = four(
            #[inline(always)]
            |v| round(s, s.load(&values[v % A::PER_WORD * S::LANES..]), gain, bias),
        );
        s.store_int(A::narrow(s, rounded), to);
    }
}
