//! Packing the inputs of a GEMM: a lane for each, and a vector for each word.

use std::marker::PhantomData;
use std::ops::Range;

use packmat_simd::{Extras, Kernel, MAX_LANES, Simd, Target};

use super::blocking::{Blocking, DepthRange, GRID_LEN};
use super::panel::{GRID_MARGIN, PackedRows, ROW_GRIDS, ROW_WORDS, WORD_MARGIN};
use super::rounded::{LINE_STRIDE, LINES, Round, Side, padded, pieces};
use crate::Rows;
use crate::families::outliers::{Outliers, Tolerance, Unsuited, copy_ordinary};
use crate::families::stream::arithmetic::Arithmetic;
use crate::ranges::within;
use crate::scratch::{Words, with_spare};

/// An outlier's column costs a panel about as much as this many exact columns.
const OUTLIER_COST: usize = 4;

/// What a panel has for each segment of integers, in this order.
#[derive(Clone, Copy)]
pub(super) enum PerSegment {
    /// The inputs' steps.
    Steps,
    /// The integer sums to start from.
    Start,
    /// Minus the sum of the rounded inputs, as a real number.
    NegatedSum,
}

impl PerSegment {
    const COUNT: usize = 3;

    /// Where it lies in a panel of `width` lanes.
    #[inline(always)]
    pub(super) fn offset(self, segment: usize, width: usize) -> usize {
        (segment * Self::COUNT + self as usize) * width
    }
}

/// One or two vectors of inputs. Each item of its buffers is a row of `width` lanes.
#[derive(Default)]
pub(in crate::families) struct GemmInputs {
    /// The inputs. The lanes after them hold zeros.
    pub(super) batch: usize,
    pub(super) width: usize,
    pub(super) words: Words,
    /// See [`PerSegment`].
    pub(super) segments: Words,
    /// The values in each of the outliers' columns.
    pub(super) outlier_values: Words,
    pub(super) outliers: Outliers,
}

/// Inputs between rounding and transposing.
#[derive(Default)]
struct Staging {
    rows: PackedRows<MAX_LANES>,
    lines: Words,
}

impl GemmInputs {
    pub(super) fn pack<A: Arithmetic>(
        &mut self,
        target: Target,
        blocking: &Blocking,
        x: Rows<'_>,
    ) -> Result<(), Unsuited> {
        let cols = blocking.cols();
        let lanes = target.lanes();
        self.batch = x.len();
        self.width = self.batch.next_multiple_of(lanes);
        let tolerance = A::ROUNDING.map(|rounding| Tolerance {
            share: rounding.outlier_share(blocking.rounded_len().min(cols)),
            most: cols / OUTLIER_COST,
        });
        self.outliers.find(target, x, tolerance)?;
        self.keep_outliers(x);

        let last = blocking.depth(blocking.depth_ranges() - 1);
        let words = self.words.resize(last.words.end.next_multiple_of(lanes) * self.width);
        let segments =
            self.segments.resize(PerSegment::Steps.offset(last.segments.end, self.width));
        with_spare(|staging: &mut Staging| {
            for lane in (0..self.batch).step_by(lanes) {
                let inputs = lane..self.batch.min(lane + lanes);
                for depth in (0..blocking.depth_ranges()).map(|index| blocking.depth(index)) {
                    let mut sources = [&[0.0; ROW_WORDS][..]; MAX_LANES];
                    let mut steps = &[][..];
                    if const { A::ROUNDS } {
                        staging.round::<A>(
                            target,
                            blocking,
                            x,
                            &self.outliers,
                            inputs.clone(),
                            &depth,
                        );
                        steps = &staging.rows.steps[..inputs.len()];
                        for (source, row) in
                            sources.iter_mut().zip(&staging.rows.words[..inputs.len()])
                        {
                            *source = &row[WORD_MARGIN..];
                        }
                    } else {
                        for (source, input) in sources.iter_mut().zip(inputs.clone()) {
                            *source = &x.row(input)[depth.cols.clone()];
                        }
                    }
                    let transpose = Transpose::<A> {
                        sources,
                        steps,
                        depth: &depth,
                        segment_words: blocking.segment_words(),
                        width: self.width,
                        words: &mut words[lane..],
                        segments: &mut segments[lane..],
                        arithmetic: PhantomData,
                    };
                    target.run(transpose);
                }
            }
        });
        Ok(())
    }

    fn keep_outliers(&mut self, x: Rows<'_>) {
        let columns = self.outliers.columns();
        let values = self.outlier_values.resize(columns.len() * self.width);
        values.fill(0.0);
        for (input, row) in x.iter().enumerate() {
            for (values, &column) in values.chunks_mut(self.width).zip(columns) {
                values[input] = row[column] * self.outliers.gain(input);
            }
        }
    }
}

