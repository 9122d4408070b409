//! Filling panels from a stream. This is the only part of a GEMM that knows the codec.

use std::ops::Range;

use packmat_codecs::vector::{
    Decoder, Element, Geometry, InOrder, MAX_BLOCK, Order, StreamFormat, decode_range, four, rarely,
};
use packmat_simd::{Extras, KernelFor, MAX_LANES, Simd, Target};

use super::blocking::{Blocking, GRID_LEN, MAX_HEIGHT, Place, height};
use super::panel::{GRID_MARGIN, ROW_WORDS, WORD_MARGIN, WeightPanel};
use super::rounded::{LINE_STRIDE, LINES, Round, Side, padded, pieces};
use crate::families::stream::arithmetic::Arithmetic;
use crate::families::stream::operand::Operand;

type ReadColumns =
    fn(&Operand<'_>, rows: Range<usize>, columns: &[usize], &mut [[f32; MAX_HEIGHT]]);

/// A codec's ways to fill the panels of one arithmetic.
#[derive(Clone, Copy)]
pub(in crate::families::stream) struct Source {
    geometry: Geometry,
    has_integers: bool,
    has_shifts: bool,
    decode: fn(Target, Decode<'_>),
    copy_integers: fn(Target, CopyIntegers<'_>),
    read_columns: ReadColumns,
}

impl Source {
    pub(in crate::families::stream) fn of<A: Arithmetic, F: StreamFormat>() -> Self {
        // Inputs of 16 bits have a norm below 2^15, so no sum overflows if that of a group is at most 2^16.
        const {
            assert!(
                !F::Shorts::EXISTS
                    || F::GEOMETRY.group_len() as u64 * (F::Shorts::LARGEST as u64).pow(2)
                        <= 1 << 32
            )
        };
        Self {
            geometry: F::GEOMETRY,
            has_integers: A::ROUNDS && A::Decoder::<F>::EXISTS,
            has_shifts: A::Decoder::<F>::HAS_SHIFT,
            decode: |target, work| target.run_for::<F, _>(work),
            copy_integers: |target, work| {
                if const { A::ROUNDS && A::Decoder::<F>::EXISTS } {
                    target.run_for::<(A, F), _>(work);
                }
            },
            read_columns: read_columns::<F>,
        }
    }

    pub(super) fn geometry(self) -> Geometry {
        self.geometry
    }

    pub(super) fn has_shifts(self) -> bool {
        self.has_shifts
    }

    /// The geometry, if the codec's own integers can go into the panels.
    pub(super) fn copyable(self) -> Option<Geometry> {
        self.has_integers.then_some(self.geometry)
    }

    /// Puts the weights at `place` into the panel, without the tensor's scale.
    pub(super) fn fill<A: Arithmetic>(
        self,
        target: Target,
        weights: &Operand<'_>,
        blocking: &Blocking,
        place: &Place,
        panel: &mut WeightPanel,
    ) {
        let cols = place.depth.cols.clone();
        let rows = place.rows.clone();
        let height = blocking.height();
        let segment_len = blocking.rounded_len();

        if blocking.copies_integers() {
            (self.copy_integers)(target, CopyIntegers { weights, rows, cols, panel });
        } else if const { A::ROUNDS } {
            let lines = panel.unrounded.resize(LINES * LINE_STRIDE);
            for first in (0..height).step_by(LINES) {
                let words = &mut panel.rows.words[first..height.min(first + LINES)];
                let steps = &mut panel.rows.steps[first..];
                let rows = (rows.start + first).min(rows.end - 1)..rows.end;
                for piece in pieces(cols.clone(), segment_len) {
                    let to = &mut lines[..words.len() * LINE_STRIDE];
                    if !piece.len().is_multiple_of(MAX_BLOCK) {
                        to.chunks_mut(LINE_STRIDE)
                            .for_each(|line| line[piece.len()..padded(piece.len())].fill(0.0));
                    }
                    (self.decode)(
                        target,
                        Decode {
                            weights,
                            rows: rows.clone(),
                            cols: piece.clone(),
                            to,
                            stride: LINE_STRIDE,
                        },
                    );
                    let piece = piece.start - cols.start..piece.end - cols.start;
                    Round { side: Side::Weights, lines, piece, segment_len, words, steps }
                        .run::<A>(target);
                }
            }
        } else {
            let to = &mut panel.rows.words[..height].as_flattened_mut()[WORD_MARGIN..];
            (self.decode)(target, Decode { weights, rows, cols, to, stride: ROW_WORDS });
        }
    }

    /// Puts the exact weights of `columns` into the panel.
    pub(super) fn read_columns(
        self,
        weights: &Operand<'_>,
        rows: Range<usize>,
        columns: &[usize],
        panel: &mut WeightPanel,
    ) {
        panel.columns.clear();
        panel.columns.resize(columns.len(), [0.0; MAX_HEIGHT]);
        (self.read_columns)(weights, rows, columns, &mut panel.columns);
    }
}

fn read_columns<F: StreamFormat>(
    weights: &Operand<'_>,
    rows: Range<usize>,
    columns: &[usize],
    out: &mut [[f32; MAX_HEIGHT]],
) {
    for (&column, out) in columns.iter().zip(out) {
        for (row, weight) in rows.clone().zip(out) {
            let position = weights.start(row) + column;
            let group = &weights.bytes[F::GEOMETRY.group_offset(position)..];
            *weight = F::value(group, F::GEOMETRY.place_in_group(position));
        }
    }
}

/// Decodes to f32, a row for each `stride` values of `to`. Where `rows` run out, the last stands in.
struct Decode<'a> {
    weights: &'a Operand<'a>,
    rows: Range<usize>,
    cols: Range<usize>,
    to: &'a mut [f32],
    stride: usize,
}

impl<F: StreamFormat> KernelFor<F> for Decode<'_> {
    type Output = ();
    const EXTRAS: Extras = F::EXTRAS;

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        let Decode { weights, rows, cols, to, stride } = self;
        for (row, to) in (rows.start..).zip(to.chunks_mut(stride)) {
            let start = weights.start(row.min(rows.end - 1)) + cols.start;
            decode_range::<S, F>(s, weights.bytes, start, 1.0, Order::Kept, &mut to[..cols.len()]);
        }
    }
}

