//! One thread's heads, a block of queries at a time.
//!
//! A *row* is one head of one token's query. The rows of a block share a head of the cache, so each of
//! its pages is read once for all of them. The scores of a block and a span are all that is ever kept:
//!
//! ```text
//! for each block of rows:
//!     for each span of 256 tokens that they see, or each run in it that is no padding:
//!         scores   = rows · keys                                      multiply
//!         shares   = 2^(scores - the largest so far), or 0 if unseen  shares
//!         gathered = gathered * fading + shares · values              multiply
//!     results = gathered / the sum of all shares
//! ```

use std::f32::consts::LOG2_E;
use std::marker::PhantomData;
use std::ops::Range;

use half::f16;
use packmat_simd::{Columns, Extras, Kernel, Simd};

use super::cache::{PAGE_TOKENS, Page, PageSide};
use super::element::Element;
use super::shares::RunningSoftmax;
use super::{Attention, Cache, CacheType};
use crate::Rows;
use crate::activation::vector::tanh_of;
use crate::ranges::overlap;
use crate::scratch::with_scratch;
use crate::slices::{copy_scaled, map, prefetch_values};
use crate::small_product::{Grid, SmallProduct, column_step};

const BLOCK_ROWS: usize = 24;
/// Spans start at multiples of this, so a row meets the same ones in any block.
const SPAN_TOKENS: usize = 4 * PAGE_TOKENS;
/// A cache line more keeps the rows of scores out of each other's sets.
const SCORES_STRIDE: usize = SPAN_TOKENS + 16;

pub(super) struct Task<'a> {
    pub(super) attention: &'a Attention<'a>,
    pub(super) queries: Rows<'a>,
    pub(super) cache: &'a Cache,
    /// The head of the queries that `out` starts with.
    pub(super) first_head: usize,
    pub(super) out: Columns<'a, f32>,
}

#[derive(Clone, Copy)]
struct Row {
    query: usize,
    head: usize,
}

impl Task<'_> {
    pub(super) fn run(mut self) {
        let [queries, width] = self.queries.shape();
        let head_len = self.cache.head_len();
        let sharers = width / head_len / self.cache.heads();
        let own = self.first_head..self.first_head + self.out.width() / head_len;
        with_scratch(BLOCK_ROWS * (SCORES_STRIDE + 2 * self.cache.padded_len()), |scratch| {
            for shared in own.start / sharers..own.end.div_ceil(sharers) {
                let heads = overlap(&own, &(shared * sharers..(shared + 1) * sharers));
                let rows = queries * heads.len();
                let mut all_rows = (0..queries)
                    .flat_map(|query| heads.clone().map(move |head| Row { query, head }));
                let mut block = [Row { query: 0, head: 0 }; BLOCK_ROWS];
                for first in (0..rows).step_by(BLOCK_ROWS) {
                    let rows = &mut block[..BLOCK_ROWS.min(rows - first)];
                    rows.iter_mut().zip(&mut all_rows).for_each(|(row, next)| *row = next);
                    match self.cache.kind() {
                        CacheType::F32 => self.attend::<f32>(shared, rows, scratch),
                        CacheType::F16 => self.attend::<f16>(shared, rows, scratch),
                        CacheType::I8 => self.attend::<i8>(shared, rows, scratch),
                    }
                }
            }
        });
    }

    fn attend<E: Element>(&mut self, shared: usize, rows: &[Row], scratch: &mut [f32]) {
        let (scores, rest) = scratch.split_at_mut(BLOCK_ROWS * SCORES_STRIDE);
        let (queries, gathered) = rest.split_at_mut(rest.len() / 2);
        let Self { attention, cache, .. } = *self;
        let first_position = cache.len().saturating_sub(self.queries.shape()[0]);
        let seen = |row: &Row| attention.mask.seen(first_position + row.query, cache.len());
        let seen: [_; BLOCK_ROWS] = std::array::from_fn(|index| rows.get(index).map_or(0..0, seen));
        let block = Block::<E> {
            attention,
            cache,
            shared,
            seen: &seen[..rows.len()],
            queries,
            scores,
            gathered,
            softmaxes: [RunningSoftmax::EMPTY; BLOCK_ROWS],
            element: PhantomData,
        };
        attention.target.run(Attend { task: self, rows, block });
    }
}

