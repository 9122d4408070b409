//! The outer loops of a GEMV: along a run of tiles, and along the rows of each.

use std::marker::PhantomData;
use std::ops::Range;

use packmat_codecs::vector::{Decoder, Frame, StreamFormat};
use packmat_simd::{Count, Extras, KernelFor, Simd, Target};

use super::corrections::Correction;
use super::digests::{self, Digests, Ring};
use super::inputs::{PassInputs, margin};
use super::microkernel::{Frames, Totals};
use super::schedule::{PASS, Run, Streams, TILE_ROWS};
use super::sums::Sums;
use crate::families::Tile;
use crate::families::passes::is_compiled;
use crate::families::stream::arithmetic::Arithmetic;
use crate::families::stream::operand::Operand;
use crate::slices::CACHE_LINE;

/// A lane adds up the floats of at most this many blocks in turn, for an error near 3e-7.
const CHAIN_BLOCKS: usize = 64;

/// One pass over a run of tiles.
pub(super) struct Pass<'a, 'b> {
    pub(super) weights: &'a Operand<'a>,
    pub(super) run: &'a Run,
    /// How many bytes ahead the weights are asked for.
    pub(super) prefetch: usize,
    pub(super) inputs: &'a PassInputs,
    pub(super) ring: &'a mut Ring,
    /// The inputs of this pass, among those of the wide tile.
    pub(super) batch: Range<usize>,
    pub(super) tile: &'a mut Tile<'b>,
}

impl Pass<'_, '_> {
    pub(super) fn run<A: Arithmetic, F: StreamFormat>(self, target: Target) {
        match self.batch.len() {
            1 => target.run_for::<(A, F, Count<1>), _>(self),
            2 => target.run_for::<(A, F, Count<2>), _>(self),
            3 => target.run_for::<(A, F, Count<3>), _>(self),
            _ => target.run_for::<(A, F, Count<PASS>), _>(self),
        }
    }
}

impl<A: Arithmetic, F: StreamFormat, const M: usize> KernelFor<(A, F, Count<M>)> for Pass<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = A::EXTRAS.and(F::EXTRAS);

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        // Half of the registers hold sums of floats; the decoder needs the others. Integers are
        // added up frame by frame, so their totals can wait in memory.
        if const { !is_compiled::<S>(M, PASS) } {
            unreachable!("no pass has {M} inputs");
        } else if const { A::ROUNDS || TILE_ROWS * M <= S::REGISTERS / 2 } {
            all_tiles::<S, A, F, TILE_ROWS, M>(s, self)
        } else {
            all_tiles::<S, A, F, { TILE_ROWS / 2 }, M>(s, self)
        }
    }
}

#[inline(always)]
fn all_tiles<S: Simd, A: Arithmetic, F: StreamFormat, const R: usize, const M: usize>(
    s: S,
    pass: Pass<'_, '_>,
) {
    let Pass { weights, run, prefetch, inputs, ring, batch, tile } = pass;
    let mut of_inputs = tile.sums[batch.start * tile.stride..].chunks_mut(tile.stride);
    let streams = Streams::new(weights, F::GEOMETRY, run);
    let mut position = F::GEOMETRY.place_in_group(weights.start(run.firsts[0]));
    let tiles = Tiles::<S, A, F, R, M> {
        s,
        streams,
        cols: weights.cols,
        prefetch,
        words: inputs.words.get(),
        corrections: inputs.corrections.get(),
        steps: inputs.steps.get(),
        types: PhantomData,
    };
    let mut finished = Sums::<M> {
        inputs,
        // A copy, so that the loops can keep theirs in registers.
        streams: &{ streams },
        scale: weights.scale,
        of_inputs: std::array::from_fn(|_| of_inputs.next().expect("the tile has the batch")),
        places: run.firsts.map(|row| row - tile.rows.start),
        step: run.step,
    };
    let mut digests = Digests::new(ring, run.step * weights.stride == weights.cols);
    for _ in 0..run.tiles {
        let mut sums = [[0.0; TILE_ROWS]; M];
        // With too few registers, a tile is taken in halves.
        for first in (0..TILE_ROWS).step_by(R) {
            let results = tiles.multiply(position, first, &mut digests);
            for m in 0..M {
                sums[m][first..][..R].copy_from_slice(&results[m]);
            }
        }
        finished.push::<A, F>(position, sums);
        position += run.step * weights.stride;
    }
}

/// What the tiles of a run share. For the inputs, see [`PassInputs`].
struct Tiles<'a, S, A, F, const R: usize, const M: usize> {
    s: S,
    streams: Streams<'a>,
    cols: usize,
    prefetch: usize,
    words: &'a [f32],
    corrections: &'a [f32],
    steps: &'a [f32],
    types: PhantomData<(A, F)>,
}

