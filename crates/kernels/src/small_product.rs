//! `left · right` for small row-major operands: both halves of attention, and Y = X·W.
//!
//! `left` is broadcast number by number, and the vectors run along the rows of `right`. Each result
//! adds its terms in order, so it does not depend on the rows that it is computed with.

use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};
use packmat_simd::{Extras, KernelFor, Simd, unroll};

use crate::upcoming::Upcoming;

/// Columns are taken in multiples of this.
pub(crate) const COLUMN_MULTIPLE: usize = 32;
/// The most vectors of results that a row keeps in registers.
const VECTORS: usize = 4;

/// What `right` can hold.
pub(crate) trait Number: Copy {
    /// One number, at any alignment.
    type Bytes: Pod;

    /// One vector from the start of `bytes`.
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::F32;
}

impl Number for f32 {
    type Bytes = [u8; size_of::<Self>()];

    #[inline(always)]
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::F32 {
        s.as_f32(s.load_int(bytes))
    }
}

impl Number for f16 {
    type Bytes = [u8; size_of::<Self>()];

    #[inline(always)]
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::F32 {
        s.load_f16(bytes)
    }
}

impl Number for bf16 {
    type Bytes = [u8; size_of::<Self>()];

    #[inline(always)]
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::F32 {
        s.as_f32(s.shl_u32(s.load_u16_as_u32(bytes), 16))
    }
}

impl Number for i8 {
    type Bytes = [u8; size_of::<Self>()];

    #[inline(always)]
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::F32 {
        s.i32_to_f32(s.load_i8_as_i32(bytes))
    }
}

/// Row-major values, and the distance between their rows.
#[derive(Clone, Copy)]
pub(crate) struct Grid<T> {
    pub(crate) values: T,
    pub(crate) stride: usize,
}

impl<'a> Grid<&'a [f32]> {
    pub(crate) fn in_bytes(self) -> Grid<&'a [u8]> {
        Grid { values: bytemuck::cast_slice(self.values), stride: self.stride * size_of::<f32>() }
    }
}

/// It is compiled for the [`Number`] that `right` holds.
pub(crate) struct SmallProduct<'a> {
    pub(crate) left: Grid<&'a [f32]>,
    /// The bytes of a row for each term.
    pub(crate) right: Grid<&'a [u8]>,
    /// What the next product has as `right`, if that must be fetched from memory meanwhile.
    pub(crate) upcoming: Option<Upcoming<'a>>,
    pub(crate) out: Grid<&'a mut [f32]>,
    pub(crate) rows: usize,
    pub(crate) terms: usize,
    /// Those of `right` and of `out`, in multiples of [`COLUMN_MULTIPLE`].
    pub(crate) columns: Range<usize>,
    /// Whether `out` keeps what it holds. That is added last, so long sums err less.
    pub(crate) adds: bool,
}

impl<E: Number> KernelFor<E> for SmallProduct<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run_for<S: Simd>(mut self, s: S) {
        let mut row = 0;
        while row < self.rows {
            row += match self.rows - row {
                1 => self.some_rows::<S, E, 1, VECTORS>(s, row),
                2 => self.some_rows::<S, E, 2, VECTORS>(s, row),
                3 | 5 => self.several_rows::<S, E, 3>(s, row),
                4 => self.several_rows::<S, E, 4>(s, row),
                _ => self.several_rows::<S, E, 6>(s, row),
            };
            if let Some(upcoming) = self.upcoming.take() {
                upcoming.finish(s, self.terms * self.columns.end * size_of::<E>());
            }
        }
    }
}

impl SmallProduct<'_> {
    #[inline(always)]
    fn several_rows<S: Simd, E: Number, const ROWS: usize>(&mut self, s: S, row: usize) -> usize {
        // Three rows of four vectors would take all of 16 registers, and the compiler then spills a sum.
        if const { S::REGISTERS >= 32 } {
            self.some_rows::<S, E, ROWS, VECTORS>(s, row)
        } else {
            self.some_rows::<S, E, ROWS, { VECTORS / 2 }>(s, row)
        }
    }

    #[inline(always)]
    fn some_rows<S: Simd, E: Number, const ROWS: usize, const WIDE: usize>(
        &mut self,
        s: S,
        row: usize,
    ) -> usize {
        let mut column = self.columns.start;
        while column + WIDE * S::LANES <= self.columns.end {
            self.in_registers::<S, E, ROWS, WIDE>(s, row, column);
            column += WIDE * S::LANES;
        }
        if const { COLUMN_MULTIPLE < WIDE * S::LANES } && column < self.columns.end {
            self.in_registers::<S, E, ROWS, { VECTORS / 2 }>(s, row, column);
        }
        ROWS
    }

    #[inline(always)]
    fn in_registers<S: Simd, E: Number, const ROWS: usize, const WIDE: usize>(
        &mut self,
        s: S,
        row: usize,
        column: usize,
    ) {
        let Self { left, right, upcoming, terms, adds, .. } = *self;
        let vector_bytes = S::LANES * size_of::<E>();
        let part = column * size_of::<E>()..column * size_of::<E>() + WIDE * vector_bytes;
        let prefetcher =
            upcoming.map(|upcoming| upcoming.during(terms, right.stride, part.clone()));
        let mut lefts = [left.values; ROWS];
        let mut sums = [[s.splat(0.0); WIDE]; ROWS];
        for r in 0..ROWS {
            lefts[r] = &left.values[(row + r) * left.stride..][..terms];
        }
        for term in 0..terms {
            let line = &right.values[term * right.stride + part.start..][..WIDE * vector_bytes];
            if let Some(prefetcher) = prefetcher {
                prefetcher.at(s, term);
            }
            let mut numbers = [s.splat(0.0); WIDE];
            for v in 0..WIDE {
                numbers[v] = E::load(s, &line[v * vector_bytes..]);
            }
            unroll!(for r in 0..ROWS {
                let factor = s.splat(lefts[r][term]);
                for v in 0..WIDE {
                    sums[r][v] = s.mul_add(factor, numbers[v], sums[r][v]);
                }
            });
        }
        for r in 0..ROWS {
            let start = (row + r) * self.out.stride + column;
            let out = &mut self.out.values[start..][..WIDE * S::LANES];
            for v in 0..WIDE {
                let out = &mut out[v * S::LANES..];
                let sum = if adds { s.add(s.load(out), sums[r][v]) } else { sums[r][v] };
                s.store(sum, out);
            }
        }
    }
}
