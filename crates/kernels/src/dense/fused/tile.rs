//! The loops of the fused route: `R` rows of weights times `M` inputs.

use std::marker::PhantomData;
use std::ops::Range;

use packmat_codecs::vector::{Decoder, Digest, Element, Format, Frame};
use packmat_simd::{Columns, Kernel, Simd, Target};

use super::digests::{self, Digests, Ring};
use super::inputs::{PassInputs, margin};
use super::outputs::Outputs;
use super::plan::{PASS, Run, Streams, TILE};
use crate::dense::arithmetic::Arithmetic;
use crate::dense::job::{Finiteness, Weights};

/// A lane adds up the floats of at most this many blocks in turn, for an error near 3e-7.
const CHAIN_BLOCKS: usize = 64;

/// One pass over a run of tiles.
pub(super) struct Pass<'a, 'b> {
    pub(super) weights: &'a Weights<'a>,
    pub(super) run: &'a Run,
    /// How many bytes ahead the weights are asked for.
    pub(super) prefetch: usize,
    pub(super) inputs: &'a PassInputs,
    pub(super) ring: &'a mut Ring,
    /// The rows of `out` that the inputs belong to.
    pub(super) batch: Range<usize>,
    /// The row of the weights that `out` starts with.
    pub(super) first: usize,
    pub(super) out: &'a mut Columns<'b, f32>,
}

impl Pass<'_, '_> {
    pub(super) fn run<A: Arithmetic, F: Format>(self, target: Target) -> Finiteness {
        match self.batch.len() {
            1 => target.run(PassOf::<A, F, 1>(self, PhantomData)),
            2 => target.run(PassOf::<A, F, 2>(self, PhantomData)),
            3 => target.run(PassOf::<A, F, 3>(self, PhantomData)),
            _ => target.run(PassOf::<A, F, PASS>(self, PhantomData)),
        }
    }
}

struct PassOf<'a, 'b, A, F, const M: usize>(Pass<'a, 'b>, PhantomData<(A, F)>);

impl<A: Arithmetic, F: Format, const M: usize> Kernel for PassOf<'_, '_, A, F, M> {
    type Output = Finiteness;
    const USES_DOT_PRODUCTS: bool = A::ROUNDS;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Finiteness {
        // Half of the registers hold sums; the decoder needs the others.
        if const { TILE * M <= S::REGISTERS / 2 } {
            all_tiles::<S, A, F, TILE, M>(s, self.0)
        } else {
            all_tiles::<S, A, F, { TILE / 2 }, M>(s, self.0)
        }
    }
}

#[inline(always)]
fn all_tiles<S: Simd, A: Arithmetic, F: Format, const R: usize, const M: usize>(
    s: S,
    pass: Pass<'_, '_>,
) -> Finiteness {
    let Pass { weights, run, prefetch, inputs, ring, batch, first, out } = pass;
    let streams = Streams::new(weights, F::GEOMETRY, run);
    let mut position = F::GEOMETRY.place_in_group(weights.start(run.firsts[0]));
    let tiles = Tiles::<S, A, F, R, M> {
        s,
        streams,
        cols: weights.cols,
        prefetch,
        words: inputs.words.get(),
        frame_sums: inputs.frame_sums.get(),
        steps: inputs.steps.get(),
        types: PhantomData,
    };
    let mut outputs = Outputs::<M> {
        inputs,
        // A copy, so that the loops can keep theirs in registers.
        streams: &{ streams },
        scale: weights.scale,
        rows: out.rows_from(batch.start),
        places: run.firsts.map(|row| row - first),
        step: run.step,
        zeroed: [0.0; _],
    };
    let mut digests = Digests::new(ring, run.step * weights.stride == weights.cols);
    for _ in 0..run.tiles {
        let mut sums = [[0.0; TILE]; M];
        // With too few registers, a tile is taken in halves.
        for first in (0..TILE).step_by(R) {
            let results = tiles.multiply(position, first, &mut digests);
            for m in 0..M {
                sums[m][first..][..R].copy_from_slice(&results[m]);
            }
        }
        outputs.push::<F>(position, sums);
        position += run.step * weights.stride;
    }
    outputs.finiteness()
}

