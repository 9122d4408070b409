//! Products for small batches: weights go from memory to registers, and no further.
//!
//! The weights are never rearranged; the inputs are, once per call, into the order in which the
//! decoder produces values. A *tile* is a few rows far apart, since several streams read memory
//! faster than one. Their distance is chosen so that they all start at the same place in a group:
//! then they cross from group to group together, and rows that straddle groups cost nothing extra.

use std::marker::PhantomData;
use std::ops::Range;

use packmat_codecs::Codec;
use packmat_codecs::vector::{Format, MAX_BLOCK, WithFormat};
use packmat_simd::{Columns, Kernel, Simd};
use packmat_tensor::Matrix;

use super::Job;
use super::arithmetic::{Arithmetic, Exact, FastI8, FastNuq};
use super::rounding::Scale;
use super::span::{Prefetch, Span, geometry};
use crate::Precision;
use crate::scratch::with_scratch;

/// The largest batch that this route takes.
pub(super) const MAX_BATCH: usize = 12;
/// The most rows of the batch that one pass over the weights serves.
const PASS: usize = 4;
/// The most rows of the weights in a tile.
const TILE: usize = 4;
/// Later passes find this many bytes of weights still in the second-level cache.
const PASS_BYTES: usize = 128 << 10;
/// A single input is bound by memory. There the CPU's own prefetcher does best, and asking further
/// ahead than this costs a quarter of the speed on Zen 4.
const PREFETCH_FOR_ONE: Prefetch = Prefetch::FirstLevel(256);
const PREFETCH_FOR_MORE: Prefetch = Prefetch::SecondLevel(2048);

/// After this many rows of `stride` values, a row starts at the same place in a run of `len`.
fn period(stride: usize, len: usize) -> usize {
    len >> stride.trailing_zeros().min(len.ilog2())
}

/// A task whose rows are a multiple of this has only full tiles.
pub(super) fn row_multiple(weights: Matrix<'_>) -> usize {
    (TILE * period(weights.stride(), weights.codec().group_len())).max(16)
}

/// Multiplies `x` with the rows of the weights from `first` on, as many as `out` is wide.
pub(super) fn multiply(job: &Job<'_>, x: &[f32], first: usize, out: &mut Columns<'_, f32>) {
    let task = Task { job, x, first, out };
    match (job.precision, job.weights.codec()) {
        (Precision::Fast, Codec::I8) => task.run::<FastI8>(),
        (Precision::Fast, Codec::Nuq) => task.run::<FastNuq>(),
        (_, codec) => codec.with_format(task),
    }
}

struct Task<'a, 'b> {
    job: &'a Job<'a>,
    x: &'a [f32],
    first: usize,
    out: &'a mut Columns<'b, f32>,
}

impl WithFormat for Task<'_, '_> {
    type Output = ();

    fn call<F: Format>(self) {
        self.run::<Exact<F>>();
    }
}

