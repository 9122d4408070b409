//! `left · right` for small row-major operands: both halves of attention, and Y = X·W.
//!
//! `left` is broadcast number by number, and the vectors run along the rows of `right`. Each result
//! adds its terms in order, so it does not depend on the rows that it is computed with.

use std::ops::Range;

use half::f16;
use packmat_simd::{Extras, Kernel, Simd, unroll};

/// A multiple of every target's [`column_step`].
pub(crate) const COLUMN_MULTIPLE: usize = 32;
/// The vectors of results that a row keeps in registers.
const VECTORS: usize = 4;

/// Columns are taken in multiples of this.
#[inline(always)]
pub(crate) const fn column_step<S: Simd>() -> usize {
    if VECTORS * S::LANES < COLUMN_MULTIPLE { VECTORS * S::LANES } else { COLUMN_MULTIPLE }
}

/// What `right` can hold.
pub(crate) trait Number: Copy {
    /// One vector from the start of `from`.
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F32;
}

impl Number for f32 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F32 {
        s.load(from)
    }
}

impl Number for f16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F32 {
        s.load_f16(bytemuck::cast_slice(from))
    }
}

impl Number for i8 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F32 {
        s.i32_to_f32(s.load_i8_as_i32(bytemuck::cast_slice(from)))
    }
}

/// Row-major values, and the distance between their rows.
pub(crate) struct Grid<T> {
    pub(crate) values: T,
    pub(crate) stride: usize,
}

pub(crate) struct SmallProduct<'a, E> {
    pub(crate) left: Grid<&'a [f32]>,
    /// It has a row for each term, and no more.
    pub(crate) right: Grid<&'a [E]>,
    pub(crate) out: Grid<&'a mut [f32]>,
    pub(crate) rows: usize,
    /// Those of `right` and of `out`, in whole steps.
    pub(crate) columns: Range<usize>,
    /// Whether `out` keeps what it holds. That is added last, so long sums err less.
    pub(crate) adds: bool,
}

impl<E: Number> Kernel for SmallProduct<'_, E> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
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
}

impl<E: Number> SmallProduct<'_, E> {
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
            unroll!(for v in 0..WIDE {
                let numbers = E::load(s, &line[v * S::LANES..]);
                for r in 0..ROWS {
                    sums[r][v] = s.mul_add(factors[r], numbers, sums[r][v]);
                }
            });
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