/// What the tiles of a run share. For the inputs, see [`PassInputs`].
struct Tiles<'a, S, A, F, const R: usize, const M: usize> {
    s: S,
    streams: Streams<'a>,
    cols: usize,
    prefetch: usize,
    words: &'a [f32],
    frame_sums: &'a [f32],
    steps: &'a [f32],
    types: PhantomData<(A, F)>,
}

/// Where a tile has got to.
struct Cursor<'a> {
    /// From that of row `first` on.
    streams: Streams<'a>,
    /// The first of the tile's rows that are being multiplied.
    first: usize,
    /// The bytes of each stream before the frame.
    offset: usize,
    /// The block of the inputs at which the frame starts, counted from their margin.
    block: usize,
    /// The blocks of the row that are left, counted from the start of the frame.
    wanted: Range<usize>,
}

type Header<S, A, F> = <<A as Arithmetic>::Decoder<F> as Decoder>::Header<S>;

impl<'a, S: Simd, A: Arithmetic, F: Format, const R: usize, const M: usize>
    Tiles<'a, S, A, F, R, M>
{
    const FRAME: Frame = F::GEOMETRY.frame(S::LANES);
    /// The words of one block of all the inputs.
    const BLOCK_WORDS: usize = M * A::VECTORS * S::LANES;
    /// A single input is bound by memory, where each request counts. So it makes none for a sliver
    /// at the end of a frame, and leaves that to the CPU.
    const PREFETCHED_LINES: usize = match Self::FRAME.bytes {
        bytes if M == 1 && bytes > 64 && bytes % 64 <= 8 => bytes / 64,
        bytes => bytes.div_ceil(64),
    };
    /// The most frames that are taken in one go.
    const SPAN: usize = match (A::Decoder::<F>::DIGESTS, A::ROUNDS) {
        (true, _) => digests::SPAN,
        (false, true) => usize::MAX,
        (false, false) => CHAIN_BLOCKS.div_ceil(Self::FRAME.blocks),
    };

    /// The products of the rows from `first` on, of the tile at `position` in the streams.
    #[inline(always)]
    fn multiply(&self, position: usize, first: usize, digests: &mut Digests<'_>) -> [[f32; R]; M] {
        let s = self.s;
        // Saying so spares the loops their bounds checks.
        let first = first.min(TILE - R);
        let skipped = F::GEOMETRY.place_in_group(position);
        let wanted = skipped / (4 * S::LANES)..(skipped + self.cols).div_ceil(4 * S::LANES);
        let first_frame = position / Self::FRAME.len;
        let mut frames = first_frame..first_frame + wanted.end.div_ceil(Self::FRAME.blocks);
        let block = margin::<S, F>() - wanted.start;
        let mut cursor = Cursor {
            streams: self.streams.starting_with(first),
            first,
            offset: F::GEOMETRY.group_offset(position),
            block,
            wanted,
        };

        let mut results = [[0.0; R]; M];
        let mut totals = [[s.splat(0.0); R]; M];
        while !frames.is_empty() {
            let span = frames.start..frames.start + frames.len().min(Self::SPAN);
            frames.start = span.end;
            if const { A::Decoder::<F>::DIGESTS } {
                const { assert!(!A::Decoder::<F>::DIGESTS || Self::FRAME.groups == 1) };
                digests.prepare::<S, A::Decoder<F>>(s, &self.streams, Self::FRAME, span.clone());
            }
            for frame in span {
                self.add_frame(&cursor, digests.get(frame), &mut totals);
                cursor.offset += Self::FRAME.bytes;
                cursor.block += Self::FRAME.blocks;
                cursor.wanted = 0..cursor.wanted.end.wrapping_sub(Self::FRAME.blocks);
            }
            if const { !A::ROUNDS } {
                add_lanes(s, totals, &mut results);
                totals = [[s.splat(0.0); R]; M];
            }
        }
        if const { A::ROUNDS } {
            let steps = &self.steps[..M * S::LANES];
            for m in 0..M {
                for r in 0..R {
                    totals[m][r] = s.mul(totals[m][r], s.load(&steps[m * S::LANES..]));
                }
            }
            add_lanes(s, totals, &mut results);
        }
        results
    }

    /// Adds the products in one frame of each row, lane by lane and without the inputs' steps.
    #[inline(always)]
    fn add_frame(&self, cursor: &Cursor<'_>, digest: &Digest, totals: &mut [[S::F32; R]; M]) {
        let s = self.s;
        let all = cursor.streams.at(cursor.offset, Self::FRAME.bytes);
        let mut frames = [all[0]; R];
        frames.copy_from_slice(&all[..R]);
        let start = cursor.block * Self::BLOCK_WORDS;
        let words = &self.words[start..start + Self::FRAME.blocks * Self::BLOCK_WORDS];
        let start = cursor.block * M * 2 * S::LANES;
        let frame_sums =
            if A::ROUNDS { &self.frame_sums[start..start + M * 2 * S::LANES] } else { &[] };
        let mut headers = [A::Decoder::<F>::digested_header(s, frames[0], digest, 0); R];
        for r in 0..R {
            headers[r] = A::Decoder::<F>::digested_header(s, frames[r], digest, cursor.first + r);
            for line in 0..Self::PREFETCHED_LINES {
                s.prefetch(frames[r], self.prefetch + 64 * line);
            }
        }
        if const { !A::ROUNDS } {
            return self.add_blocks(
                &cursor.wanted,
                frames,
                headers,
                words,
                bytemuck::cast_mut(totals),
            );
        }

        let mut sums = [[s.splat_u32(0); R]; M];
        if A::bias::<S>() != 0 {
            for m in 0..M {
                sums[m] = [s.load_int(&frame_sums[2 * m * S::LANES..]); R];
            }
        }
        self.add_blocks(&cursor.wanted, frames, headers, words, &mut sums);
        for r in 0..R {
            let grid = A::Decoder::<F>::grid(s, headers[r], frames[r]);
            for m in 0..M {
                if A::Decoder::<F>::HAS_SHIFT {
                    let negated = s.load(&frame_sums[(2 * m + 1) * S::LANES..]);
                    totals[m][r] = s.mul_add(negated, grid.shift, totals[m][r]);
                }
                totals[m][r] = s.mul_add(s.i32_to_f32(sums[m][r]), grid.step, totals[m][r]);
            }
        }
    }

    /// The inner loop.
    #[inline(always)]
    fn add_blocks(
        &self,
        wanted: &Range<usize>,
        frames: [&[u8]; R],
        headers: [Header<S, A, F>; R],
        words: &[f32],
        sums: &mut [[S::Int; R]; M],
    ) {
        let s = self.s;
        for block in 0..Self::FRAME.blocks {
            if Self::FRAME.blocks > 1 && !wanted.contains(&block) {
                continue;
            }
            let words = &words[block * Self::BLOCK_WORDS..][..Self::BLOCK_WORDS];
            for r in 0..R {
                let decoded = A::Decoder::<F>::decode(s, headers[r], frames[r], block);
                for v in 0..A::VECTORS {
                    let weights = A::Element::vector(s, decoded, v);
                    for m in 0..M {
                        let inputs = s.load_int(&words[(m * A::VECTORS + v) * S::LANES..]);
                        sums[m][r] = A::mul_add(s, weights, inputs, sums[m][r]);
                    }
                }
            }
        }
    }
}

/// Adds the sum of each vector's lanes to `results`.
#[inline(always)]
fn add_lanes<S: Simd, const R: usize, const M: usize>(
    s: S,
    vectors: [[S::F32; R]; M],
    results: &mut [[f32; R]; M],
) {
    for first in (0..R * M).step_by(4) {
        let count = 4.min(R * M - first);
        let mut four = [s.splat(0.0); 4];
        for i in 0..count {
            four[i] = vectors[(first + i) / R][(first + i) % R];
        }
        let sums = s.sum4(four);
        for i in 0..count {
            results[(first + i) / R][(first + i) % R] += sums[i];
        }
    }
}
