//! The microkernel, and the rows that it takes at once.
//!
//! A *pass* takes several vectors of rows, so that they share each broadcast input and hide each other's
//! latencies: up to four bundles of 16 interleaved rows with 16 lanes, and one with fewer.

use std::ops::Range;

use packmat_codecs::trellis::BUNDLE_ROWS;
use packmat_simd::{Simd, unroll};

use super::inputs::Chunk;
use crate::families::byte_matrices;

/// The most rows in a pass.
pub(super) const fn pass_rows(lanes: usize) -> usize {
    if lanes == BUNDLE_ROWS { 4 * BUNDLE_ROWS } else { BUNDLE_ROWS }
}

/// Work that is compiled for the number of vectors in a pass.
pub(super) trait WithVectors {
    fn call<S: Simd, const VECTORS: usize>(self, s: S);

    #[inline(always)]
    fn call_for<S: Simd>(self, s: S)
    where
        Self: Sized,
    {
        if const { S::LANES == 1 } {
            self.call::<S, 16>(s)
        } else if const { S::LANES == 8 } {
            self.call::<S, 2>(s)
        } else {
            self.call::<S, 4>(s)
        }
    }
}

/// The bundle of each vector, unless there was none left for it.
#[derive(Clone, Copy)]
pub(super) struct Pass<const VECTORS: usize> {
    bundles: [usize; VECTORS],
    end: usize,
    /// From each bundle to the one that takes its place in the next pass.
    step: usize,
}

impl<const VECTORS: usize> Pass<VECTORS> {
    /// The passes over some bundles. Each of a pass's bundles comes from its own part of them, and is
    /// followed in memory by the next pass's. Such long streams are the fastest to read.
    #[inline(always)]
    pub(super) fn all<S: Simd>(bundles: Range<usize>) -> impl Iterator<Item = Self> {
        let count = bundles.len().div_ceil(VECTORS * S::LANES / BUNDLE_ROWS);
        (0..count).map(move |pass| Self {
            bundles: std::array::from_fn(|vector| {
                bundles.start + vector * S::LANES / BUNDLE_ROWS * count + pass
            }),
            end: bundles.end,
            // After the last pass come as many bundles again.
            step: if pass + 1 < count { 1 } else { bundles.len() - pass },
        })
    }

    /// The bundle that a vector reads. A vector without one reads another, whose sums are dropped.
    #[inline(always)]
    pub(super) fn source(&self, vector: usize) -> usize {
        self.bundles[vector].min(self.end - 1)
    }

    /// The bundle that a vector will probably read next. It need not exist.
    #[inline(always)]
    pub(super) fn next_source(&self, vector: usize) -> usize {
        self.bundles[vector] + self.step
    }

    #[inline(always)]
    pub(super) fn bundle(&self, vector: usize) -> Option<usize> {
        (self.bundles[vector] < self.end).then_some(self.bundles[vector])
    }
}

/// The integer sums of one chunk.
pub(super) struct Sums<S: Simd, const VECTORS: usize, const PLANES: usize>(
    [[S::Int; VECTORS]; PLANES],
);

impl<S: Simd, const VECTORS: usize, const PLANES: usize> Sums<S, VECTORS, PLANES> {
    #[inline(always)]
    pub(super) fn new(s: S, chunks: &[Chunk; PLANES]) -> Self {
        let mut sums = [[s.splat_u32(0); VECTORS]; PLANES];
        for plane in 0..PLANES {
            sums[plane] = [s.splat_u32(chunks[plane].first_sum as u32); VECTORS];
        }
        if const { byte_matrices::takes::<S>(PLANES) } {
            byte_matrices::interleave(s, &mut sums);
        }
        Self(sums)
    }

    /// Adds the steps `2 * pair` and `2 * pair + 1`, whose levels are `read(0)` and `read(1)`.
    #[inline(always)]
    pub(super) fn add_pair(
        &mut self,
        s: S,
        chunks: &[Chunk; PLANES],
        pair: usize,
        mut read: impl FnMut(usize) -> [S::Int; VECTORS],
    ) {
        if const { byte_matrices::takes::<S>(PLANES) } {
            byte_matrices::add_two_words(
                s,
                [read(0), read(1)],
                #[inline(always)]
                |plane| chunks[plane].words.as_chunks().0[pair],
                &mut self.0,
            );
        } else if const { S::PAIRS_BYTES } {
            self.add_together(s, [read(0), read(1)], chunks, 2 * pair);
        } else {
            // One at a time takes fewer registers.
            self.add_step(s, read(0), chunks, 2 * pair);
            self.add_step(s, read(1), chunks, 2 * pair + 1);
        }
    }

    #[inline(always)]
    fn add_together(
        &mut self,
        s: S,
        [first, second]: [[S::Int; VECTORS]; 2],
        chunks: &[Chunk; PLANES],
        step: usize,
    ) {
        unroll!(for plane in 0..PLANES {
            let words = &chunks[plane].words;
            let inputs = [s.splat_u32(words[step]), s.splat_u32(words[step + 1])];
            for (vector, sum) in self.0[plane].iter_mut().enumerate() {
                *sum = s.dot_i8_twice([first[vector], second[vector]], inputs, *sum);
            }
        });
    }

    #[inline(always)]
    fn add_step(&mut self, s: S, levels: [S::Int; VECTORS], chunks: &[Chunk; PLANES], step: usize) {
        unroll!(for plane in 0..PLANES {
            let inputs = s.splat_u32(chunks[plane].words[step]);
            for vector in 0..VECTORS {
                self.0[plane][vector] = s.dot_i8(levels[vector], inputs, self.0[plane][vector]);
            }
        });
    }

    #[inline(always)]
    pub(super) fn add_to(
        mut self,
        s: S,
        chunks: &[Chunk; PLANES],
        totals: &mut [[S::F32; VECTORS]; PLANES],
    ) {
        if const { byte_matrices::takes::<S>(PLANES) } {
            byte_matrices::interleave(s, &mut self.0);
        }
        unroll!(for plane in 0..PLANES {
            let unit = s.splat(chunks[plane].step);
            for vector in 0..VECTORS {
                let sum = s.i32_to_f32(self.0[plane][vector]);
                totals[plane][vector] = s.mul_add(sum, unit, totals[plane][vector]);
            }
        });
    }
}
