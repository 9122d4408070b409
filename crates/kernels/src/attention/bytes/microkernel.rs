//! The two products of bytes.
//!
//! Both keep a tile of sums in registers. For each term, the words of the tile's rows are broadcast, and meet
//! the vectors of one line: the keys' words for some tokens, or the values' words for some channels.

use packmat_simd::{Extras, Kernel, Simd, unroll};

use super::rounding::{KEY_BIAS, RoundedColumns, RoundedValues};
use super::shares::FRACTION;
use super::{Shares, WORD_BYTES};
use crate::attention::block::Scores;
use crate::attention::cache::PAGE_TOKENS;
use crate::attention::step::Step;
use crate::small_product::COLUMN_MULTIPLE;

const TILE_ROWS: usize = 6;

/// The first row of each tile. The last tile may have rows that the block does not use.
#[inline(always)]
fn tiles(step: &Step<'_>) -> impl Iterator<Item = usize> + use<> {
    (0..step.block.rows.len()).step_by(TILE_ROWS)
}

pub(super) struct Score<'a> {
    pub(super) step: &'a Step<'a>,
    pub(super) keys: &'a RoundedColumns<PAGE_TOKENS>,
    /// One for each token.
    pub(super) addends: &'a [f32; PAGE_TOKENS],
    pub(super) scores: &'a mut Scores,
}

impl Kernel for Score<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::DOT_PRODUCTS;

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        if const { S::REGISTERS >= 32 } {
            self.in_tiles::<S, 4>(s)
        } else {
            self.in_tiles::<S, 2>(s)
        }
    }
}

impl Score<'_> {
    #[inline(always)]
    fn in_tiles<S: Simd, const WIDE: usize>(&mut self, s: S) {
        let (queries, keys) = (&self.step.block.rounded, self.keys);
        let width = WIDE * S::LANES;
        let places = &self.step.places;
        for row in tiles(self.step) {
            for column in (places.start / width * width..places.end).step_by(width) {
                let mut sums = [[s.splat_u32(0); WIDE]; TILE_ROWS];
                for r in 0..TILE_ROWS {
                    let excess = queries.sums[row + r].wrapping_mul(S::BYTE_BIAS.into());
                    sums[r] = [s.splat_u32(excess.wrapping_neg().cast_unsigned()); WIDE];
                }
                for (query_line, key_line) in queries.lines().iter().zip(keys.lines()) {
                    let query_words = &query_line[row..][..TILE_ROWS];
                    let key_words = &key_line[column..][..width];
                    let mut vectors = [s.splat_u32(0); WIDE];
                    for v in 0..WIDE {
                        vectors[v] = s.xor(
                            s.load_int(&key_words[v * S::LANES..]),
                            s.splat_u8(KEY_BIAS ^ S::BYTE_BIAS),
                        );
                    }
                    unroll!(for r in 0..TILE_ROWS {
                        for v in 0..WIDE {
                            sums[r][v] =
                                s.dot_i8(vectors[v], s.splat_u32(query_words[r]), sums[r][v]);
                        }
                    });
                }
                let [mut key_steps, mut addends] = [[s.splat(0.0); WIDE]; 2];
                for v in 0..WIDE {
                    key_steps[v] = s.load(&keys.steps[column + v * S::LANES..]);
                    addends[v] = s.load(&self.addends[column + v * S::LANES..]);
                }
                let query_steps: &[f32; TILE_ROWS] = rows_from(&queries.steps, row);
                let scores = &mut self.scores.0[row..][..TILE_ROWS];
                unroll!(for r in 0..TILE_ROWS {
                    let (query_step, scores) =
                        (s.splat(query_steps[r]), &mut scores[r][column..][..width]);
                    for v in 0..WIDE {
                        let score = s.mul(s.i32_to_f32(sums[r][v]), query_step);
                        s.store(
                            s.mul_add(score, key_steps[v], addends[v]),
                            &mut scores[v * S::LANES..],
                        );
                    }
                });
            }
        }
    }
}

