//! One thread's share of a job: some heads of keys, some queries, and some tokens.
//!
//! The pages are the outer loop. So each is read, converted and rounded once for all rows, and stays in the
//! first-level cache while their blocks go by.
//!
//! ```text
//! for each page of 64 tokens, and each head of keys:
//!     widen and round it, if the route says so
//!     for each block of rows that sees some of it:
//!         scores   = rows · keys, capped, biased and masked
//!         shares   = 2^(scores - the largest so far)
//!         gathered = gathered * fading + shares · values
//! results = gathered / the sum of all shares
//! ```
//!
//! A token that a row does not see has a share of 0, which leaves its values out unless they are infinite or NaN. So if a result
//! is not finite, the task is done again on the [wary route](Route::Wary).

use std::ops::Range;

use packmat_simd::Columns;

use super::block::{BLOCK_ROWS, Block, Row, Scores};
use super::bytes::{RoundedPage, Shares};
use super::cache::PAGE_TOKENS;
use super::job::Operands;
use super::mask::Extent;
use super::page::{FetchAhead, FetchAllHeads, Next, Page, PageIndex};
use super::plan::{Plan, Route};
use super::results::Results;
use super::widening::PageBuffers;
use crate::ranges::hull;
use crate::scratch::{first_items, with_spare};

pub(super) struct Task<'a> {
    pub(super) operands: &'a Operands<'a>,
    pub(super) extents: &'a [Extent],
    pub(super) plan: &'a Plan,
    /// Those of the keys and values.
    pub(super) heads: Range<usize>,
    pub(super) queries: Range<usize>,
    pub(super) segments: Range<usize>,
    /// For each segment, a row for each query.
    pub(super) out: Columns<'a, f32>,
}

/// A block meets a page.
pub(super) struct Step<'a> {
    pub(super) operands: &'a Operands<'a>,
    pub(super) block: &'a mut Block,
    /// The first token of the page.
    pub(super) first: usize,
    /// In the page, from the first token that any row sees to the last.
    pub(super) places: Range<usize>,
}

#[derive(Default)]
struct Scratch {
    buffers: PageBuffers,
    rounded: RoundedPage,
    scores: Scores,
    shares: Shares,
}

impl Task<'_> {
    pub(super) fn run(mut self) {
        let Self { operands, plan, .. } = self;
        let kind = if plan.segments() == 1 { Results::Final } else { Results::Partial };
        let origin = [self.queries.start, self.heads.start * operands.group];
        with_spare(|(blocks, scratch): &mut (Vec<Block>, Scratch)| {
            let blocks = first_items(blocks, self.heads.len() * self.blocks_per_head());
            for (index, segment) in self.segments.clone().enumerate() {
                for route in [plan.route, Route::Wary] {
                    self.start(blocks, route, &plan.tokens(segment..segment + 1));
                    self.meet_pages(blocks, route, segment, scratch);
                    let mut is_finite = true;
                    for block in &*blocks {
                        let (_, out) = self.out.whole().split_at_row(index * self.queries.len());
                        is_finite &= block.finish(operands, kind, origin, out);
                    }
                    if is_finite {
                        break;
                    }
                }
            }
        });
    }

    fn blocks_per_head(&self) -> usize {
        (self.queries.len() * self.operands.group).div_ceil(BLOCK_ROWS)
    }

    /// Deals the rows that share each head of keys to its blocks. They will see none but `tokens`.
    fn start(&self, blocks: &mut [Block], route: Route, tokens: &Range<usize>) {
        let Self { operands, extents, .. } = *self;
        let group = operands.group;
        for (shared, blocks) in self.heads.clone().zip(blocks.chunks_mut(self.blocks_per_head())) {
            let [mut query, mut sharer] = [self.queries.start, 0];
            for block in blocks {
                block.rows.clear();
                while block.rows.len() < BLOCK_ROWS && query < self.queries.end {
                    block.rows.push(Row::new(
                        operands,
                        extents,
                        [query, shared * group + sharer],
                        tokens,
                    ));
                    [query, sharer] =
                        if sharer + 1 == group { [query + 1, 0] } else { [query, sharer + 1] };
                }
                block.start(operands);
                if route == Route::Rounded {
                    block.round_queries(operands);
                }
            }
        }
    }

    fn meet_pages(
        &self,
        blocks: &mut [Block],
        route: Route,
        segment: usize,
        scratch: &mut Scratch,
    ) {
        let Self { operands, plan, .. } = *self;
        let blocks_per_head = self.blocks_per_head();
        let seen = hull(blocks.iter().map(|block| &block.seen));
        let end = if segment + 1 == self.segments.end {
            seen.end
        } else {
            plan.tokens(self.segments.clone()).end
        };
        let reads_all_heads =
            self.heads.len() == operands.shape.heads && operands.source.is_dense_by_token();
        let first_page = seen.start / PAGE_TOKENS * PAGE_TOKENS;
        if reads_all_heads && segment == self.segments.start && !seen.is_empty() {
            operands
                .attention
                .target
                .run(FetchAllHeads { source: &operands.source, first: first_page });
        }
        for first in (first_page..seen.end).step_by(PAGE_TOKENS) {
            let later = Some(first + PAGE_TOKENS).filter(|&later| later < end);
            for head in self.heads.clone() {
                let blocks =
                    &mut blocks[(head - self.heads.start) * blocks_per_head..][..blocks_per_head];
                let Some(first_block) =
                    blocks.iter().position(|block| block.places(operands, first).is_some())
                else {
                    continue;
                };
                let next = match later {
                    _ if reads_all_heads => {
                        later.map_or(Next::Nothing, |first| Next::AllHeads { first })
                    }
                    _ if head + 1 < self.heads.end => {
                        Next::Page(PageIndex { head: head + 1, first })
                    }
                    Some(first) => Next::Page(PageIndex { head: self.heads.start, first }),
                    None => Next::Nothing,
                };
                let page = Page::new(&operands.source, PageIndex { head, first }, next);
                scratch.meet_page(operands, route, first, page, &mut blocks[first_block..]);
            }
        }
    }
}

impl Scratch {
    /// The first of `blocks` sees some of the page, which starts with token `first`.
    #[inline(always)]
    fn meet_page<'a>(
        &'a mut self,
        operands: &Operands<'_>,
        route: Route,
        first: usize,
        mut page: Page<'a>,
        blocks: &mut [Block],
    ) {
        let Self { buffers, rounded, scores, shares } = self;
        let upcoming = (blocks.len() > 1).then(|| page.take_upcoming(&operands.shape));
        buffers.widen(operands, route, first, &mut page);
        let is_rounded = route == Route::Rounded && rounded.round(operands, &page);
        for index in 0..blocks.len() {
            if let Some(page) = &upcoming {
                let places =
                    index * PAGE_TOKENS / blocks.len()..(index + 1) * PAGE_TOKENS / blocks.len();
                let next_block = blocks.get(index + 1).filter(|_| is_rounded);
                operands.attention.target.run(FetchAhead { page, places, next_block });
            }
            let block = &mut blocks[index];
            let Some(places) = block.places(operands, first) else { continue };
            let mut step = Step { operands, block, first, places };
            if is_rounded && rounded.is_fine_enough_for(&step) {
                step.in_bytes(rounded, scores, shares);
            } else {
                step.in_f32(&page, route, scores);
            }
        }
    }
}
