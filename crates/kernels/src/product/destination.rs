//! Where results go: a rectangle of the caller's buffer, in the caller's type.

use std::ops::Range;

use bytemuck::Pod;
use packmat_simd::{Columns, Extras, Kernel, RowOrder, Simd, Target};

use crate::families::Tile;
use crate::float::FloatType;
use crate::scratch::with_scratch;
use crate::slices::{combine, copy, prefetch_lines, transpose};
use crate::{Float, RowsMut};

/// The lines of the buffer lie far apart, and a store that misses the cache holds up all later ones. So
/// in a wide tile, each is asked for this many lines before its turn.
const PREFETCH_LINES: usize = 4;
/// Tiles of up to so many rows are stored too quickly for that. They ask for the next tile's places.
const NARROW_TILE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Writing {
    Over,
    Adding,
}

/// What each line of the buffer belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Lines {
    Inputs,
    /// As in an image whose channels come first.
    Rows,
}

/// The results of some inputs with some rows of the weights.
#[derive(Debug)]
pub(super) struct Destination<'a> {
    bytes: Columns<'a, u8>,
    float: FloatType,
    lines: Lines,
    writing: Writing,
}

impl<'a> Destination<'a> {
    pub(super) fn new<T: Float>(y: RowsMut<'a, T>, writing: Writing) -> Self {
        Self { bytes: y.into_bytes(), float: T::TYPE, lines: Lines::Inputs, writing }
    }

    /// The buffer's lines, and the values in each.
    pub(super) fn shape(&self) -> [usize; 2] {
        [self.bytes.rows(), self.bytes.width() / self.float.size()]
    }

    pub(super) fn lend(&mut self) -> Destination<'_> {
        Destination { bytes: self.bytes.whole(), ..*self }
    }

    pub(super) fn in_order(self, order: &'a RowOrder) -> Self {
        Self { bytes: self.bytes.in_order(order), ..self }
    }

    /// The same lines, as those of the weights' rows.
    pub(super) fn transposed(self) -> Self {
        Self { lines: Lines::Rows, ..self }
    }

    pub(super) fn split_at_line(self, line: usize) -> (Self, Self) {
        let (first, rest) = self.bytes.split_at_row(line);
        (Self { bytes: first, ..self }, Self { bytes: rest, ..self })
    }

    fn split_lines_at(self, value: usize) -> (Self, Self) {
        let (first, rest) = self.bytes.split_at(value * self.float.size());
        (Self { bytes: first, ..self }, Self { bytes: rest, ..self })
    }

    pub(super) fn split_at_input(self, input: usize) -> (Self, Self) {
        match self.lines {
            Lines::Inputs => self.split_at_line(input),
            Lines::Rows => self.split_lines_at(input),
        }
    }

    pub(super) fn split_at_row(self, row: usize) -> (Self, Self) {
        match self.lines {
            Lines::Inputs => self.split_lines_at(row),
            Lines::Rows => self.split_at_line(row),
        }
    }

    /// Stores a tile. This destination starts with the batch's first input, and with `first_row`.
    #[inline(always)]
    pub(super) fn store<S: Simd>(
        &mut self,
        s: S,
        target: Target,
        mut tile: Tile<'_>,
        first_row: usize,
    ) {
        let rows = tile.rows.start - first_row..tile.rows.end - first_row;
        if self.lines == Lines::Rows {
            return self.store_transposed(target, &tile, rows);
        }
        match (self.float, self.writing) {
            (FloatType::F32, Writing::Over) => self.each_line(
                s,
                &mut tile,
                rows,
                #[inline(always)]
                |results, line| copy(s, results, line),
            ),
            (FloatType::F32, Writing::Adding) => self.each_line(
                s,
                &mut tile,
                rows,
                #[inline(always)]
                |results, line| add(s, line, results),
            ),
            (float, writing) => self.each_line::<S, u16>(
                s,
                &mut tile,
                rows,
                #[inline(always)]
                |results, line| {
                    let line = bytemuck::cast_slice_mut(line);
                    if writing == Writing::Adding {
                        add_widened(s, target, float, line, results);
                    }
                    float.narrow(target, results, line);
                },
            ),
        }
    }

    /// Calls `store` with each input's results and their places, which have the size of `T`.
    #[inline(always)]
    fn each_line<S: Simd, T: Pod>(
        &mut self,
        s: S,
        tile: &mut Tile<'_>,
        rows: Range<usize>,
        mut store: impl FnMut(&mut [f32], &mut [T]),
    ) {
        let mut lines = self.bytes.part(rows.start * size_of::<T>()..rows.end * size_of::<T>());
        let width = lines.width();
        for (input, results) in tile.each_input() {
            if rows.len() <= NARROW_TILE {
                prefetch_lines(s, lines.row(input), width..2 * width);
            } else if input + PREFETCH_LINES < lines.rows() {
                prefetch_lines(s, lines.row(input + PREFETCH_LINES), 0..width);
            }
            store(results, bytemuck::cast_slice_mut(lines.row(input)));
        }
    }

    #[inline(never)]
    fn store_transposed(&mut self, target: Target, tile: &Tile<'_>, rows: Range<usize>) {
        let stride = tile.inputs.len();
        with_scratch(rows.len() * stride, |sums| {
            transpose(target, tile.sums, tile.stride, [stride, rows.len()], sums);
            let tile = Tile { inputs: rows, rows: tile.inputs.clone(), sums, stride };
            target.run(Store {
                to: Destination { lines: Lines::Inputs, ..self.lend() },
                target,
                tile,
            });
        });
    }
}

struct Store<'a> {
    to: Destination<'a>,
    target: Target,
    tile: Tile<'a>,
}

impl Kernel for Store<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        self.to.store(s, self.target, self.tile, 0);
    }
}

#[inline(always)]
pub(super) fn add<S: Simd>(s: S, sums: &mut [f32], addends: &[f32]) {
    combine(
        s,
        sums,
        addends,
        #[inline(always)]
        |sum, addend| s.add(sum, addend),
    );
}

/// Adds the values of `line` to `results`.
#[inline(always)]
fn add_widened<S: Simd>(s: S, target: Target, float: FloatType, line: &[u8], results: &mut [f32]) {
    let mut widened = [0.0; 64];
    for (results, line) in
        results.chunks_mut(widened.len()).zip(line.chunks(widened.len() * float.size()))
    {
        let widened = &mut widened[..results.len()];
        float.widen(target, line, widened);
        add(s, results, widened);
    }
}
