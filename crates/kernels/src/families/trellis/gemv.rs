//! The GEMV, for a few planes: each vector of levels is multiplied as it is read, and never stored.

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use packmat_codecs::trellis::{BUNDLE_ROWS, GROUP_STEPS, Line, Reader, WithBits};
use packmat_simd::{Core, Extras, Kernel, Simd, Target, unroll};

use super::TrellisRows;
use super::inputs::{CHUNK_STEPS, Planes};
use super::microkernel::{Pass, Sums, WithVectors};
use super::totals::{prefetch_row_data, write_sums};
use crate::families::planes::has_room_for_gemv;
use crate::families::tile::in_wide_tiles;
use crate::families::{Epilogue, Plan, Tile};

const MOST_PLANES: usize = 4;
const GROUP_PAIRS: usize = GROUP_STEPS / 2;
const CHUNK_GROUPS: usize = CHUNK_STEPS / GROUP_STEPS;

pub(super) fn takes(target: Target, planes: usize) -> bool {
    planes <= MOST_PLANES && has_room_for_gemv(target.lanes(), target.registers())
}

pub(super) fn multiply(
    weights: &TrellisRows<'_>,
    plan: &Plan,
    core: Core,
    inputs: &Planes,
    rows: Range<usize>,
    epilogue: Epilogue<'_>,
) {
    in_wide_tiles(plan, rows, epilogue, &mut |tile| {
        let operands = Operands { target: plan.target, core, weights, inputs, tile };
        weights.matrix.geometry().codec.with_bits(operands);
    });
}

struct Operands<'a, 't> {
    target: Target,
    core: Core,
    weights: &'a TrellisRows<'a>,
    inputs: &'a Planes,
    tile: &'a mut Tile<'t>,
}

impl WithBits for Operands<'_, '_> {
    type Output = ();

    fn call<const BITS: usize>(self) {
        let target = self.target;
        match self.inputs.planes() {
            1 => target.run(Gemv::<BITS, 1>(self)),
            2 => target.run(Gemv::<BITS, 2>(self)),
            3 => target.run(Gemv::<BITS, 3>(self)),
            _ => target.run(Gemv::<BITS, MOST_PLANES>(self)),
        }
    }
}

struct Gemv<'a, 't, const BITS: usize, const PLANES: usize>(Operands<'a, 't>);

impl<const BITS: usize, const PLANES: usize> Gemv<'_, '_, BITS, PLANES> {
    const WAITS_FOR_MEMORY: bool = BITS > 2 && PLANES < MOST_PLANES;

    /// Every Zen that has AVX-512 has VBMI too.
    const fn may_be_a_zen<S: Simd>() -> bool {
        S::LANES == BUNDLE_ROWS && S::HAS_LOOKUP128
    }

    /// How far ahead each of so many streams is asked for. A wrong choice here, or of the number of
    /// streams, costs up to a fifth of the speed.
    #[inline(always)]
    fn prefetch_bytes<S: Simd>(&self, streams: usize) -> usize {
        match self.0.core {
            // Zen 3, which has no wider vectors, needs requests far ahead.
            Core::Zen3Or4 if S::LANES < BUNDLE_ROWS => 3072,
            // Zen 4's own prefetcher does best with one stream, and with requests only just ahead.
            Core::Zen3Or4 if Self::WAITS_FOR_MEMORY => 256,
            // It does best with two streams, and with this much on its way in all.
            Core::Zen5 => 10240 / streams,
            _ => 1024,
        }
    }
}

impl<const BITS: usize, const PLANES: usize> Kernel for Gemv<'_, '_, BITS, PLANES> {
    type Output = ();
    const EXTRAS: Extras = Extras::DOT_PRODUCTS.and(Extras::BYTE_TABLES);

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // Where a vector is a whole bundle, each is a stream of its own.
        if const { Self::may_be_a_zen::<S>() && Self::WAITS_FOR_MEMORY }
            && self.0.core == Core::Zen3Or4
        {
            self.call::<S, 1>(s);
        } else if const { Self::may_be_a_zen::<S>() && BITS > 2 } && self.0.core == Core::Zen5 {
            self.call::<S, 2>(s);
        } else if const { has_room_for_gemv(S::LANES, S::REGISTERS) } {
            self.call_for(s);
        }
    }
}

impl<const BITS: usize, const PLANES: usize> WithVectors for Gemv<'_, '_, BITS, PLANES> {
    #[inline(always)]
    fn call<S: Simd, const VECTORS: usize>(self, s: S) {
        let prefetch_bytes = self.prefetch_bytes::<S>(VECTORS * S::LANES / BUNDLE_ROWS);
        let Operands { weights, inputs, tile, .. } = self.0;
        let matrix = &weights.matrix;
        let groups = matrix.geometry().steps() / GROUP_STEPS;
        for pass in Pass::<VECTORS>::all::<S>(weights.bundles(&tile.rows)) {
            prefetch_row_data(s, matrix, &pass);
            let mut sources: [&[[Line; BITS]]; VECTORS] = [&[]; VECTORS];
            for vector in 0..VECTORS {
                sources[vector] = &matrix.lines(pass.source(vector)).as_chunks().0[..groups];
            }
            let mut streams =
                Streams { sources, readers: [Reader::new(s); VECTORS], prefetch_bytes };
            let mut totals = [[s.splat(0.0); VECTORS]; PLANES];
            for chunk in 0..groups.div_ceil(CHUNK_GROUPS) {
                let chunks = &inputs.chunks(chunk).as_chunks().0[0];
                let mut sums = Sums::<S, VECTORS, PLANES>::new(s, chunks);
                for group in chunk * CHUNK_GROUPS..groups.min((chunk + 1) * CHUNK_GROUPS) {
                    let first_pair = group % CHUNK_GROUPS * GROUP_PAIRS;
                    unroll!(for pair in 0..GROUP_PAIRS {
                        sums.add_pair(
                            s,
                            chunks,
                            first_pair + pair,
                            #[inline(always)]
                            |which| streams.read(s, group, 2 * pair + which),
                        );
                    });
                }
                sums.add_to(s, chunks, &mut totals);
            }
            write_sums(s, weights, &pass, (inputs, 0), &totals, tile);
        }
    }
}

/// The lines that the vectors of a pass read, in groups.
struct Streams<'a, S: Simd, const VECTORS: usize, const BITS: usize> {
    sources: [&'a [[Line; BITS]]; VECTORS],
    readers: [Reader<S>; VECTORS],
    /// How far ahead of its reading each source is fetched.
    prefetch_bytes: usize,
}

impl<S: Simd, const VECTORS: usize, const BITS: usize> Streams<'_, S, VECTORS, BITS> {
    /// The levels of the next step, whose place in its group must be a constant. The first number
    /// of each line asks for a line further on.
    #[inline(always)]
    fn read(&mut self, s: S, group: usize, step: usize) -> [S::Int; VECTORS] {
        let line = step * BITS / 8;
        let bit = step * BITS % 8;
        if bit < BITS {
            for source in self.sources.iter().step_by(BUNDLE_ROWS / S::LANES) {
                s.prefetch(&source[group][line], self.prefetch_bytes);
            }
            // Or the compiler gathers a group's requests into one burst, which stalls the core.
            compiler_fence(Ordering::SeqCst);
        }
        let mut levels = [s.splat_u32(0); VECTORS];
        for (vector, reader) in self.readers.iter_mut().enumerate() {
            levels[vector] = reader.read(s, &self.sources[vector][group], vector, step);
        }
        levels
    }
}
