//! A step for a few rows, which is bound by memory.
//!
//! Memory is fastest if it is read in order and without a pause. A softmax is such a pause, and takes almost as long for
//! three rows as for twenty. So the block has the rows of several heads of keys. It reads all their keys in the page, takes one
//! softmax, and then reads all their values.

mod microkernel;
mod shorts;
mod strip;

use std::ops::Range;

use microkernel::{Gather, Score, Walk};
pub(super) use shorts::Shorts;
use strip::Strip;

use super::block::Scores;
use super::fetching::FetchDescriptions;
use super::page::{PageIndex, PageSide, SideIndex};
use super::slab::Side;
use super::source::Source;
use super::step::Step;
use super::widening::PageBuffers;
use crate::ranges::parts;
use crate::scratch::with_scratch;

/// How far ahead memory is asked, where the heads are read one by one.
const HEADS_AHEAD: usize = 2;

impl Step<'_> {
    /// `next` is where the task's next step starts.
    pub(super) fn streamed(
        &mut self,
        next: Option<PageIndex>,
        buffers: &mut PageBuffers,
        scores: &mut Scores,
    ) {
        if let (Source::Cache(cache), Some(next)) = (self.operands.source, next) {
            let heads = self.block.heads.len();
            self.operands.attention.target.run(FetchDescriptions { cache, next, heads });
        }
        let own = PageIndex { head: self.block.heads.start, first: self.first };
        let [keys, values] = [own.side(Side::Keys), own.side(Side::Values)];
        self.read(keys, Some(values), buffers, scores);
        self.adjust(scores, None);
        self.share_in_f32(scores);
        self.read(values, next.map(|next| next.side(Side::Keys)), buffers, scores);
    }

    /// Multiplies with one side of all the block's heads, from `start` on. `next` is read after them.
    fn read(
        &mut self,
        start: SideIndex,
        next: Option<SideIndex>,
        buffers: &mut PageBuffers,
        scores: &mut Scores,
    ) {
        let (operands, heads, side) = (self.operands, self.block.heads.clone(), start.side);
        let source = &operands.source;
        // Heads after the block's last stand for those of `next`.
        let index_of = |head: usize| match head.checked_sub(heads.end) {
            None => Some(SideIndex { head, ..start }),
            Some(beyond) => {
                let next = next.filter(|next| next.head + beyond < operands.shape.heads)?;
                Some(SideIndex { head: next.head + beyond, ..next })
            }
        };
        if let Some(strip) =
            Strip::new(source, start).filter(|strip| strip.is_readable(&self.places))
        {
            for own in parts(heads.clone(), strip.heads_at_once(heads.len())) {
                let next = index_of(own.end).and_then(|next| Strip::new(source, next));
                self.multiply(side, strip.past(own.start - heads.start), next, own, scores);
            }
            return;
        }
        let in_shorts = operands.streams_in_shorts();
        for head in heads.clone() {
            let later = index_of(head + heads.len().min(HEADS_AHEAD));
            let page_side = PageSide::new(source, SideIndex { head, ..start }, later);
            let rows = self.block.rows_of(head..head + 1);
            match (source, side) {
                (_, Side::Keys) if in_shorts => self.score_in_shorts(page_side, rows, scores),
                (_, Side::Values) if in_shorts => self.gather_in_shorts(page_side, rows, scores),
                (Source::Cache(_), Side::Keys) => self.score_in_f32(page_side, rows, scores),
                (Source::Cache(_), Side::Values) => self.gather_in_f32(page_side, rows, scores),
                (Source::Borrowed { .. }, _) => {
                    let lines = buffers.widen_side(operands, side, start.first, page_side);
                    let strip = Strip::of_one_head(lines, operands.padded_len(side));
                    self.multiply(side, strip, None, head..head + 1, scores);
                }
            }
        }
    }

    fn multiply(
        &mut self,
        side: Side,
        strip: Strip<'_>,
        next: Option<Strip<'_>>,
        heads: Range<usize>,
        scores: &mut Scores,
    ) {
        let target = self.operands.attention.target;
        let tiles = strip.tiles(heads.len(), self.places.clone(), next);
        let rows = self.block.rows_of(heads.clone());
        let rows_per_head = rows.len() / heads.len();
        let len = self.operands.padded_len(side);
        let numbers = rows.start * len..rows.end * len;
        let scores = &mut scores.0[rows];
        if side == Side::Keys {
            let product =
                Score { queries: self.block.queries.get()[numbers].as_chunks().0, scores };
            return strip.run(target, Walk { tiles, rows_per_head, product });
        }
        // A page is added up by itself, so that long sums err less.
        with_scratch(numbers.len(), |sums| {
            sums.fill(0.0);
            let product = Gather { shares: scores, sums: sums.as_chunks_mut().0 };
            strip.run(target, Walk { tiles, rows_per_head, product });
            let gathered = &mut self.block.gathered.get_mut()[numbers];
            gathered.iter_mut().zip(sums).for_each(|(earlier, more)| *earlier += *more);
        });
    }
}