impl Staging {
    /// Rounds the ordinary values in one depth range of some rows of `x`.
    fn round<A: Arithmetic>(
        &mut self,
        target: Target,
        blocking: &Blocking,
        x: Rows<'_>,
        outliers: &Outliers,
        inputs: Range<usize>,
        depth: &DepthRange,
    ) {
        let lines = self.lines.resize(LINES * LINE_STRIDE);
        let segment_len = blocking.rounded_len();
        for (index, rows) in self.rows.words[..inputs.len()].chunks_mut(LINES).enumerate() {
            let first = inputs.start + index * LINES;
            for piece in pieces(depth.cols.clone(), segment_len) {
                let inputs = first..first + rows.len();
                target.run(CopyLines { x, inputs, piece: piece.clone(), outliers, lines });
                let piece = piece.start - depth.cols.start..piece.end - depth.cols.start;
                let steps = &mut self.rows.steps[index * LINES..];
                Round { side: Side::Inputs, lines, piece, segment_len, words: rows, steps }
                    .run::<A>(target);
            }
        }
    }
}

/// Copies the ordinary values in a piece of some inputs to a line each.
struct CopyLines<'a> {
    x: Rows<'a>,
    inputs: Range<usize>,
    piece: Range<usize>,
    outliers: &'a Outliers,
    lines: &'a mut [f32],
}

impl Kernel for CopyLines<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { x, inputs, piece, outliers, lines } = self;
        let columns = &outliers.columns()[within(outliers.columns(), &piece)];
        for (input, line) in inputs.zip(lines.chunks_mut(LINE_STRIDE)) {
            let values = &x.row(input)[piece.clone()];
            copy_ordinary(
                s,
                values,
                piece.start,
                outliers.gain(input),
                columns,
                &mut line[..padded(piece.len())],
            );
        }
    }
}

/// Writes one depth range of one vector of inputs into its panel.
struct Transpose<'a, A> {
    /// Each input's words.
    sources: [&'a [f32]; MAX_LANES],
    /// For integers, each input's steps.
    steps: &'a [[f32; ROW_GRIDS]],
    depth: &'a DepthRange,
    segment_words: usize,
    width: usize,
    /// The panel's, from this vector's first lane on.
    words: &'a mut [f32],
    segments: &'a mut [f32],
    arithmetic: PhantomData<A>,
}

impl<A: Arithmetic> Kernel for Transpose<'_, A> {
    type Output = ();
    const EXTRAS: Extras = A::EXTRAS;

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let len = self.depth.words.len();
        for first in (0..len).step_by(S::LANES) {
            let mut square = [s.splat(0.0); MAX_LANES];
            if A::ROUNDS || first + S::LANES <= len {
                for lane in 0..S::LANES {
                    square[lane] = s.load(&self.sources[lane][first..]);
                }
            } else {
                let padded = padded_ends(&self.sources[..S::LANES], first..len);
                for lane in 0..S::LANES {
                    square[lane] = s.load(&padded[lane]);
                }
            }
            s.transpose(&mut square);
            let to = &mut self.words[(self.depth.words.start + first) * self.width..];
            for word in 0..S::LANES {
                s.store(square[word], &mut to[word * self.width..]);
            }
        }
        if const { A::ROUNDS } {
            self.describe_segments(s);
        }
    }
}

impl<A: Arithmetic> Transpose<'_, A> {
    #[inline(always)]
    fn describe_segments<S: Simd>(&mut self, s: S) {
        for (index, segment) in self.depth.segments.clone().enumerate() {
            let steps =
                &mut self.segments[PerSegment::Steps.offset(segment, self.width)..][..S::LANES];
            s.store(s.splat(0.0), steps);
            for (step, row) in steps.iter_mut().zip(self.steps) {
                *step = row[GRID_MARGIN + index * self.segment_words * A::PER_WORD / GRID_LEN];
            }
        }
        for segment in self.depth.segments.clone() {
            let first = segment * self.segment_words;
            let mut negated = s.splat_u32(0);
            for word in first..self.depth.words.end.min(first + self.segment_words) {
                negated =
                    A::subtract_elements(s, &self.words[word * self.width..][..S::LANES], negated);
            }
            let offset = |item: PerSegment| item.offset(segment, self.width);
            let steps = s.load(&self.segments[offset(PerSegment::Steps)..]);
            s.store_int(A::unbiased(s, negated), &mut self.segments[offset(PerSegment::Start)..]);
            s.store(
                s.mul(s.i32_to_f32(negated), steps),
                &mut self.segments[offset(PerSegment::NegatedSum)..],
            );
        }
    }
}

#[inline(never)]
fn padded_ends(rows: &[&[f32]], end: Range<usize>) -> [[f32; MAX_LANES]; MAX_LANES] {
    let mut padded = [[0.0; MAX_LANES]; MAX_LANES];
    for (padded, row) in padded.iter_mut().zip(rows) {
        padded[..end.len()].copy_from_slice(&row[end.clone()]);
    }
    padded
}