impl Task<'_, '_> {
    fn run<A: Arithmetic>(self) {
        let Self { job, x, first, out } = self;
        let (cols, stride, batch) = (job.weights.cols(), job.weights.stride(), out.rows());
        let (bytes, origin) = job.weights.stream().origin();
        let origin = origin + first * stride;
        let (block, group) = (4 * job.target.lanes(), A::Format::GROUP);
        // Without groups a block can start anywhere. With them, it must start at a multiple of its length.
        let shift_of = |row: usize| (origin + row * stride) % block.min(group);
        let shifts = period(stride, block.min(group));

        // A row whose last group is not all there, or holds another row's NaN, is finished from a copy.
        let overruns = |row: usize| {
            let end = (origin + row * stride + cols).next_multiple_of(group);
            if group == 1 {
                cols % block != 0
            } else {
                A::Format::CODEC.stream_bytes(end) > bytes.len()
            }
        };
        let whole = (0..out.width()).rev().find(|&row| !overruns(row)).map_or(0, |last| last + 1);

        let passes = batch.div_ceil(PASS);
        let pass_rows = |pass: usize| batch * pass / passes..batch * (pass + 1) / passes;
        let row_words = (cols.div_ceil(block) + 1) * A::VECTORS * job.target.lanes();
        let step_bytes = A::Format::CODEC.stream_bytes(stride * shifts).max(1);
        let chunk = shifts * (PASS_BYTES / (TILE * A::Format::CODEC.stream_bytes(cols))).max(1);
        let jump = (shifts > 1).then_some(step_bytes);

        with_scratch(batch * row_words, |inputs| {
            let mut scales = [Scale::default(); MAX_BATCH];
            for class in 0..shifts.min(out.width()) {
                for rows in (0..passes).map(pass_rows) {
                    job.target.run(Prepare::<A> {
                        x: &x[rows.start * cols..rows.end * cols],
                        cols,
                        shift: shift_of(class),
                        inputs: &mut inputs[rows.start * row_words..rows.end * row_words],
                        scales: &mut scales[rows],
                        find_scales: class == 0,
                        arithmetic: PhantomData,
                    });
                }
                for (rows, padded) in [(0..whole, false), (whole..out.width(), true)] {
                    let distance =
                        rows.len().div_ceil(TILE).next_multiple_of(period(stride, group));
                    let end = rows.end.min(rows.start + distance);
                    let start = rows.start + (class + shifts - rows.start % shifts) % shifts;
                    for start in (start..end).step_by(chunk) {
                        for pass in (0..passes).map(pass_rows) {
                            let tiles = Tiles {
                                weights: Weights { bytes, origin, cols, stride, padded, jump },
                                firsts: start..end.min(start + chunk),
                                step: shifts,
                                distance,
                                end: rows.end,
                                inputs: &inputs[pass.start * row_words..pass.end * row_words],
                                scales: &scales[pass.clone()],
                                scale: job.weights.stream().scale(),
                                out: &mut *out,
                                first_output: pass.start,
                            };
                            match pass.len() {
                                1 => job.target.run(Pass::<A, 1>(tiles, PhantomData)),
                                2 => job.target.run(Pass::<A, 2>(tiles, PhantomData)),
                                3 => job.target.run(Pass::<A, 3>(tiles, PhantomData)),
                                _ => job.target.run(Pass::<A, PASS>(tiles, PhantomData)),
                            }
                        }
                    }
                }
            }
        });
    }
}

/// Lays the rows of one pass out block by block, in the decoder's order, after `shift` zeros.
struct Prepare<'a, A> {
    x: &'a [f32],
    cols: usize,
    shift: usize,
    inputs: &'a mut [f32],
    scales: &'a mut [Scale],
    find_scales: bool,
    arithmetic: PhantomData<A>,
}

impl<A: Arithmetic> Kernel for Prepare<'_, A> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (block, words, batch) = (4 * S::LANES, A::VECTORS * S::LANES, self.scales.len());
        for (m, row) in self.x.chunks(self.cols).enumerate() {
            if self.find_scales {
                self.scales[m] = A::input_scale(s, row);
            }
            let gain = self.scales[m].gain;
            for index in 0..(self.shift + self.cols).div_ceil(block) {
                let zeros = self.shift.saturating_sub(index * block);
                let (from, mut padded) =
                    (&row[index * block + zeros - self.shift..], [0.0; MAX_BLOCK]);
                let values = if zeros == 0 && from.len() >= block {
                    &from[..block]
                } else {
                    let len = from.len().min(block - zeros);
                    padded[zeros..][..len].copy_from_slice(&from[..len]);
                    &padded[..block]
                };
                let mut ordered = [0.0; MAX_BLOCK];
                // Loops this short are unrolled, and then the compiler finds the shuffles.
                for v in 0..4 {
                    for i in v * S::LANES..(v + 1) * S::LANES {
                        ordered[i] = values[A::position::<S>(i) % block];
                    }
                }
                A::store_inputs(
                    s,
                    &ordered,
                    gain,
                    &mut self.inputs[(index * batch + m) * words..][..words],
                );
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Weights<'a> {
    bytes: &'a [u8],
    /// The position of the task's first value in the stream.
    origin: usize,
    cols: usize,
    stride: usize,
    /// Whether the rows end in a block that has to be copied.
    padded: bool,
    /// The bytes from a row to the one that is taken next, unless that follows it.
    jump: Option<usize>,
}

/// For each `first` in `firsts`, by `step`: the rows `first + i * distance` that lie before `end`.
struct Tiles<'a, 'b> {
    weights: Weights<'a>,
    firsts: Range<usize>,
    step: usize,
    distance: usize,
    end: usize,
    inputs: &'a [f32],
    scales: &'a [Scale],
    scale: f32,
    out: &'a mut Columns<'b, f32>,
    first_output: usize,
}

struct Pass<'a, 'b, A, const M: usize>(Tiles<'a, 'b>, PhantomData<A>);

impl<A: Arithmetic, const M: usize> Kernel for Pass<'_, '_, A, M> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // Half of the registers hold sums; the decoder needs the others.
        if const { TILE * M <= S::REGISTERS / 2 } {
            self.0.multiply::<S, A, TILE, M>(s);
        } else {
            self.0.multiply::<S, A, { TILE / 2 }, M>(s);
        }
    }
}

