//! The scores of keys that have a line for each token.
//!
//! The vectors run along a key, so each score must be added up across the lanes. For a few rows, that is still faster than
//! transposing the keys.

use std::ops::Range;

use packmat_simd::{Extras, KernelFor, Simd, unroll};

use super::cache::PAGE_TOKENS;
use crate::small_product::{COLUMN_MULTIPLE, Grid, Number};
use crate::upcoming::{Upcoming, prefetch_later_line};

pub(super) struct Dots<'a> {
    pub(super) queries: Grid<&'a [f32]>,
    /// A line is as long as a row of queries.
    pub(super) keys: Grid<&'a [u8]>,
    pub(super) upcoming: Option<Upcoming<'a>>,
    pub(super) places: Range<usize>,
    pub(super) scores: &'a mut [[f32; PAGE_TOKENS]],
}

impl<E: Number> KernelFor<E> for Dots<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run_for<S: Simd>(mut self, s: S) {
        let mut row = 0;
        while row < self.scores.len() {
            row += match self.scores.len() - row {
                4.. if const { S::REGISTERS >= 32 } => self.some_rows::<S, E, 4>(s, row),
                3 if const { S::REGISTERS >= 32 } => self.some_rows::<S, E, 3>(s, row),
                1 => self.some_rows::<S, E, 1>(s, row),
                _ => self.some_rows::<S, E, 2>(s, row),
            };
            self.upcoming = None;
        }
    }
}

impl Dots<'_> {
    #[inline(always)]
    fn some_rows<S: Simd, E: Number, const ROWS: usize>(&mut self, s: S, row: usize) -> usize {
        /// As many as are added up across their lanes at once.
        const TOKENS: usize = 4;
        let Self { queries: Grid { values: all_queries, stride: len }, keys, upcoming, .. } = *self;
        let chunks = len / COLUMN_MULTIPLE;
        let chunk_bytes = COLUMN_MULTIPLE * size_of::<E>();
        let prefetcher = upcoming
            .map(|upcoming| upcoming.during(PAGE_TOKENS, keys.stride, 0..chunks * chunk_bytes));
        let mut queries: [&[[f32; COLUMN_MULTIPLE]]; ROWS] = [&[]; ROWS];
        for r in 0..ROWS {
            queries[r] = &all_queries[(row + r) * len..].as_chunks().0[..chunks];
        }
        let last = self.places.end - 1;
        for first in (self.places.start / TOKENS * TOKENS..=last).step_by(TOKENS) {
            let mut lines: [&[[u8; COLUMN_MULTIPLE]]; TOKENS] = [&[]; TOKENS];
            for t in 0..TOKENS {
                // The caller's memory may end with the last token.
                lines[t] = &keys.values[(first + t).min(last) * keys.stride..].as_chunks().0
                    [..chunks * size_of::<E>()];
            }
            let mut sums = [[s.splat(0.0); TOKENS]; ROWS];
            for chunk in 0..chunks {
                unroll!(for t in 0..TOKENS {
                    let bytes = lines[t][chunk * size_of::<E>()..][..size_of::<E>()].as_flattened();
                    prefetch_later_line(s, bytes, keys.stride, chunk_bytes);
                    if let Some(prefetcher) = prefetcher {
                        prefetcher.within(s, first + t, chunk * chunk_bytes, chunk_bytes);
                    }
                    for column in (0..COLUMN_MULTIPLE).step_by(S::LANES) {
                        let numbers = E::load(s, &bytes[column * size_of::<E>()..]);
                        for r in 0..ROWS {
                            sums[r][t] = s.mul_add(
                                s.load(&queries[r][chunk][column..]),
                                numbers,
                                sums[r][t],
                            );
                        }
                    }
                });
            }
            for r in 0..ROWS {
                self.scores[row + r][first..][..TOKENS].copy_from_slice(&s.sum4(sums[r]));
            }
        }
        ROWS
    }
}
