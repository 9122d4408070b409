//! Many planes: the levels of one chunk are read into a panel in the first-level cache, and then
//! multiplied with all the planes, a few at a time.

use packmat_codecs::trellis::{GROUP_STEPS, LINE_BYTES, Line, Reader, TILE_ROWS, read_steps};
use packmat_simd::{Extras, Kernel, Simd, Target};

use super::inputs::{CHUNK_STEPS, Chunk};
use super::outputs::Outputs;
use super::pass::{Pass, Sums, WithStrips};
use crate::scratch::with_scratch;

/// The rows of a pass, at most.
const MOST_ROWS: usize = 64;

pub(super) fn multiply(target: Target, outputs: Outputs<'_>) {
    with_scratch((CHUNK_STEPS + outputs.inputs.planes()) * MOST_ROWS, |scratch| {
        let (panel, totals) = scratch.split_at_mut(CHUNK_STEPS * MOST_ROWS);
        target.run(Blocked { outputs, panel, totals });
    });
}

struct Blocked<'a> {
    outputs: Outputs<'a>,
    panel: &'a mut [f32],
    totals: &'a mut [f32],
}

impl Kernel for Blocked<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::DotProducts;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        self.call_for(s);
    }
}

impl WithStrips for Blocked<'_> {
    #[inline(always)]
    fn call<S: Simd, const STRIPS: usize>(self, s: S) {
        let Self { mut outputs, panel, totals } = self;
        let Outputs { matrix, inputs, .. } = outputs;
        let geometry = matrix.geometry();
        let panel: &mut [[S::Int; STRIPS]] = bytemuck::cast_slice_mut(panel).as_chunks_mut().0;
        let totals: &mut [[S::F32; STRIPS]] =
            &mut bytemuck::cast_slice_mut(totals).as_chunks_mut().0[..inputs.planes()];
        let step_bytes = LINE_BYTES / GROUP_STEPS * geometry.codec.bits();
        let chunk_lines = CHUNK_STEPS * step_bytes / LINE_BYTES;
        let chunk_count = geometry.steps().div_ceil(CHUNK_STEPS);

        for pass in Pass::<STRIPS>::all::<S>(outputs.tiles()) {
            outputs.prefetch(s, &pass);
            totals.fill([s.splat(0.0); STRIPS]);
            let mut readers = [Reader::new(s); STRIPS];
            for chunk in 0..chunk_count {
                let levels = &mut panel[..CHUNK_STEPS.min(geometry.steps() - chunk * CHUNK_STEPS)];
                let mut sources: [&[Line]; STRIPS] = [&[]; STRIPS];
                for (strip, reader) in readers.iter_mut().enumerate() {
                    sources[strip] = &matrix.lines(pass.source(strip))[chunk * chunk_lines..];
                    read_steps(s, geometry.codec, reader, sources[strip], strip, levels);
                }
                let mut panel = Panel { levels, sources, step_bytes, turn: 0 };
                let chunks = inputs.chunks(chunk);
                let mut done = 0;
                while done < chunks.len() {
                    let first = done;
                    done += panel.multiply_some(s, &chunks[first..], &mut totals[first..]);
                    // At once, so that the stores go out while the next planes are multiplied.
                    if chunk + 1 == chunk_count {
                        let start = first / inputs.planes_per_input();
                        let written = done / inputs.planes_per_input();
                        outputs.write(s, &pass, totals, start..written);
                        outputs.prefetch_results(s, &pass, written..2 * written - start);
                    }
                }
            }
        }
    }
}

/// The levels of one chunk.
struct Panel<'a, S: Simd, const STRIPS: usize> {
    levels: &'a [[S::Int; STRIPS]],
    /// The lines that they came from. Those of the next panel follow, and are fetched meanwhile.
    sources: [&'a [Line]; STRIPS],
    step_bytes: usize,
    /// The strip whose source is fetched next.
    turn: usize,
}

impl<S: Simd, const STRIPS: usize> Panel<'_, S, STRIPS> {
    /// Multiplies as many planes as have room in the registers, and tells how many.
    #[inline(always)]
    fn multiply_some(&mut self, s: S, chunks: &[Chunk], totals: &mut [[S::F32; STRIPS]]) -> usize {
        // Eight go faster as twice four than as six and two. And it takes two turns to fetch the
        // whole of the next panel.
        let prefers_four = chunks.len() == 8 || chunks.len() == 6 && self.turn == 0;
        if const { Self::has_room_for(6) } && chunks.len() >= 6 && !prefers_four {
            self.multiply::<6>(s, chunks, totals)
        } else if const { Self::has_room_for(4) } && chunks.len() >= 4 {
            self.multiply::<4>(s, chunks, totals)
        } else if const { Self::has_room_for(2) } && chunks.len() >= 2 {
            self.multiply::<2>(s, chunks, totals)
        } else {
            self.multiply::<1>(s, chunks, totals)
        }
    }

    const fn has_room_for(planes: usize) -> bool {
        // Two steps at a time need two of each operand, and two for their products.
        let for_operands = if S::PAIRS_BYTES { 2 * STRIPS + 4 } else { STRIPS + 1 };
        planes * STRIPS + for_operands <= S::REGISTERS
    }

    #[inline(always)]
    fn multiply<const PLANES: usize>(
        &mut self,
        s: S,
        chunks: &[Chunk],
        totals: &mut [[S::F32; STRIPS]],
    ) -> usize {
        let fetched =
            [self.turn, self.turn + 1].map(|strip| self.sources[strip % STRIPS].as_flattened());
        self.turn += fetched.len();
        let chunks = &chunks.as_chunks().0[0];
        let mut sums = Sums::<S, STRIPS, PLANES>::new(s, chunks);
        for (pair, levels) in (0..CHUNK_STEPS / 2).zip(self.levels.as_chunks::<2>().0) {
            sums.add_pair(
                s,
                chunks,
                pair,
                #[inline(always)]
                |which| {
                    let ahead = self.levels.len() + 2 * pair + which;
                    for source in fetched.iter().take(STRIPS * S::LANES / TILE_ROWS) {
                        s.prefetch_far(source, ahead * self.step_bytes);
                    }
                    levels[which]
                },
            );
        }
        sums.add_to(s, chunks, &mut totals.as_chunks_mut().0[0]);
        PLANES
    }
}
