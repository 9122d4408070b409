//! Rounding rows of real numbers into rows of a panel. The inputs pass through here too.

use std::marker::PhantomData;
use std::ops::Range;

use packmat_codecs::vector::{MAX_BLOCK, four};
use packmat_simd::{Kernel, Simd, Target};

use super::panel::{GRID_MARGIN, ROW_GRIDS, ROW_WORDS, WORD_MARGIN};
use super::plan::GRID_LEN;
use crate::dense::arithmetic::Arithmetic;
use crate::dense::rounding::{Rounding, extreme_step, round};

/// The rows that are rounded together. They share the slow steps: joining lanes, and dividing.
pub(super) const LINES: usize = 4;
/// The most values of a row that are held unrounded.
const MAX_PIECE: usize = 768;
/// The values from one unrounded row to the next.
pub(super) const LINE: usize = MAX_PIECE + 16;

/// Cuts the columns of a slab into pieces of whole segments that fit into a line.
pub(super) fn pieces(cols: Range<usize>, segment_len: usize) -> impl Iterator<Item = Range<usize>> {
    let len = MAX_PIECE / segment_len * segment_len;
    cols.clone().step_by(len).map(move |start| start..cols.end.min(start + len))
}

/// A piece of `len` values is followed by zeros up to here.
#[inline(always)]
pub(super) fn padded(len: usize) -> usize {
    len.next_multiple_of(MAX_BLOCK)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operand {
    /// These get the arithmetic's bias.
    Weights,
    Inputs,
}

pub(super) struct Round<'a> {
    pub(super) operand: Operand,
    /// [`LINES`] lines, of which there is one for each row of `words`.
    pub(super) lines: &'a [f32],
    /// Where in its slab the piece lies.
    pub(super) piece: Range<usize>,
    /// Whole blocks, on any target.
    pub(super) segment_len: usize,
    pub(super) words: &'a mut [[f32; ROW_WORDS]],
    pub(super) steps: &'a mut [[f32; ROW_GRIDS]],
}

impl Round<'_> {
    pub(super) fn run<A: Arithmetic>(self, target: Target) {
        assert!(self.segment_len.is_multiple_of(MAX_BLOCK));
        target.run(RoundAs::<A>(self, PhantomData));
    }
}

struct RoundAs<'a, A>(Round<'a>, PhantomData<A>);

impl<A: Arithmetic> Kernel for RoundAs<'_, A> {
    type Output = ();
    const USES_DOT_PRODUCTS: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Round { operand, lines, piece, segment_len, words: rows, steps: row_steps } = self.0;
        let Some(rounding) = A::ROUNDING else { return };
        let bias = if operand == Operand::Weights { A::bias::<S>() } else { 0 };
        let len = padded(piece.len());
        let mut start = 0;
        while start < len {
            let end = len.min(start + segment_len);
            // Where the rows run out, the last stands in.
            let values = four(
                #[inline(always)]
                |line| &lines[line.min(rows.len() - 1) * LINE + start..][..end - start],
            );
            let steps = steps(s, rounding, values);
            let gains = four(
                #[inline(always)]
                |line| steps[line].recip(),
            );
            for (line, row) in rows.iter_mut().enumerate().take(LINES) {
                let grid = GRID_MARGIN + (piece.start + start) / GRID_LEN;
                row_steps[line][grid..][..MAX_BLOCK / GRID_LEN].fill(steps[line]);
                let words = &mut row[WORD_MARGIN + (piece.start + start) / A::PER_WORD..];
                pack::<S, A>(s, values[line], gains[line], bias, words);
            }
            start = end;
        }
    }
}

/// The step of each of four segments of the same length.
#[inline(always)]
fn steps<S: Simd>(s: S, rounding: Rounding, values: [&[f32]; LINES]) -> [f32; LINES] {
    let mut measures = [[s.splat(0.0); LINES]; 2];
    for pair in 0..values[0].len() / (2 * S::LANES) {
        for line in 0..LINES {
            let both = &values[line][pair * 2 * S::LANES..][..2 * S::LANES];
            for v in 0..2 {
                measures[v][line] =
                    rounding.measure(s, measures[v][line], s.load(&both[v * S::LANES..]));
            }
        }
    }
    let measures = s.fold4(
        four(
            #[inline(always)]
            |line| rounding.merge(s, measures[0][line], measures[1][line]),
        ),
        #[inline(always)]
        |a, b| rounding.merge(s, a, b),
    );
    let mut steps = four(
        #[inline(always)]
        |line| rounding.step(measures[line]),
    );
    for line in 0..LINES {
        if !rounding.is_reliable(measures[line]) {
            steps[line] = extreme_step(values[line]);
        }
    }
    steps
}

#[inline(always)]
fn pack<S: Simd, A: Arithmetic>(s: S, values: &[f32], gain: f32, bias: u8, words: &mut [f32]) {
    let gain = s.splat(gain);
    for (values, to) in
        values.chunks_exact(A::PER_WORD * S::LANES).zip(words.chunks_exact_mut(S::LANES))
    {
        let rounded = four(
            #[inline(always)]
            |v| round(s, s.load(&values[v % A::PER_WORD * S::LANES..]), gain, bias),
        );
        s.store_int(A::narrow(s, rounded), to);
    }
}
