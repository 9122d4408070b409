//! Many planes: the levels of one chunk are read into a panel in the first-level cache, and then
//! multiplied with all the planes, a few at a time.

use packmat_codecs::trellis::{GROUP_STEPS, Reader, read_steps};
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
        let chunk_lines = CHUNK_STEPS / GROUP_STEPS * geometry.codec.bits();
        let chunk_count = geometry.steps().div_ceil(CHUNK_STEPS);

        for pass in Pass::<STRIPS>::all::<S>(outputs.tiles()) {
            outputs.prefetch(s, &pass);
            totals.fill([s.splat(0.0); STRIPS]);
            let mut readers = [Reader::new(s); STRIPS];
            for chunk in 0..chunk_count {
                let panel = &mut panel[..CHUNK_STEPS.min(geometry.steps() - chunk * CHUNK_STEPS)];
                for (strip, reader) in readers.iter_mut().enumerate() {
                    let lines = &matrix.lines(pass.source(strip))[chunk * chunk_lines..];
                    read_steps(s, geometry.codec, reader, lines, strip, panel);
                }
                let chunks = inputs.chunks(chunk);
                let mut done = 0;
                while done < chunks.len() {
                    let first = done;
                    done += multiply_some(s, panel, &chunks[first..], &mut totals[first..]);
                    // At once, so that the stores go out while the next planes are multiplied.
                    if chunk + 1 == chunk_count {
                        let planes = inputs.planes_per_input();
                        outputs.write(s, &pass, totals, first / planes..done / planes);
                    }
                }
            }
        }
    }
}

/// Multiplies as many planes as have room in the registers, and tells how many.
#[inline(always)]
fn multiply_some<S: Simd, const STRIPS: usize>(
    s: S,
    panel: &[[S::Int; STRIPS]],
    chunks: &[Chunk],
    totals: &mut [[S::F32; STRIPS]],
) -> usize {
    const fn fit<S: Simd, const STRIPS: usize>(planes: usize) -> bool {
        let for_products = if S::PAIRS_BYTES { 2 } else { 0 };
        (planes + 1) * STRIPS + 1 + for_products <= S::REGISTERS
    }
    if const { fit::<S, STRIPS>(6) } && chunks.len() >= 6 && chunks.len() != 8 {
        multiply_planes::<S, STRIPS, 6>(s, panel, chunks, totals)
    } else if const { fit::<S, STRIPS>(4) } && chunks.len() >= 4 {
        multiply_planes::<S, STRIPS, 4>(s, panel, chunks, totals)
    } else if const { fit::<S, STRIPS>(2) } && chunks.len() >= 2 {
        multiply_planes::<S, STRIPS, 2>(s, panel, chunks, totals)
    } else {
        multiply_planes::<S, STRIPS, 1>(s, panel, chunks, totals)
    }
}

#[inline(always)]
fn multiply_planes<S: Simd, const STRIPS: usize, const PLANES: usize>(
    s: S,
    panel: &[[S::Int; STRIPS]],
    chunks: &[Chunk],
    totals: &mut [[S::F32; STRIPS]],
) -> usize {
    let chunks = &chunks.as_chunks().0[0];
    let mut sums = Sums::<S, STRIPS, PLANES>::new(s, chunks);
    for (step, &levels) in (0..CHUNK_STEPS).zip(panel) {
        sums.add_step(s, levels, chunks, step);
    }
    sums.add_to(s, chunks, &mut totals.as_chunks_mut().0[0]);
    PLANES
}
