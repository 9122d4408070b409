//! The GEMM, for many planes: the levels of one chunk are read into a panel in the first-level cache, and
//! then multiplied with all the planes, a few at a time.

use std::ops::Range;

use packmat_codecs::trellis::{BUNDLE_ROWS, GROUP_STEPS, LINE_BYTES, Line, Reader, read_steps};
use packmat_simd::{Extras, Kernel, Simd};

use super::inputs::{CHUNK_STEPS, Chunk};
use super::microkernel::{Pass, Sums, WithVectors};
use super::totals::{prefetch_row_data, write_sums};
use super::{PANEL_PLANES, TrellisRows};
use crate::families::tile::in_wide_tiles;
use crate::families::{Epilogue, InputPanel, Plan, Tile};
use crate::scratch::with_scratch;

pub(super) fn multiply(
    weights: &TrellisRows<'_>,
    plan: &Plan,
    inputs: &[InputPanel],
    rows: Range<usize>,
    epilogue: Epilogue<'_>,
) {
    let planes = plan.batch * plan.precision.planes();
    with_scratch((CHUNK_STEPS + planes) * plan.row_multiple, |scratch| {
        let (panel, totals) = scratch.split_at_mut(CHUNK_STEPS * plan.row_multiple);
        in_wide_tiles(plan, rows, epilogue, &mut |tile| {
            plan.target.run(Gemm { weights, inputs, panel, totals, tile })
        });
    });
}

struct Gemm<'a, 't> {
    weights: &'a TrellisRows<'a>,
    inputs: &'a [InputPanel],
    panel: &'a mut [f32],
    totals: &'a mut [f32],
    tile: &'a mut Tile<'t>,
}

impl Kernel for Gemm<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::BYTE_MATRICES.and(Extras::BYTE_TABLES);

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        self.call_for(s);
    }
}

impl WithVectors for Gemm<'_, '_> {
    #[inline(always)]
    fn call<S: Simd, const VECTORS: usize>(self, s: S) {
        let Self { weights, inputs, panel, totals, tile } = self;
        let matrix = &weights.matrix;
        let geometry = matrix.geometry();
        let panel: &mut [[S::Int; VECTORS]] = bytemuck::cast_slice_mut(panel).as_chunks_mut().0;
        let totals: &mut [[S::F32; VECTORS]] = bytemuck::cast_slice_mut(totals).as_chunks_mut().0;
        let step_bytes = LINE_BYTES / GROUP_STEPS * geometry.codec.bits();
        let chunk_lines = CHUNK_STEPS * step_bytes / LINE_BYTES;
        let chunk_count = geometry.steps().div_ceil(CHUNK_STEPS);

        for pass in Pass::<VECTORS>::all::<S>(weights.bundles(&tile.rows)) {
            prefetch_row_data(s, matrix, &pass);
            totals.fill([s.splat(0.0); VECTORS]);
            let mut readers = [Reader::new(s); VECTORS];
            for chunk in 0..chunk_count {
                let levels = &mut panel[..CHUNK_STEPS.min(geometry.steps() - chunk * CHUNK_STEPS)];
                let mut upcoming: [&[Line]; VECTORS] = [&[]; VECTORS];
                for (vector, reader) in readers.iter_mut().enumerate() {
                    let lines = &matrix.lines(pass.source(vector))[chunk * chunk_lines..];
                    read_steps(s, geometry.codec, reader, lines, vector, levels);
                    upcoming[vector] = if chunk + 1 < chunk_count {
                        &lines[chunk_lines..]
                    } else {
                        matrix.lines(pass.next_source(vector).min(geometry.bundles() - 1))
                    };
                }
                let mut panel = Panel { levels, upcoming, step_bytes, next_fetched: 0 };
                for (inputs, totals) in inputs.iter().zip(totals.chunks_mut(PANEL_PLANES)) {
                    panel.multiply_all(s, inputs.trellis.chunks(chunk), totals);
                }
            }
            let mut first_input = 0;
            for (inputs, totals) in inputs.iter().zip(totals.chunks(PANEL_PLANES)) {
                write_sums(s, weights, &pass, (&inputs.trellis, first_input), totals, tile);
                first_input += inputs.trellis.batch();
            }
        }
    }
}

/// The levels of one chunk.
struct Panel<'a, S: Simd, const VECTORS: usize> {
    levels: &'a [[S::Int; VECTORS]],
    /// The lines of the next panel, which are fetched meanwhile.
    upcoming: [&'a [Line]; VECTORS],
    step_bytes: usize,
    /// The vector whose lines are fetched next.
    next_fetched: usize,
}

impl<S: Simd, const VECTORS: usize> Panel<'_, S, VECTORS> {
    #[inline(always)]
    fn multiply_all(&mut self, s: S, chunks: &[Chunk], totals: &mut [[S::F32; VECTORS]]) {
        let mut done = 0;
        while done < chunks.len() {
            done += self.multiply_some(s, &chunks[done..], &mut totals[done..]);
        }
    }

    /// Multiplies as many planes as have room in the registers, and tells how many.
    #[inline(always)]
    fn multiply_some(&mut self, s: S, chunks: &[Chunk], totals: &mut [[S::F32; VECTORS]]) -> usize {
        // Eight go faster as twice four than as six and two. And it takes two tiles to fetch the
        // whole of the next panel.
        let prefers_four = chunks.len() == 8 || chunks.len() == 6 && self.next_fetched == 0;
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
        let for_operands =
            if S::PAIRS_BYTES || S::HAS_BYTE_MATRICES { 2 * VECTORS + 4 } else { VECTORS + 1 };
        planes * VECTORS + for_operands <= S::REGISTERS
    }

    #[inline(always)]
    fn multiply<const PLANES: usize>(
        &mut self,
        s: S,
        chunks: &[Chunk],
        totals: &mut [[S::F32; VECTORS]],
    ) -> usize {
        let fetched = [self.next_fetched, self.next_fetched + 1]
            .map(|vector| self.upcoming[vector % VECTORS].as_flattened());
        self.next_fetched += fetched.len();
        let chunks = &chunks.as_chunks().0[0];
        let mut sums = Sums::<S, VECTORS, PLANES>::new(s, chunks);
        for (pair, levels) in (0..CHUNK_STEPS / 2).zip(self.levels.as_chunks::<2>().0) {
            sums.add_pair(
                s,
                chunks,
                pair,
                #[inline(always)]
                |which| {
                    let ahead = 2 * pair + which;
                    for source in fetched.iter().take(VECTORS * S::LANES / BUNDLE_ROWS) {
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
