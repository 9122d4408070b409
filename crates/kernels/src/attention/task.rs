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
//! A few queries are [streamed](super::streamed) instead: each of those three lines is then done for several heads.
//!
//! A token that a row does not see has a share of 0, which leaves its values out unless they are infinite or NaN. So if a result
//! is not finite, the task is done again on the [wary route](Route::Wary).

use std::ops::Range;

use packmat_simd::Columns;

use super::block::{BLOCK_ROWS, Block, Row, Scores};
use super::bytes::RoundedPage;
use super::cache::PAGE_TOKENS;
use super::fetching::FetchAhead;
use super::job::Operands;
use super::mask::Extent;
use super::page::{Page, PageIndex};
use super::plan::{Plan, Route};
use super::results::Results;
use super::step::Step;
use super::widening::PageBuffers;
use crate::ranges::{even_part_len, hull, parts};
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

#[derive(Default)]
struct Scratch {
    buffers: PageBuffers,
    rounded: RoundedPage,
    scores: Scores,
}

impl Task<'_> {
    pub(super) fn run(mut self) {
        let Self { operands, plan, .. } = self;
        let kind = if plan.segments == 1 { Results::Final } else { Results::Partial };
        let origin = [self.queries.start, self.heads.start * operands.group];
        with_spare(|(blocks, scratch): &mut (Vec<Block>, Scratch)| {
            for (index, segment) in self.segments.clone().enumerate() {
                for route in [plan.route, Route::Wary] {
                    let blocks = self.start(blocks, route, &plan.tokens(segment..segment + 1));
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

    /// Deals the rows to blocks, head by head. They will see none but `tokens`.
    fn start<'b>(
        &self,
        blocks: &'b mut Vec<Block>,
        route: Route,
        tokens: &Range<usize>,
    ) -> &'b mut [Block] {
        let Self { operands, extents, .. } = *self;
        let group = operands.group;
        let most_heads =
            if route == Route::Streamed { BLOCK_ROWS / (self.queries.len() * group) } else { 1 };
        let all_heads = parts(self.heads.clone(), even_part_len(self.heads.len(), most_heads));
        let blocks = first_items(blocks, all_heads.clone().count() * self.blocks_per_head());
        for (heads, blocks) in all_heads.zip(blocks.chunks_mut(self.blocks_per_head())) {
            let [mut shared, mut query, mut sharer] = [heads.start, self.queries.start, 0];
            for block in blocks {
                block.heads = heads.clone();
                block.rows.clear();
                while block.rows.len() < BLOCK_ROWS && shared < heads.end {
                    let head = shared * group + sharer;
                    block.rows.push(Row::new(operands, extents, [query, head], tokens));
                    [shared, query, sharer] = if sharer + 1 < group {
                        [shared, query, sharer + 1]
                    } else if query + 1 < self.queries.end {
                        [shared, query + 1, 0]
                    } else {
                        [shared + 1, self.queries.start, 0]
                    };
                }
                block.start(operands);
                match route {
                    Route::Rounded => block.round_queries(operands),
                    Route::Streamed if operands.streams_in_shorts() => {
                        block.round_queries_to_shorts(operands)
                    }
                    _ => {}
                }
            }
        }
        blocks
    }

    fn meet_pages(
        &self,
        blocks: &mut [Block],
        route: Route,
        segment: usize,
        scratch: &mut Scratch,
    ) {
        let Self { operands, plan, .. } = *self;
        let seen = hull(blocks.iter().map(|block| &block.seen));
        let end = if segment + 1 == self.segments.end {
            seen.end
        } else {
            plan.tokens(self.segments.clone()).end
        };
        for first in (seen.start / PAGE_TOKENS * PAGE_TOKENS..seen.end).step_by(PAGE_TOKENS) {
            for blocks in blocks.chunks_mut(self.blocks_per_head()) {
                let heads = blocks[0].heads.clone();
                let next = if heads.end < self.heads.end {
                    Some(PageIndex { head: heads.end, first })
                } else {
                    Some(PageIndex { head: self.heads.start, first: first + PAGE_TOKENS })
                        .filter(|next| next.first < end)
                };
                let mut all_places =
                    blocks.iter().map(|block| block.places(operands, first)).enumerate();
                let Some((index, places)) =
                    all_places.find_map(|(index, places)| Some((index, places?)))
                else {
                    continue;
                };
                if route == Route::Streamed {
                    let mut step = Step { operands, block: &mut blocks[index], first, places };
                    step.streamed(next, &mut scratch.buffers, &mut scratch.scores);
                } else {
                    let page =
                        Page::new(&operands.source, PageIndex { head: heads.start, first }, next);
                    scratch.meet_page(operands, route, first, page, &mut blocks[index..]);
                }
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
        let Self { buffers, rounded, scores } = self;
        let upcoming = (blocks.len() > 1).then(|| page.take_upcoming(&operands.shape));
        let page =
            if route == Route::InPlace { page } else { buffers.widen(operands, first, page) };
        let is_rounded = route == Route::Rounded && rounded.start(operands.attention.target, &page);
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
            if !(is_rounded && rounded.try_step(&mut step, &page, scores)) {
                step.in_f32(&page, route, scores);
            }
        }
    }
}
