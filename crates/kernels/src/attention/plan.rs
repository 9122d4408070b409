//! How a job is computed, and cut into tasks.
//!
//! What changes results, namely the route and the segments, follows from the job alone. The number of threads
//! only decides how those are dealt to tasks, and how heads and queries are cut, which is always between two blocks.

use std::ops::Range;

use super::block::BLOCK_ROWS;
use super::cache::PAGE_TOKENS;
use super::job::Operands;
use super::mask::Extent;
use super::source::Source;
use crate::Precision;
use crate::ranges::{even_part_len, hull, overlap};

/// With more rows for each head of keys, arithmetic takes longer than memory, and it pays to transpose the caller's keys.
const MOST_ROWS_TO_STREAM: usize = BLOCK_ROWS / 2;
/// From this many rows and tokens, it pays to round the operands.
const LEAST_ROWS_TO_ROUND: usize = 48;
const LEAST_TOKENS_TO_ROUND: usize = 48;
/// More rows than this give all threads work without cutting the tokens.
const MOST_ROWS_IN_SEGMENTS: usize = 2 * BLOCK_ROWS;
const LEAST_SEGMENT_PAGES: usize = 4;
/// Memory stands idle between two segments. So there are more than a few only if they and the heads would give few threads work.
const FEW_SEGMENTS: usize = 8;
const ENOUGH_TASKS: usize = 64;
pub(super) const MOST_SEGMENTS: usize = 32;
/// The numbers in the partial results of all segments together.
const MOST_PARTIAL_NUMBERS: usize = 256 << 10;
/// The numbers in a task's queries and results together, which should stay in the second-level cache.
const MOST_TASK_NUMBERS: usize = 192 << 10;
/// Tasks differ in their cost, and threads in their speed.
const TASKS_PER_THREAD: usize = 4;
/// A number of a key or a value meets a row in f32, which takes as long as this many products of bytes.
const F32_COST: usize = 2;

/// How the rows meet a page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Route {
    /// With [several heads in a block](super::streamed), in f32 or in 16-bit integers.
    #[default]
    Streamed,
    /// In f32, as it lies in a cache.
    InPlace,
    /// In f32, on a copy with transposed keys.
    Widened,
    /// In bytes, which are rounded from such a copy.
    Rounded,
    /// In f32 on such a copy, with each row reading only the values that it has a share of. It is slow, but a value that is not
    /// finite then spoils no row that does not see it.
    Wary,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Plan {
    pub(super) route: Route,
    /// From the first token that any query sees to the last.
    seen: Range<usize>,
    /// Those are cut into so many *segments* of whole pages. Each has a softmax of its own, and they are merged at the end.
    pub(super) segments: usize,
    /// In multiply-adds of bytes.
    pub(super) cost: usize,
}

/// The size of a task. It has several segments, or several heads of keys, only if it has all queries.
#[derive(Clone, Copy)]
pub(super) struct Cuts {
    pub(super) segments: usize,
    pub(super) heads: usize,
    pub(super) queries: usize,
}

impl Plan {
    /// There is an extent for each row of the additive mask.
    pub(super) fn new(operands: &Operands<'_>, extents: &[Extent]) -> Self {
        let Operands { attention, shape, source, group, .. } = operands;
        let reach = |query| attention.mask.reach(operands.position(query), shape.tokens);
        let mut seen = reach(0).start..reach(operands.query_count().saturating_sub(1)).end;
        if attention.mask.additive.is_some() {
            seen = overlap(&hull(extents.iter().map(|extent| &extent.seen)), &seen);
        }

        let rows = operands.query_count().saturating_mul(*group);
        let may_round =
            attention.precision == Precision::Int8 && seen.len() >= LEAST_TOKENS_TO_ROUND;
        let route = match source {
            _ if may_round && rows >= LEAST_ROWS_TO_ROUND => Route::Rounded,
            _ if rows <= MOST_ROWS_TO_STREAM => Route::Streamed,
            Source::Cache(_) => Route::InPlace,
            Source::Borrowed { .. } => Route::Widened,
        };
        let most_segments = match rows {
            1..=MOST_ROWS_IN_SEGMENTS => (ENOUGH_TASKS / shape.heads)
                .clamp(FEW_SEGMENTS, MOST_SEGMENTS)
                .min(MOST_PARTIAL_NUMBERS / (rows * shape.heads) / shape.value_len),
            _ => 1,
        };
        // A power of two is the likeliest to be shared evenly among threads.
        let segments =
            1 << (pages(&seen).len() / LEAST_SEGMENT_PAGES).min(most_segments).max(1).ilog2();

        let most_seen = seen.len().min(attention.mask.window.unwrap_or(usize::MAX));
        let per_token = F32_COST * shape.heads * (shape.key_len + shape.value_len);
        // A query that sees nothing still has results to write.
        let cost = per_token.saturating_mul(rows).saturating_mul(most_seen.max(1));
        Self { route, seen, segments, cost }
    }

    /// The tokens of some segments.
    pub(super) fn tokens(&self, segments: Range<usize>) -> Range<usize> {
        let pages = pages(&self.seen);
        let start = |segment| (pages.start + pages.len() * segment / self.segments) * PAGE_TOKENS;
        overlap(&self.seen, &(start(segments.start)..start(segments.end)))
    }

    /// For a job that has queries, and enough work for this many `threads`.
    pub(super) fn cuts(&self, operands: &Operands<'_>, threads: usize) -> Cuts {
        let Operands { shape, group, .. } = *operands;
        let queries = operands.query_count();
        let numbers_per_row = operands.padded_key_len() + operands.padded_value_len();
        let most_rows = MOST_TASK_NUMBERS / numbers_per_row;
        let segments = self.segments;
        if segments > 1 || queries * group <= BLOCK_ROWS {
            // These are bound by memory, which is fastest if each thread reads one long run. So the heads are cut only
            // if the segments would leave a thread with much less than another.
            let is_even =
                segments.is_multiple_of(threads) || segments >= TASKS_PER_THREAD * threads;
            let runs = if is_even { threads } else { segments.min(threads.div_ceil(shape.heads)) };
            let padded_rows = (queries * group).next_multiple_of(BLOCK_ROWS);
            let most_heads =
                shape.heads.div_ceil(threads.div_ceil(runs)).min(most_rows / padded_rows);
            return Cuts {
                segments: segments.div_ceil(runs),
                heads: even_part_len(shape.heads, most_heads),
                queries,
            };
        }
        let tasks = if threads == 1 { 1 } else { TASKS_PER_THREAD * threads };
        let fills_blocks = |queries: &usize| (queries * group).is_multiple_of(BLOCK_ROWS);
        let step = (1..BLOCK_ROWS).find(fills_blocks).unwrap_or(BLOCK_ROWS);
        let parts = tasks.div_ceil(shape.heads).max((queries * group).div_ceil(most_rows));
        Cuts { segments, heads: 1, queries: queries.div_ceil(parts).next_multiple_of(step) }
    }
}

/// The numbers of the pages that hold some tokens.
fn pages(tokens: &Range<usize>) -> Range<usize> {
    tokens.start / PAGE_TOKENS..tokens.end.div_ceil(PAGE_TOKENS)
}
