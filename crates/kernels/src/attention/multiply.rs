//! The small product that both halves of attention are: `left · right`.
//!
//! `left` is queries or shares, and is broadcast number by number. `right` is a tile of the cache,
//! along whose rows the vectors run. Each result adds its terms in order, so it does not depend on
//! the rows that it is computed with.

use std::ops::Range;

use packmat_simd::{Simd, unrolled};

use super::cache::LEAST_COLUMNS;
use super::element::Element;

/// The vectors of results that a row keeps in registers.
const VECTORS: usize = 4;

/// Columns are taken in multiples of this.
#[inline(always)]
pub(super) const fn column_step<S: Simd>() -> usize {
    if VECTORS * S::LANES < LEAST_COLUMNS { VECTORS * S::LANES } else { LEAST_COLUMNS }
}

/// Row-major values, and the distance between their rows.
pub(super) struct Grid<T> {
    pub(super) values: T,
    pub(super) stride: usize,
}

pub(super) struct SmallProduct<'a, E> {
    pub(super) left: Grid<&'a [f32]>,
    /// It has a row for each term, and no more.
    pub(super) right: Grid<&'a [E]>,
    pub(super) out: Grid<&'a mut [f32]>,
    pub(super) rows: usize,
    /// Those of `right` and of `out`, in whole steps.
    pub(super) columns: Range<usize>,
    /// Whether `out` keeps what it holds. That is added last, so long sums err less.
    pub(super) adds: bool,
}

impl<E: Element> SmallProduct<'_, E> {
    #[inline(always)]
    pub(super) fn run<S: Simd>(mut self, s: S) {
        let mut row = 0;
        while row < self.rows {
            row += match self.rows - row {
                6.. if const { S::REGISTERS >= 32 } => self.some_rows::<S, 6>(s, row),
                // A single row waits for its own sums, so two pairs are faster.
                2 | 4 => self.some_rows::<S, 2>(s, row),
                1 => self.some_rows::<S, 1>(s, row),
                _ => self.some_rows::<S, 3>(s, row),
            };
        }
    }

    #[inline(always)]
    fn some_rows<S: Simd, const ROWS: usize>(&mut self, s: S, row: usize) -> usize {
        let mut column = self.columns.start;
        while column + VECTORS * S::LANES <= self.columns.end {
            self.in_registers::<S, ROWS, VECTORS>(s, row, column);
            column += VECTORS * S::LANES;
        }
        if const { column_step::<S>() < VECTORS * S::LANES } && column < self.columns.end {
            self.in_registers::<S, ROWS, { VECTORS / 2 }>(s, row, column);
        }
        ROWS
    }

    #[inline(always)]
    fn in_registers<S: Simd, const ROWS: usize, const WIDE: usize>(
        &mut self,
        s: S,
        row: usize,
        column: usize,
    ) {
        let Self { left, right, out, adds, .. } = self;
        let terms = right.values.len() / right.stride;
        let mut lefts = [left.values; ROWS];
        let mut sums = [[s.splat(0.0); WIDE]; ROWS];
        for r in 0..ROWS {
            lefts[r] = &left.values[(row + r) * left.stride..][..terms];
        }
        for (term, line) in (0..terms).zip(right.values.chunks_exact(right.stride)) {
            let line = &line[column..][..WIDE * S::LANES];
            let mut factors = [s.splat(0.0); ROWS];
            for r in 0..ROWS {
                factors[r] = s.splat(lefts[r][term]);
            }
            unrolled::<WIDE>(
                #[inline(always)]
                |v| {
                    let numbers = E::load(s, &line[v * S::LANES..]);
                    for r in 0..ROWS {
                        sums[r][v] = s.mul_add(factors[r], numbers, sums[r][v]);
                    }
                },
            );
        }
        for r in 0..ROWS {
            let out = &mut out.values[(row + r) * out.stride + column..][..WIDE * S::LANES];
            for v in 0..WIDE {
                let out = &mut out[v * S::LANES..];
                let sum = if *adds { s.add(s.load(out), sums[r][v]) } else { sums[r][v] };
                s.store(sum, out);
            }
        }
    }
}
