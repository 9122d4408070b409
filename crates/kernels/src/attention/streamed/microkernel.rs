//! The two products on keys and values that have a line for each token.
//!
//! Both go over all heads of a tile before they turn to the next tokens, which is the order of llama.cpp's cache.

use packmat_simd::{Extras, KernelFor, Simd, unroll};

use super::strip::{TILE_TOKENS, Tile, Tiles};
use crate::attention::cache::PAGE_TOKENS;
use crate::attention::lines::{CHUNK_LEN, Chunk};

/// What some rows of one head do with their part of a tile.
pub(super) trait Product {
    fn with_rows<S: Simd, C: Chunk, const ROWS: usize>(
        &mut self,
        s: S,
        tile: &Tile<'_, C>,
        row: usize,
    );
}

pub(super) struct Walk<'a, P> {
    pub(super) tiles: Tiles<'a>,
    pub(super) rows_per_head: usize,
    pub(super) product: P,
}

impl<C: Chunk, P: Product> KernelFor<C> for Walk<'_, P> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run_for<S: Simd>(mut self, s: S) {
        for start in self.tiles.starts() {
            let tile = self.tiles.at::<S, C>(s, start);
            let mut row = 0;
            while row < self.rows_per_head {
                row += match self.rows_per_head - row {
                    1 => self.all_heads::<S, C, 1>(s, tile, row),
                    2 => self.all_heads::<S, C, 2>(s, tile, row),
                    4 | 7.. if const { S::REGISTERS >= 32 } => {
                        self.all_heads::<S, C, 4>(s, tile, row)
                    }
                    4 => self.all_heads::<S, C, 2>(s, tile, row),
                    _ => self.all_heads::<S, C, 3>(s, tile, row),
                };
            }
        }
    }
}

impl<P: Product> Walk<'_, P> {
    #[inline(always)]
    fn all_heads<S: Simd, C: Chunk, const ROWS: usize>(
        &mut self,
        s: S,
        mut tile: Tile<'_, C>,
        row: usize,
    ) -> usize {
        for head in 0..self.tiles.heads {
            self.product.with_rows::<S, C, ROWS>(s, &tile, head * self.rows_per_head + row);
            tile.turn_to_next_head();
        }
        ROWS
    }
}

/// The vectors run along a key, so each score must be added up across the lanes. For a few rows, that is still faster than
/// transposing the keys.
pub(super) struct Score<'a> {
    pub(super) queries: &'a [[f32; CHUNK_LEN]],
    pub(super) scores: &'a mut [[f32; PAGE_TOKENS]],
}

impl Product for Score<'_> {
    #[inline(always)]
    fn with_rows<S: Simd, C: Chunk, const ROWS: usize>(
        &mut self,
        s: S,
        keys: &Tile<'_, C>,
        row: usize,
    ) {
        let mut rest = &self.queries[row * keys.chunks..];
        let mut queries = [rest; ROWS];
        for query in &mut queries {
            (*query, rest) = rest.split_at(keys.chunks);
        }
        let mut sums = [[s.splat(0.0); TILE_TOKENS]; ROWS];
        for chunk in 0..keys.chunks {
            unroll!(for token in 0..TILE_TOKENS {
                let bytes = keys.chunk(s, token, chunk);
                for column in (0..CHUNK_LEN).step_by(S::LANES) {
                    let numbers = C::load_at(s, bytes, column);
                    for r in 0..ROWS {
                        let query = s.load(&queries[r][chunk][column..]);
                        sums[r][token] = s.mul_add(query, numbers, sums[r][token]);
                    }
                }
            });
        }
        let scores = &mut self.scores[row..][..ROWS];
        for r in 0..ROWS {
            scores[r][keys.start..][..TILE_TOKENS].copy_from_slice(&s.sum4(sums[r]));
        }
    }
}

/// The shares stay in registers while the values go by.
pub(super) struct Gather<'a> {
    pub(super) shares: &'a [[f32; PAGE_TOKENS]],
    pub(super) sums: &'a mut [[f32; CHUNK_LEN]],
}

impl Product for Gather<'_> {
    #[inline(always)]
    fn with_rows<S: Simd, C: Chunk, const ROWS: usize>(
        &mut self,
        s: S,
        values: &Tile<'_, C>,
        row: usize,
    ) {
        let mut shares = [[s.splat(0.0); TILE_TOKENS]; ROWS];
        for (shares, all) in shares.iter_mut().zip(&self.shares[row..][..ROWS]) {
            for (share, &number) in shares.iter_mut().zip(&all[values.start..][..TILE_TOKENS]) {
                *share = s.splat(number);
            }
        }
        let mut rest = &mut self.sums[row * values.chunks..];
        let mut sums: [&mut [[f32; CHUNK_LEN]]; ROWS] = std::array::from_fn(|_| &mut [][..]);
        for sums in &mut sums {
            (*sums, rest) = rest.split_at_mut(values.chunks);
        }
        for chunk in 0..values.chunks {
            let mut bytes = [values.chunk(s, 0, chunk); TILE_TOKENS];
            for token in 1..TILE_TOKENS {
                bytes[token] = values.chunk(s, token, chunk);
            }
            for column in (0..CHUNK_LEN).step_by(S::LANES) {
                let mut vectors = [s.splat(0.0); ROWS];
                for r in 0..ROWS {
                    vectors[r] = s.load(&sums[r][chunk][column..]);
                }
                unroll!(for token in 0..TILE_TOKENS {
                    let numbers = C::load_at(s, bytes[token], column);
                    for r in 0..ROWS {
                        vectors[r] = s.mul_add(shares[r][token], numbers, vectors[r]);
                    }
                });
                for r in 0..ROWS {
                    s.store(vectors[r], &mut sums[r][chunk][column..]);
                }
            }
        }
    }
}