struct Attend<'a, 't, E> {
    task: &'a mut Task<'t>,
    rows: &'a [Row],
    block: Block<'a, E>,
}

impl<E: Element> Kernel for Attend<'_, '_, E> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { task, rows, mut block } = self;
        let Attention { mask, scale, soft_cap, .. } = *task.attention;
        let head_len = task.cache.head_len();
        let padded_len = task.cache.padded_len();

        // Scores count in powers of two, or at first in caps.
        let scale = scale.unwrap_or((head_len as f32).sqrt().recip());
        let factor = if let Some(cap) = soft_cap { scale / cap } else { scale * LOG2_E };
        for (index, row) in rows.iter().enumerate() {
            let query = &task.queries.row(row.query)[row.head * head_len..][..head_len];
            // A head's queries and results lie too far apart for the CPU to foresee them.
            prefetch_values(s, query, head_len..2 * head_len);
            let first_result = (row.head - task.first_head) * head_len;
            prefetch_values(s, task.out.row(row.query), first_result..first_result + head_len);
            copy_scaled(s, query, factor, &mut block.queries[index * padded_len..][..head_len]);
        }
        block.gathered[..rows.len() * padded_len].fill(0.0);

        let seen = block.seen[0].start..block.seen[rows.len() - 1].end;
        for span in seen.start / SPAN_TOKENS..seen.end.div_ceil(SPAN_TOKENS) {
            let mut rest = overlap(&seen, &(span * SPAN_TOKENS..(span + 1) * SPAN_TOKENS));
            while let Some(run) = mask.first_run(rest.clone()) {
                block.score(s, &run);
                block.share(s, &run);
                block.gather(s, &run);
                rest.start = run.end;
            }
        }

        for (index, row) in rows.iter().enumerate() {
            let out = &mut task.out.row(row.query)[(row.head - task.first_head) * head_len..];
            let gathered = &block.gathered[index * padded_len..][..head_len];
            copy_scaled(s, gathered, block.softmaxes[index].normaliser(), &mut out[..head_len]);
        }
    }
}

struct Block<'a, E> {
    attention: &'a Attention<'a>,
    cache: &'a Cache,
    /// The head of the cache.
    shared: usize,
    /// The tokens that each row sees.
    seen: &'a [Range<usize>],
    queries: &'a mut [f32],
    /// Each row has a place for each token of the span.
    scores: &'a mut [f32],
    gathered: &'a mut [f32],
    softmaxes: [RunningSoftmax; BLOCK_ROWS],
    element: PhantomData<E>,
}

/// The first token of each page that has some of `tokens`, and the places of those in that page.
#[inline(always)]
fn by_page(tokens: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    (tokens.start / PAGE_TOKENS..tokens.end.div_ceil(PAGE_TOKENS)).map(
        #[inline(always)]
        move |page| {
            let first = page * PAGE_TOKENS;
            let own = overlap(&tokens, &(first..first + PAGE_TOKENS));
            (first, own.start - first..own.end - first)
        },
    )
}

/// `run`, with the neighbours that make whole steps of it.
#[inline(always)]
fn widened<S: Simd>(run: &Range<usize>) -> Range<usize> {
    let step = column_step::<S>();
    run.start / step * step..run.end.next_multiple_of(step)
}

