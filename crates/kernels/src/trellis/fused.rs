//! A few planes: each vector of levels is multiplied as it is read, and never stored.

use packmat_codecs::trellis::{GROUP_STEPS, Line, Reader, WithBits};
use packmat_simd::{Extras, Kernel, Simd, Target, unrolled};

use super::inputs::CHUNK_STEPS;
use super::outputs::Outputs;
use super::pass::{Pass, Sums, WithStrips};

const MOST_PLANES: usize = 4;
const CHUNK_GROUPS: usize = CHUNK_STEPS / GROUP_STEPS;
/// How far ahead of its reading each stream is fetched.
const PREFETCH_BYTES: usize = 1024;

/// With few and short registers, the other route is as fast.
const fn has_room(lanes: usize, registers: usize) -> bool {
    lanes * registers >= 128
}

pub(super) fn takes(target: Target, planes: usize) -> bool {
    planes <= MOST_PLANES && has_room(target.lanes(), target.registers())
}

pub(super) fn multiply(target: Target, outputs: Outputs<'_>) {
    struct Dispatch<'a>(Target, Outputs<'a>);

    impl WithBits for Dispatch<'_> {
        type Output = ();

        fn call<const BITS: usize>(self) {
            let Self(target, outputs) = self;
            match outputs.inputs.planes() {
                1 => target.run(Fused::<BITS, 1>(outputs)),
                2 => target.run(Fused::<BITS, 2>(outputs)),
                3 => target.run(Fused::<BITS, 3>(outputs)),
                _ => target.run(Fused::<BITS, MOST_PLANES>(outputs)),
            }
        }
    }

    outputs.matrix.geometry().codec.with_bits(Dispatch(target, outputs));
}

struct Fused<'a, const BITS: usize, const PLANES: usize>(Outputs<'a>);

impl<const BITS: usize, const PLANES: usize> Kernel for Fused<'_, BITS, PLANES> {
    type Output = ();
    const EXTRAS: Extras = Extras::DotProducts;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if const { has_room(S::LANES, S::REGISTERS) } {
            self.call_for(s);
        }
    }
}

impl<const BITS: usize, const PLANES: usize> WithStrips for Fused<'_, BITS, PLANES> {
    #[inline(always)]
    fn call<S: Simd, const STRIPS: usize>(self, s: S) {
        let Self(mut outputs) = self;
        let Outputs { matrix, inputs, .. } = outputs;
        let groups = matrix.geometry().steps() / GROUP_STEPS;
        for pass in Pass::<STRIPS>::all::<S>(outputs.tiles()) {
            outputs.prefetch(s, &pass);
            let mut sources: [&[[Line; BITS]]; STRIPS] = [&[]; STRIPS];
            for strip in 0..STRIPS {
                sources[strip] = &matrix.lines(pass.source(strip)).as_chunks().0[..groups];
            }
            let mut readers = [Reader::new(s); STRIPS];
            let mut totals = [[s.splat(0.0); STRIPS]; PLANES];
            for chunk in 0..groups.div_ceil(CHUNK_GROUPS) {
                let chunks = &inputs.chunks(chunk).as_chunks().0[0];
                let mut sums = Sums::<S, STRIPS, PLANES>::new(s, chunks);
                for group in chunk * CHUNK_GROUPS..groups.min((chunk + 1) * CHUNK_GROUPS) {
                    for strip in 0..STRIPS {
                        if Pass::<STRIPS>::row_in_tile::<S>(strip) == 0 {
                            for line in &sources[strip][group] {
                                s.prefetch(line, PREFETCH_BYTES);
                            }
                        }
                    }
                    unrolled::<GROUP_STEPS>(
                        #[inline(always)]
                        |step| {
                            let mut levels = [s.splat_u32(0); STRIPS];
                            for strip in 0..STRIPS {
                                levels[strip] =
                                    readers[strip].read(s, &sources[strip][group], strip, step);
                            }
                            sums.add_step(
                                s,
                                levels,
                                chunks,
                                group % CHUNK_GROUPS * GROUP_STEPS + step,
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