/// Where some rows of a tile lie.
struct Place {
    /// The first of the tile's rows that are being multiplied.
    first: usize,
    /// The position in the streams at which the rows start.
    position: usize,
    /// The blocks of the rows, counted from the start of their first frame.
    blocks: Range<usize>,
}

impl<'a, S: Simd, A: Arithmetic, F: StreamFormat, const R: usize, const M: usize>
    Tiles<'a, S, A, F, R, M>
{
    const FRAME: Frame = F::GEOMETRY.frame(S::LANES);
    /// A single input is bound by memory, where each request counts. So it makes none for a sliver
    /// at the end of a frame, and leaves that to the CPU.
    const PREFETCHED_LINES: usize = match Self::FRAME.bytes {
        bytes if M == 1 && bytes > CACHE_LINE && bytes % CACHE_LINE <= 8 => bytes / CACHE_LINE,
        bytes => bytes.div_ceil(CACHE_LINE),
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
        let skipped = F::GEOMETRY.place_in_group(position);
        let place = Place {
            // Saying so spares the loops their bounds checks.
            first: first.min(TILE_ROWS - R),
            position,
            blocks: skipped / (4 * S::LANES)..(skipped + self.cols).div_ceil(4 * S::LANES),
        };
        let mut results = [[0.0; R]; M];
        let mut totals = Totals::new(s);
        let mut frames = 0..place.blocks.end.div_ceil(Self::FRAME.blocks);
        while !frames.is_empty() {
            let span = frames.start..frames.start + frames.len().min(Self::SPAN);
            frames.start = span.end;
            self.add_span(&place, span, digests, &mut totals);
            if const { !A::ROUNDS } {
                add_lanes(s, totals.of_floats(s), &mut results);
                totals = Totals::new(s);
            }
        }
        if const { A::ROUNDS } {
            add_lanes(s, totals.on_steps(s, self.steps, Correction::of::<S, A, F>()), &mut results);
        }
        results
    }

    /// Adds the products in some frames, which are counted from the first of the rows.
    #[inline(always)]
    fn add_span(
        &self,
        place: &Place,
        span: Range<usize>,
        digests: &mut Digests<'_>,
        totals: &mut Totals<S, R, M>,
    ) {
        let s = self.s;
        let Frame { bytes, blocks, len, .. } = Self::FRAME;
        let frames_before = place.position / len;
        if const { A::Decoder::<F>::DIGESTS } {
            const { assert!(!A::Decoder::<F>::DIGESTS || Self::FRAME.groups == 1) };
            let wanted = frames_before + span.start..frames_before + span.end;
            digests.prepare::<S, A::Decoder<F>>(s, &self.streams, Self::FRAME, wanted);
        }

        let offset = F::GEOMETRY.group_offset(place.position) + span.start * bytes;
        let [a, b, c, d] = self.streams.starting_with(place.first).at(offset, span.len() * bytes);
        let rows = a.chunks_exact(bytes).zip(b.chunks_exact(bytes));
        let rows = rows.zip(c.chunks_exact(bytes).zip(d.chunks_exact(bytes)));
        // The block of the inputs at which the first frame starts, counted from their margin.
        let origin = margin::<S, F>() - place.blocks.start;
        let block_words = Frames::<S, A, F, R, M>::BLOCK_WORDS;
        let words = &self.words[(origin + span.start * blocks) * block_words..];
        let words = words[..span.len() * blocks * block_words].chunks_exact(blocks * block_words);
        let correction_words = Correction::of::<S, A, F>().words::<S>(M);

        for (frame, (((a, b), (c, d)), words)) in span.zip(rows.zip(words)) {
            let mut rows = [a; R];
            rows.copy_from_slice(&[a, b, c, d][..R]);
            self.prefetch(rows);
            let done = frame * blocks;
            let corrections = (origin + done) * correction_words;
            let frames = Frames::<S, A, F, R, M> {
                s,
                rows,
                digest: digests.get(frames_before + frame),
                first: place.first,
                wanted: place.blocks.start.saturating_sub(done)..place.blocks.end - done,
                words,
                corrections: &self.corrections[corrections..corrections + correction_words],
                types: PhantomData,
            };
            frames.add_to(totals);
        }
    }

    /// Asks for the weights some way beyond a frame of each row.
    #[inline(always)]
    fn prefetch(&self, rows: [&[u8]; R]) {
        for line in 0..Self::PREFETCHED_LINES {
            for row in rows {
                self.s.prefetch(row, self.prefetch + CACHE_LINE * line);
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
