//! Some rows, and all that they keep from one page to the next.
//!
//! A *row* is one head of one token's query. Those of a block share one head of keys and values, unless they are
//! [streamed](super::streamed).

use std::ops::Range;

use packmat_simd::{Columns, Extras, Kernel, MAX_LANES, Simd};

use super::bytes::RoundedQueries;
use super::cache::PAGE_TOKENS;
use super::job::Operands;
use super::mask::Extent;
use super::results::{Results, normaliser, partial_len};
use super::softmax::Softmax;
use super::streamed::Shorts;
use crate::ranges::{hull, overlap};
use crate::scratch::Words;
use crate::slices::{copy_scaled, largest_magnitude_or_nan, prefetch_lines, prefetch_values};

/// A multiple of the rows of every tile.
pub(super) const BLOCK_ROWS: usize = 24;

/// Those, in whole vectors.
pub(super) const ROW_LANES: usize = BLOCK_ROWS.next_multiple_of(MAX_LANES);

/// A number for each row of a block.
pub(super) type PerRow = [f32; ROW_LANES];

/// The scores of a block and a page are all that is ever kept of them.
#[repr(align(64))]
pub(super) struct Scores(pub(super) [[f32; PAGE_TOKENS]; BLOCK_ROWS]);

impl Default for Scores {
    fn default() -> Self {
        Self([[0.0; _]; _])
    }
}

pub(super) struct Row {
    pub(super) query: usize,
    pub(super) head: usize,
    /// From the first token that it sees to the last.
    pub(super) seen: Range<usize>,
    /// Its row of the additive mask, if that has anything but zeros for those tokens.
    pub(super) biases: Option<usize>,
}

#[derive(Default)]
pub(super) struct Block {
    /// The heads of keys and values that its rows use. Each serves equally many, which follow each other.
    pub(super) heads: Range<usize>,
    pub(super) rows: Vec<Row>,
    /// From the first token that any row sees to the last.
    pub(super) seen: Range<usize>,
    /// The tokens whose scores go to the softmax as they are, in all rows. Padding is not considered.
    pub(super) plain: Range<usize>,
    /// Each row's query, scaled and padded with zeros.
    pub(super) queries: Words,
    pub(super) rounded: RoundedQueries,
    pub(super) shorts: Shorts,
    pub(super) softmax: Softmax<PerRow>,
    /// Each row's sum of values times shares, padded.
    pub(super) gathered: Words,
}

impl Row {
    /// It sees none but `tokens`.
    #[inline(always)]
    pub(super) fn new(
        operands: &Operands<'_>,
        extents: &[Extent],
        [query, head]: [usize; 2],
        tokens: &Range<usize>,
    ) -> Self {
        let reach = operands.attention.mask.reach(operands.position(query), operands.shape.tokens);
        let mut row = Self { query, head, seen: overlap(&reach, tokens), biases: None };
        let queries = operands.query_count();
        let mask_row = if extents.len() == queries { query } else { head * queries + query };
        if let Some(extent) = extents.get(mask_row) {
            row.seen = overlap(&extent.seen, &row.seen);
            row.biases = extent.has_biases.then_some(mask_row);
        }
        row
    }
}

impl Block {
    /// Prepares its rows, which have met no token yet.
    pub(super) fn start(&mut self, operands: &Operands<'_>) {
        self.seen = hull(self.rows.iter().map(|row| &row.seen));
        let attention = &operands.attention;
        let is_adjusted = attention.soft_cap.is_some()
            || attention.distance_slopes().is_some()
            || self.rows.iter().any(|row| row.biases.is_some());
        let plain = if is_adjusted { 0..0 } else { self.seen.clone() };
        self.plain = self.rows.iter().fold(plain, |plain, row| overlap(&row.seen, &plain));
        self.softmax = Softmax::default();

        let len = operands.padded_value_len();
        self.gathered.resize(BLOCK_ROWS * len)[..self.rows.len() * len].fill(0.0);
        let queries = self.queries.resize(ROW_LANES * operands.padded_key_len());
        attention.target.run(ReadQueries { operands, rows: &self.rows, queries });
    }

