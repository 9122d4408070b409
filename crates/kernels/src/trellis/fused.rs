//! A few planes: each vector of levels is multiplied as it is read, and never stored.

use std::sync::atomic::{Ordering, compiler_fence};

use packmat_codecs::trellis::{GROUP_STEPS, Line, Reader, TILE_ROWS, WithBits};
use packmat_simd::{Core, Extras, Kernel, Simd, Target, unrolled};

use super::inputs::CHUNK_STEPS;
use super::outputs::Outputs;
use super::pass::{Pass, Sums, WithStrips};
use crate::planes::has_room_to_fuse;

const MOST_FUSED_PLANES: usize = 4;
const GROUP_PAIRS: usize = GROUP_STEPS / 2;
const CHUNK_GROUPS: usize = CHUNK_STEPS / GROUP_STEPS;

pub(super) fn takes(target: Target, planes: usize) -> bool {
    planes <= MOST_FUSED_PLANES && has_room_to_fuse(target.lanes(), target.registers())
}

pub(super) fn multiply(target: Target, core: Core, outputs: Outputs<'_>) {
    struct Dispatch<'a>(Target, Core, Outputs<'a>);

    impl WithBits for Dispatch<'_> {
        type Output = ();

        fn call<const BITS: usize>(self) {
            let Self(target, core, outputs) = self;
            match outputs.inputs.planes() {
                1 => target.run(Fused::<BITS, 1> { core, outputs }),
                2 => target.run(Fused::<BITS, 2> { core, outputs }),
                3 => target.run(Fused::<BITS, 3> { core, outputs }),
                _ => target.run(Fused::<BITS, MOST_FUSED_PLANES> { core, outputs }),
            }
        }
    }

    outputs.matrix.geometry().codec.with_bits(Dispatch(target, core, outputs));
}

struct Fused<'a, const BITS: usize, const PLANES: usize> {
    core: Core,
    outputs: Outputs<'a>,
}

impl<const BITS: usize, const PLANES: usize> Fused<'_, BITS, PLANES> {
    const WAITS_FOR_MEMORY: bool = BITS > 2 && PLANES < MOST_FUSED_PLANES;

    /// How far ahead each of so many streams is asked for. A wrong choice here, or of the number of
    /// streams, costs up to a fifth of the speed.
    #[inline(always)]
    fn prefetch_bytes<S: Simd>(&self, streams: usize) -> usize {
        match self.core {
            // Zen 3, which has no wider vectors, needs requests far ahead.
            Core::Zen3Or4 if S::LANES < TILE_ROWS => 3072,
            // Zen 4's own prefetcher does best with one stream, and with requests only just ahead.
            Core::Zen3Or4 if Self::WAITS_FOR_MEMORY => 256,
            // It does best with two streams, and with this much on its way in all.
            Core::Zen5 => 10240 / streams,
            _ => 1024,
        }
    }
}

impl<const BITS: usize, const PLANES: usize> Kernel for Fused<'_, BITS, PLANES> {
    type Output = ();
    const EXTRAS: Extras = Extras::DotProducts;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // Where a strip is a whole tile, each is a stream of its own.
        if const { S::LANES == TILE_ROWS && Self::WAITS_FOR_MEMORY } && self.core == Core::Zen3Or4 {
            self.call::<S, 1>(s);
        } else if const { S::LANES == TILE_ROWS && BITS > 2 } && self.core == Core::Zen5 {
            self.call::<S, 2>(s);
        } else if const { has_room_to_fuse(S::LANES, S::REGISTERS) } {
            self.call_for(s);
        }
    }
}

impl<const BITS: usize, const PLANES: usize> WithStrips for Fused<'_, BITS, PLANES> {
    #[inline(always)]
    fn call<S: Simd, const STRIPS: usize>(self, s: S) {
        let prefetch_bytes = self.prefetch_bytes::<S>(STRIPS * S::LANES / TILE_ROWS);
        let mut outputs = self.outputs;
        let Outputs { matrix, inputs, .. } = outputs;
        let groups = matrix.geometry().steps() / GROUP_STEPS;
        for pass in Pass::<STRIPS>::all::<S>(outputs.tiles()) {
            outputs.prefetch(s, &pass);
            let mut sources: [&[[Line; BITS]]; STRIPS] = [&[]; STRIPS];
            for strip in 0..STRIPS {
                sources[strip] = &matrix.lines(pass.source(strip)).as_chunks().0[..groups];
            }
            let mut streams =
                Streams { sources, readers: [Reader::new(s); STRIPS], prefetch_bytes };
            let mut totals = [[s.splat(0.0); STRIPS]; PLANES];
            for chunk in 0..groups.div_ceil(CHUNK_GROUPS) {
                let chunks = &inputs.chunks(chunk).as_chunks().0[0];
                let mut sums = Sums::<S, STRIPS, PLANES>::new(s, chunks);
                for group in chunk * CHUNK_GROUPS..groups.min((chunk + 1) * CHUNK_GROUPS) {
                    let first_pair = group % CHUNK_GROUPS * GROUP_PAIRS;
                    unrolled::<GROUP_PAIRS>(
                        #[inline(always)]
                        |pair| {
                            sums.add_pair(
                                s,
                                chunks,
                                first_pair + pair,
                                #[inline(always)]
                                |which| streams.read(s, group, 2 * pair + which),
                            );
                        },
                    );
                }
                sums.add_to(s, chunks, &mut totals);
            }
            outputs.write(s, &pass, &totals, 0..PLANES / inputs.planes_per_input());
        }
    }
}

/// The lines that the strips of a pass read, in groups.
struct Streams<'a, S: Simd, const STRIPS: usize, const BITS: usize> {
    sources: [&'a [[Line; BITS]]; STRIPS],
    readers: [Reader<S>; STRIPS],
    /// How far ahead of its reading each source is fetched.
    prefetch_bytes: usize,
}

impl<S: Simd, const STRIPS: usize, const BITS: usize> Streams<'_, S, STRIPS, BITS> {
    /// The levels of the next step, whose place in its group must be a constant. The first number
    /// of each line asks for a line further on.
    #[inline(always)]
    fn read(&mut self, s: S, group: usize, step: usize) -> [S::Int; STRIPS] {
        let line = step * BITS / 8;
        let bit = step * BITS % 8;
        if bit < BITS {
            for source in self.sources.iter().step_by(TILE_ROWS / S::LANES) {
                s.prefetch(&source[group][line], self.prefetch_bytes);
            }
            // Or the compiler gathers a group's requests into one burst, which stalls the core.
            compiler_fence(Ordering::SeqCst);
        }
        let mut levels = [s.splat_u32(0); STRIPS];
        for (strip, reader) in self.readers.iter_mut().enumerate() {
            levels[strip] = reader.read(s, &self.sources[strip][group], strip, step);
        }
        levels
    }
}