impl<E: Element> Block<'_, E> {
    #[inline(always)]
    fn score<S: Simd>(&mut self, s: S, run: &Range<usize>) {
        for (first, places) in by_page(widened::<S>(run)) {
            let Page { keys, .. } = self.cache.page(self.shared, first);
            let scores = &mut self.scores[first % SPAN_TOKENS..];
            let product = SmallProduct {
                left: Grid { values: self.queries, stride: self.cache.padded_len() },
                right: Grid { values: keys.numbers::<E>(), stride: PAGE_TOKENS },
                out: Grid { values: scores, stride: SCORES_STRIDE },
                rows: self.seen.len(),
                columns: places.clone(),
                adds: false,
            };
            product.run(s);
            self.apply_scales(s, keys, first, places.clone());
            if E::IS_COARSE && !keys.outliers.is_empty() {
                for index in 0..self.seen.len() {
                    let query = &self.queries[index * self.cache.padded_len()..];
                    let scores = &mut self.scores[index * SCORES_STRIDE + first % SPAN_TOKENS..];
                    keys.outliers.add_scores(query, places.clone(), scores);
                }
            }
        }
    }

    #[inline(always)]
    fn share<S: Simd>(&mut self, s: S, run: &Range<usize>) {
        let scored = widened::<S>(run);
        let padded_len = self.cache.padded_len();
        for (index, seen) in self.seen.iter().enumerate() {
            let place = index * SCORES_STRIDE + scored.start % SPAN_TOKENS;
            let scores = &mut self.scores[place..][..scored.len()];
            if let Some(cap) = self.attention.soft_cap {
                map(
                    s,
                    scores,
                    #[inline(always)]
                    |score| s.mul(tanh_of(s, score), s.splat(cap * LOG2_E)),
                );
            }
            let seen = overlap(seen, run);
            scores[..seen.start - scored.start].fill(f32::NEG_INFINITY);
            scores[seen.end - scored.start..].fill(f32::NEG_INFINITY);

            let fading = self.softmaxes[index].add(s, scores);
            for gathered in
                self.gathered[index * padded_len..][..padded_len].chunks_exact_mut(S::LANES)
            {
                s.store(s.mul(s.load(gathered), s.splat(fading)), gathered);
            }
        }
    }

    #[inline(always)]
    fn gather<S: Simd>(&mut self, s: S, run: &Range<usize>) {
        let padded_len = self.cache.padded_len();
        for (first, places) in by_page(run.clone()) {
            let Page { values, .. } = self.cache.page(self.shared, first);
            if E::IS_COARSE && !values.outliers.is_empty() {
                for index in 0..self.seen.len() {
                    let shares = &self.scores[index * SCORES_STRIDE + first % SPAN_TOKENS..];
                    let gathered = &mut self.gathered[index * padded_len..];
                    values.outliers.gather(shares, places.clone(), gathered);
                }
            }
            self.apply_scales(s, values, first, widened::<S>(&places));
            let numbers =
                &values.numbers::<E>()[places.start * padded_len..places.end * padded_len];
            let shares = &self.scores[first % SPAN_TOKENS + places.start..];
            let product = SmallProduct {
                left: Grid { values: shares, stride: SCORES_STRIDE },
                right: Grid { values: numbers, stride: padded_len },
                out: Grid { values: self.gathered, stride: padded_len },
                rows: self.seen.len(),
                columns: 0..self.cache.head_len().next_multiple_of(column_step::<S>()),
                adds: true,
            };
            product.run(s);
        }
    }

    /// Multiplies the scores or shares of some `places` in the page from token `first` on by their scales.
    #[inline(always)]
    fn apply_scales<S: Simd>(&mut self, s: S, side: &PageSide, first: usize, places: Range<usize>) {
        if E::LARGEST.is_none() {
            return;
        }
        for index in 0..self.seen.len() {
            let scores =
                &mut self.scores[index * SCORES_STRIDE + first % SPAN_TOKENS..][places.clone()];
            let scales = side.scales[places.clone()].chunks_exact(S::LANES);
            for (scores, scales) in scores.chunks_exact_mut(S::LANES).zip(scales) {
                s.store(s.mul(s.load(scores), s.load(scales)), scores);
            }
        }
    }
}