pub(super) struct Gather<'a, 's> {
    pub(super) step: &'a mut Step<'s>,
    pub(super) values: &'a RoundedValues,
    pub(super) shares: &'a Shares,
}

impl Kernel for Gather<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::DOT_PRODUCTS;

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let Shares { bytes, fractions, steps, fadings, .. } = self.shares;
        for row in tiles(self.step) {
            let tile = Tile::<TILE_ROWS> {
                row,
                bytes: rows_from(bytes, row),
                steps: rows_from(steps, row),
                fadings: rows_from(fadings, row),
            };
            if const { S::REGISTERS >= 32 } {
                self.add::<S, TILE_ROWS, 4>(s, tile)
            } else {
                self.add::<S, TILE_ROWS, 2>(s, tile)
            }
        }
        for row in self.shares.refined() {
            let tile = Tile {
                row,
                bytes: rows_from(fractions, row),
                steps: &[steps[row] * FRACTION],
                fadings: &[1.0],
            };
            self.add::<S, 1, 4>(s, tile);
        }
    }
}

#[inline(always)]
fn rows_from<T, const ROWS: usize>(all: &[T], row: usize) -> &[T; ROWS] {
    all[row..].first_chunk().expect("a block is whole tiles")
}

/// The [`Shares`] of some rows, from `row` on.
#[derive(Clone, Copy)]
struct Tile<'a, const ROWS: usize> {
    row: usize,
    bytes: &'a [[u8; PAGE_TOKENS]; ROWS],
    steps: &'a [f32; ROWS],
    fadings: &'a [f32; ROWS],
}

impl Gather<'_, '_> {
    #[inline(always)]
    fn add<S: Simd, const ROWS: usize, const WIDE: usize>(&mut self, s: S, tile: Tile<'_, ROWS>) {
        let len = self.step.operands.padded_value_len();
        let mut column = 0;
        while column + WIDE * S::LANES <= len {
            self.in_registers::<S, ROWS, WIDE>(s, tile, column);
            column += WIDE * S::LANES;
        }
        if const { WIDE * S::LANES > COLUMN_MULTIPLE } && column < len {
            self.in_registers::<S, ROWS, 2>(s, tile, column);
        }
    }

    #[inline(always)]
    fn in_registers<S: Simd, const ROWS: usize, const WIDE: usize>(
        &mut self,
        s: S,
        tile: Tile<'_, ROWS>,
        column: usize,
    ) {
        let Self { step, values, .. } = self;
        let len = step.operands.padded_value_len();
        let width = WIDE * S::LANES;
        let all_values = values.lines();
        let mut sums = [[s.splat_u32(0); WIDE]; ROWS];
        for term in
            step.places.start / WORD_BYTES..step.places.end.min(PAGE_TOKENS).div_ceil(WORD_BYTES)
        {
            let value_words = &all_values[term * len + column..][..width];
            let mut vectors = [s.splat_u32(0); WIDE];
            for v in 0..WIDE {
                vectors[v] = s.load_int(&value_words[v * S::LANES..]);
            }
            unroll!(for r in 0..ROWS {
                let word = s.splat_u32(u32::from_ne_bytes(tile.bytes[r].as_chunks().0[term]));
                for v in 0..WIDE {
                    sums[r][v] = s.dot_i8(word, vectors[v], sums[r][v]);
                }
            });
        }
        let all_gathered = step.block.gathered.get_mut();
        unroll!(for r in 0..ROWS {
            let gathered = &mut all_gathered[(tile.row + r) * len + column..][..width];
            let [fading, share_step] = [s.splat(tile.fadings[r]), s.splat(tile.steps[r])];
            for v in 0..WIDE {
                let gathered = &mut gathered[v * S::LANES..];
                let faded = s.mul(s.load(gathered), fading);
                s.store(s.mul_add(s.i32_to_f32(sums[r][v]), share_step, faded), gathered);
            }
        });
    }
}