    /// The rows of some of its heads.
    #[inline(always)]
    pub(super) fn rows_of(&self, heads: Range<usize>) -> Range<usize> {
        let rows_per_head = self.rows.len() / self.heads.len();
        let start = |head| (head - self.heads.start) * rows_per_head;
        start(heads.start)..start(heads.end)
    }

    /// In the page from token `first` on, from the first token that any row sees to the last. There are none if
    /// no row sees any.
    #[inline(always)]
    pub(super) fn places(&self, operands: &Operands<'_>, first: usize) -> Option<Range<usize>> {
        let mask = &operands.attention.mask;
        let tokens = overlap(&self.seen, &(first..first + PAGE_TOKENS));
        mask.runs(tokens.clone()).next()?;
        let sees_some = |row: &Row| {
            let tokens = overlap(&row.seen, &tokens);
            match mask.additive.zip(row.biases) {
                Some((mask, mask_row)) => !mask.extent(mask_row, tokens).seen.is_empty(),
                None => !tokens.is_empty(),
            }
        };
        self.rows.iter().any(sees_some).then(|| tokens.start - first..tokens.end - first)
    }

    /// Writes the results of its rows to `out`, which starts with the query and the head in `origin`. It tells
    /// whether all that they have gathered is finite.
    pub(super) fn finish(
        &self,
        operands: &Operands<'_>,
        kind: Results,
        origin: [usize; 2],
        out: Columns<'_, f32>,
    ) -> bool {
        operands.attention.target.run(WriteResults { operands, block: self, kind, origin, out })
    }
}

struct ReadQueries<'a> {
    operands: &'a Operands<'a>,
    rows: &'a [Row],
    queries: &'a mut [f32],
}

impl Kernel for ReadQueries<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { operands, rows, queries } = self;
        let len = operands.shape.key_len;
        let factor = operands.query_factor();
        // One head's queries lie too far apart for the CPU to foresee them.
        let queries_ahead = BLOCK_ROWS.div_ceil(operands.group);
        for (row, query) in rows.iter().zip(queries.chunks_exact_mut(operands.padded_key_len())) {
            let lines = operands.queries.lines(row.head, row.query);
            let ahead =
                lines.bytes.stride.wrapping_mul(queries_ahead).min(lines.bytes.values.len());
            prefetch_lines(s, lines.bytes.values, ahead..ahead + lines.number.size_of(len));
            let (query, padding) = query.split_at_mut(len);
            lines.widen(s, 0, factor, query);
            if !padding.is_empty() {
                padding.fill(0.0);
            }
        }
    }
}

struct WriteResults<'a> {
    operands: &'a Operands<'a>,
    block: &'a Block,
    kind: Results,
    origin: [usize; 2],
    out: Columns<'a, f32>,
}

impl Kernel for WriteResults<'_> {
    type Output = bool;
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> bool {
        let Self { operands, block, kind, origin: [first_query, first_head], mut out } = self;
        let len = operands.shape.value_len;
        let queries_ahead = BLOCK_ROWS.div_ceil(operands.group);
        let all_gathered = block.gathered.get().chunks_exact(operands.padded_value_len());
        for (index, (row, gathered)) in block.rows.iter().zip(all_gathered).enumerate() {
            let softmax = block.softmax.of_row(index);
            let [query, head] = [row.query - first_query, row.head - first_head];
            if kind == Results::Partial {
                let width = partial_len(operands);
                let partial = &mut out.row(query)[head * width..][..width];
                partial[..len].copy_from_slice(&gathered[..len]);
                partial[len..].copy_from_slice(&[softmax.largest, softmax.total]);
                continue;
            }
            let columns = head * len..(head + 1) * len;
            if query + queries_ahead < out.rows() {
                prefetch_values(s, out.row(query + queries_ahead), columns.clone());
            }
            let factor = normaliser(operands, row.head, softmax);
            copy_scaled(s, &gathered[..len], factor, &mut out.row(query)[columns]);
        }
        largest_magnitude_or_nan(
            &block.gathered.get()[..block.rows.len() * operands.padded_value_len()],
        )
        .is_finite()
    }
}
