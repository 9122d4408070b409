//! The memory of a cache for 64 tokens.
//!
//! It has a *page* for each head: first the keys of all, and then their values, as one query reads them. Both sides of a page lie so that
//! attention's vectors run along their lines, and each ends with a scale for each token:
//!
//! ```text
//!             tokens                          a head's values, padded
//!         +------------+                      +----------------+--+
//! a head's|    keys    |              tokens  |     values     |0 |
//! values  +------------+                      +----------------+--+
//! ```

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use packmat_simd::Simd;

use super::cache::PAGE_TOKENS;
use super::element::Element;
use super::lines::{Lines, NumberType};
use super::outliers::Outliers;
use crate::ranges::overlap;
use crate::scratch::Words;
use crate::slices::{largest_magnitude_or_nan, prefetch_items};
use crate::small_product::{COLUMN_MULTIPLE, Grid};

/// A head with smaller values than this is scaled as if it had this one, which keeps the scale normal.
const LEAST_MAGNITUDE: f32 = 1e-30;
static NO_OUTLIERS: Outliers = Outliers::NONE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Keys,
    Values,
}

#[derive(Clone)]
pub(super) struct Slab {
    number: NumberType,
    heads: usize,
    head_len: usize,
    words: Words,
    /// For each head, each side. Only bytes have any.
    outliers: Vec<[Outliers; 2]>,
}

/// What turns the numbers of a narrow type into the keys or the values.
#[derive(Clone, Copy)]
pub(super) struct Corrections<'a> {
    /// What each token's numbers are multiplied by.
    pub(super) scales: &'a [f32; PAGE_TOKENS],
    pub(super) outliers: &'a Outliers,
    /// What should be fetched while they are applied.
    pub(super) upcoming_outliers: &'a Outliers,
}

impl Slab {
    pub(super) fn new<E: Element>(heads: usize, head_len: usize) -> Self {
        let outliers = vec![Default::default(); if E::IS_COARSE { heads } else { 0 }];
        let mut slab = Self { number: E::TYPE, heads, head_len, words: Words::default(), outliers };
        slab.words.resize(slab.place(heads, Side::Values).start);
        slab
    }

    /// The numbers that a token has in a side.
    #[inline(always)]
    fn token_len(&self, side: Side) -> usize {
        if side == Side::Keys {
            self.head_len
        } else {
            self.head_len.next_multiple_of(COLUMN_MULTIPLE)
        }
    }

    /// The words of a side, with its scales.
    #[inline(always)]
    fn place(&self, head: usize, side: Side) -> Range<usize> {
        let words = |side| {
            self.number.size_of(PAGE_TOKENS * self.token_len(side)) / size_of::<f32>() + PAGE_TOKENS
        };
        let before = if side == Side::Keys { 0 } else { self.heads * words(Side::Keys) };
        let start = before + head * words(side);
        start..start + words(side)
    }

    /// All the bytes of a side.
    #[inline(always)]
    pub(super) fn bytes(&self, head: usize, side: Side) -> &[u8] {
        cast_slice(&self.words.get()[self.place(head, side)])
    }

    #[inline(always)]
    pub(super) fn lines(&self, head: usize, side: Side) -> Lines<'_> {
        let line_len = if side == Side::Keys { PAGE_TOKENS } else { self.token_len(side) };
        let bytes = Grid { values: self.bytes(head, side), stride: self.number.size_of(line_len) };
        Lines { number: self.number, bytes }
    }

    #[inline(always)]
    pub(super) fn corrections(&self, head: usize, side: Side) -> Option<Corrections<'_>> {
        let scales = self.words.get()[self.place(head, side)].last_chunk()?;
        let corrections = Corrections {
            scales,
            outliers: self.outliers(head, side),
            upcoming_outliers: &NO_OUTLIERS,
        };
        (self.number != NumberType::F32).then_some(corrections)
    }

    #[inline(always)]
    pub(super) fn outliers(&self, head: usize, side: Side) -> &Outliers {
        self.outliers.get(head).map_or(&NO_OUTLIERS, |both| &both[side as usize])
    }

    /// Asks for what [`outliers`](Self::outliers) gives for some heads, without their lines.
    #[inline(always)]
    pub(super) fn prefetch_outliers<S: Simd>(&self, s: S, heads: Range<usize>) {
        prefetch_items(s, &self.outliers[overlap(&heads, &(0..self.outliers.len()))]);
    }

    /// Stores one head of the token at `place`. Its scale is not finite if one of the `values` is not. `scratch`
    /// has room for two heads.
    #[inline(always)]
    pub(super) fn store<E: Element>(
        &mut self,
        head: usize,
        side: Side,
        place: usize,
        values: &[f32],
        scratch: &mut [f32],
    ) {
        let (words, token_len) = (self.place(head, side), self.token_len(side));
        let (numbers, scales) = self.words.get_mut()[words]
            .split_last_chunk_mut::<PAGE_TOKENS>()
            .expect("a side has its scales");
        let rounded: &[E] = match E::LARGEST {
            None => cast_slice(values),
            Some(top) => {
                let (scaled, rounded) = scratch.split_at_mut(values.len());
                let rounded = &mut cast_slice_mut(rounded)[..values.len()];
                scaled.copy_from_slice(values);
                if E::IS_COARSE {
                    self.outliers[head][side as usize].take_from(scaled, place);
                }
                let largest =
                    largest_magnitude_or_nan(scaled).clamp(LEAST_MAGNITUDE, f32::INFINITY);
                let factor = top / largest;
                scaled.iter_mut().for_each(|value| *value *= factor);
                E::round(scaled, rounded);
                scales[place] = largest / top;
                rounded
            }
        };
        let numbers: &mut [E] = cast_slice_mut(numbers);
        if side == Side::Keys {
            let lines = numbers.as_chunks_mut::<PAGE_TOKENS>().0;
            lines.iter_mut().zip(rounded).for_each(|(line, &number)| line[place] = number);
        } else {
            numbers[place * token_len..][..rounded.len()].copy_from_slice(rounded);
        }
    }
}