/// Copies a codec's own integers and their grids. Each row starts with a block or a group.
struct CopyIntegers<'a> {
    weights: &'a Operand<'a>,
    rows: Range<usize>,
    cols: Range<usize>,
    panel: &'a mut WeightPanel,
}

impl<A: Arithmetic, F: StreamFormat> KernelFor<(A, F)> for CopyIntegers<'_> {
    type Output = ();
    const EXTRAS: Extras = A::EXTRAS.and(F::EXTRAS);

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        let CopyIntegers { weights, rows, cols, panel: WeightPanel { rows: to, digests, .. } } =
            self;
        let frame = F::GEOMETRY.frame(S::LANES);
        let mut padded;
        for row in 0..height(S::REGISTERS) {
            let start = weights.start((rows.start + row).min(rows.end - 1)) + cols.start;
            let skipped = F::GEOMETRY.place_in_group(start);
            let count = (skipped + cols.len()).div_ceil(frame.len);
            let mut bytes = &weights.bytes[F::GEOMETRY.group_offset(start)..];
            if bytes.len() < count * frame.bytes {
                rarely();
                // A codec with integers takes at most twice the bytes that they do.
                padded = [0; 2 * size_of::<[f32; ROW_WORDS]>()];
                padded[..bytes.len()].copy_from_slice(bytes);
                bytes = &padded;
            }
            let bytes = &bytes[..count * frame.bytes];
            if const { A::Decoder::<F>::DIGESTS } {
                for (index, digest) in digests.iter_mut().enumerate().take(count.div_ceil(4)) {
                    let frames = four(
                        #[inline(always)]
                        |i| &bytes[(4 * index + i).min(count - 1) * frame.bytes..][..frame.bytes],
                    );
                    A::Decoder::<F>::digest(s, frames, digest);
                }
            }

            let grids = frame.len.div_ceil(GRID_LEN);
            let words = &mut to.words[row][WORD_MARGIN - skipped / A::PER_WORD..]
                [..count * frame.len / A::PER_WORD];
            let steps = &mut to.steps[row][GRID_MARGIN - skipped / GRID_LEN..][..count * grids];
            let shifts = &mut to.shifts[row][GRID_MARGIN - skipped / GRID_LEN..][..count * grids];
            let places = words
                .chunks_exact_mut(frame.len / A::PER_WORD)
                .zip(steps.chunks_exact_mut(grids).zip(shifts.chunks_exact_mut(grids)));
            for (index, (from, (words, (steps, shifts)))) in
                bytes.chunks_exact(frame.bytes).zip(places).enumerate()
            {
                let header = A::Decoder::<F>::digested_header(
                    s,
                    from,
                    &digests[index / 4 % digests.len()],
                    index % 4,
                );
                for block in 0..frame.blocks {
                    let integers = A::Decoder::<F>::decode_in_order(s, header, from, block);
                    for v in 0..A::VECTORS {
                        let vector = A::Element::vector(s, integers, v);
                        s.store_int(vector, &mut words[(block * A::VECTORS + v) * S::LANES..]);
                    }
                }
                let grid = A::Decoder::<F>::grid(s, header, from);
                store_grids::<S, F>(s, grid.step, steps);
                if A::Decoder::<F>::HAS_SHIFT {
                    store_grids::<S, F>(s, grid.shift, shifts);
                }
            }
        }
    }
}

/// Stores, for each [`GRID_LEN`] values of a frame, a lane that belongs to their group.
#[inline(always)]
fn store_grids<S: Simd, F: StreamFormat>(s: S, by_lane: S::F32, to: &mut [f32]) {
    let groups = F::GEOMETRY.frame(S::LANES).groups;
    let mut lanes = [0.0; MAX_LANES];
    s.store(by_lane, &mut lanes);
    for index in 0..to.len() {
        to[index] = lanes[index * groups / to.len() * S::LANES / groups];
    }
}
