//! A *step*: one block meets one page.

use std::ops::Range;

use super::block::Block;
use super::job::Operands;
use crate::small_product::{COLUMN_MULTIPLE, Grid};

pub(super) struct Step<'a> {
    pub(super) operands: &'a Operands<'a>,
    pub(super) block: &'a mut Block,
    /// The first token of the page.
    pub(super) first: usize,
    /// In the page, from the first token that any row sees to the last.
    pub(super) places: Range<usize>,
}

impl<'a> Step<'a> {
    /// Its places, in whole pairs of vectors.
    #[inline(always)]
    pub(super) fn columns(&self) -> Range<usize> {
        let Range { start, end } = self.places;
        start / COLUMN_MULTIPLE * COLUMN_MULTIPLE..end.next_multiple_of(COLUMN_MULTIPLE)
    }

    /// Its places, in unbroken runs without padding.
    #[inline(always)]
    pub(super) fn unpadded_places(&self) -> impl Iterator<Item = Range<usize>> + Clone + use<'a> {
        let Self { operands, first, places, .. } = self;
        let first = *first;
        operands
            .attention
            .mask
            .runs(first + places.start..first + places.end)
            .map(move |run| run.start - first..run.end - first)
    }

    #[inline(always)]
    pub(super) fn queries_from(&self, row: usize) -> Grid<&[f32]> {
        let stride = self.operands.padded_key_len();
        Grid { values: &self.block.queries.get()[row * stride..], stride }
    }
}
