//! The tiles that are multiplied at once, and their sums in registers.
//!
//! A *strip* is the rows of a tile that one vector holds. A pass takes several strips, so that they
//! share each broadcast input and hide each other's latencies: up to four tiles with 16 lanes, and
//! all the strips of one tile with fewer.

use std::ops::Range;

use packmat_codecs::trellis::TILE_ROWS;
use packmat_simd::{Simd, unrolled};

use super::inputs::Chunk;

/// Work that is compiled for the number of strips in a pass.
pub(super) trait WithStrips {
    fn call<S: Simd, const STRIPS: usize>(self, s: S);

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

/// The tile of each strip, unless there was none left for it.
#[derive(Clone, Copy)]
pub(super) struct Pass<const STRIPS: usize> {
    tiles: [usize; STRIPS],
    end: usize,
}

impl<const STRIPS: usize> Pass<STRIPS> {
    /// The passes over some tiles. Each of a pass's tiles comes from its own part of them, and is
    /// followed in memory by the next pass's. Such long streams are the fastest to read.
    #[inline(always)]
    pub(super) fn all<S: Simd>(tiles: Range<usize>) -> impl Iterator<Item = Self> {
        let count = tiles.len().div_ceil(STRIPS * S::LANES / TILE_ROWS);
        (0..count).map(move |pass| Self {
            tiles: std::array::from_fn(|strip| {
                tiles.start + strip * S::LANES / TILE_ROWS * count + pass
            }),
            end: tiles.end,
        })
    }

    /// The tile that a strip reads. A strip without one reads another, whose sums are dropped.
    #[inline(always)]
    pub(super) fn source(&self, strip: usize) -> usize {
        self.tiles[strip].min(self.end - 1)
    }

    #[inline(always)]
    pub(super) fn tile(&self, strip: usize) -> Option<usize> {
        (self.tiles[strip] < self.end).then_some(self.tiles[strip])
    }
}

/// The integer sums of one chunk.
pub(super) struct Sums<S: Simd, const STRIPS: usize, const PLANES: usize>(
    [[S::Int; STRIPS]; PLANES],
);

impl<S: Simd, const STRIPS: usize, const PLANES: usize> Sums<S, STRIPS, PLANES> {
    #[inline(always)]
    pub(super) fn new(s: S, chunks: &[Chunk; PLANES]) -> Self {
        let mut sums = [[s.splat_u32(0); STRIPS]; PLANES];
        for plane in 0..PLANES {
            sums[plane] = [s.splat_u32(chunks[plane].first_sum as u32); STRIPS];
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
        mut read: impl FnMut(usize) -> [S::Int; STRIPS],
    ) {
        if const { S::PAIRS_BYTES } {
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
        [first, second]: [[S::Int; STRIPS]; 2],
        chunks: &[Chunk; PLANES],
        step: usize,
    ) {
        unrolled::<PLANES>(
            #[inline(always)]
            |plane| {
                let words = &chunks[plane].words;
                let inputs = [s.splat_u32(words[step]), s.splat_u32(words[step + 1])];
                for (strip, sum) in self.0[plane].iter_mut().enumerate() {
                    *sum = s.dot_i8_twice([first[strip], second[strip]], inputs, *sum);
                }
            },
        );
    }

    #[inline(always)]
    fn add_step(&mut self, s: S, levels: [S::Int; STRIPS], chunks: &[Chunk; PLANES], step: usize) {
        unrolled::<PLANES>(
            #[inline(always)]
            |plane| {
                let inputs = s.splat_u32(chunks[plane].words[step]);
                for strip in 0..STRIPS {
                    self.0[plane][strip] = s.dot_i8(levels[strip], inputs, self.0[plane][strip]);
                }
            },
        );
    }

    #[inline(always)]
    pub(super) fn add_to(
        self,
        s: S,
        chunks: &[Chunk; PLANES],
        totals: &mut [[S::F32; STRIPS]; PLANES],
    ) {
        unrolled::<PLANES>(
            #[inline(always)]
            |plane| {
                let unit = s.splat(chunks[plane].step);
                for strip in 0..STRIPS {
                    let sum = s.i32_to_f32(self.0[plane][strip]);
                    totals[plane][strip] = s.mul_add(sum, unit, totals[plane][strip]);
                }
            },
        );
    }
}