impl Tiles<'_, '_> {
    #[inline(always)]
    fn multiply<S: Simd, A: Arithmetic, const R: usize, const M: usize>(self, s: S) {
        for part in 0..TILE / R {
            let offset = part * R * self.distance;
            for first in (self.firsts.start + offset..self.end.min(self.firsts.end + offset))
                .step_by(self.step)
            {
                // Where the matrix runs out, the first row stands in.
                let mut rows = [first; R];
                for r in 1..R {
                    if first + r * self.distance < self.end {
                        rows[r] += r * self.distance;
                    }
                }
                let sums = self.weights.tile::<S, A, R, M>(s, rows, self.inputs);
                for m in 0..M {
                    let out = self.out.row(self.first_output + m);
                    for r in 0..R {
                        out[rows[r]] = sums[m][r] * self.scales[m].unit * self.scale;
                    }
                }
            }
        }
    }
}

impl Weights<'_> {
    /// The products of `R` rows with `M` inputs. Long rows are summed span by span, which keeps
    /// the rounding error from growing with their length.
    #[inline(always)]
    fn tile<S: Simd, A: Arithmetic, const R: usize, const M: usize>(
        self,
        s: S,
        rows: [usize; R],
        mut inputs: &[f32],
    ) -> [[f32; R]; M] {
        let (block, group) = (4 * S::LANES, A::Format::GROUP);
        let (group_blocks, group_bytes) = geometry::<S, A::Format>();
        let skipped = (self.origin + rows[0] * self.stride) % group;
        let (mut at, end) = (skipped / block, (skipped + self.cols).div_ceil(block));
        let copied_from = if self.padded { (end - 1) / group_blocks * group_blocks } else { end };

        let prefetch = match self.jump {
            Some(bytes) if group > 1 => Prefetch::SecondLevel(bytes),
            _ if M == 1 => PREFETCH_FOR_ONE,
            _ => PREFETCH_FOR_MORE,
        };

        let mut totals = [[0.0; R]; M];
        while at < end {
            let (groups_before, first_block) = (at / group_blocks, at % group_blocks);
            let mut groups = [self.bytes; R];
            for r in 0..R {
                let start = (self.origin + rows[r] * self.stride) / group * A::Format::GROUP_BYTES;
                groups[r] = &self.bytes[start + groups_before * group_bytes..];
            }
            let copies;
            let mut stop = copied_from.min(at - first_block + A::span::<S>() / block);
            if at >= copied_from {
                let len = if group == 1 {
                    self.cols % block * A::Format::GROUP_BYTES
                } else {
                    group_bytes
                };
                (copies, stop) = (padded_copies(groups, len), end);
                for r in 0..R {
                    groups[r] = &copies[r];
                }
            }
            let (used, rest) = inputs.split_at((stop - at) * M * A::VECTORS * S::LANES);
            let span = Span::new::<S, A::Format>(
                groups,
                first_block..first_block + stop - at,
                used,
                prefetch,
            );
            let sums = A::multiply::<S, R, M>(s, span);
            for m in 0..M {
                for r in 0..R {
                    totals[m][r] += sums[m][r];
                }
            }
            (at, inputs) = (stop, rest);
        }
        totals
    }
}

#[inline(never)]
fn padded_copies<const R: usize>(rows: [&[u8]; R], len: usize) -> [[u8; 4 * MAX_BLOCK]; R] {
    let mut copies = [[0; 4 * MAX_BLOCK]; R];
    for (copy, row) in copies.iter_mut().zip(rows) {
        let len = len.min(row.len());
        copy[..len].copy_from_slice(&row[..len]);
    }
    copies
}
