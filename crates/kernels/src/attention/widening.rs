//! Copying a page to f32.

use std::ops::Range;

use packmat_simd::{Extras, Kernel, Simd};

use super::cache::PAGE_TOKENS;
use super::job::Operands;
use super::lines::Lines;
use super::page::{Page, PageSide};
use super::slab::{Corrections, Side};
use super::source::Source;
use crate::scratch::Words;
use crate::slices::{combine, transpose};
use crate::small_product::COLUMN_MULTIPLE;

/// Room for a page in f32.
#[derive(Default)]
pub(super) struct PageBuffers {
    transposed_keys: Words,
    rows: Words,
}

impl PageBuffers {
    /// The copy is in f32 with transposed keys, and has zeros for padding and after the last token.
    #[inline(always)]
    pub(super) fn widen<'a>(
        &'a mut self,
        operands: &Operands<'_>,
        first: usize,
        page: Page<'_>,
    ) -> Page<'a> {
        let target = operands.attention.target;
        let len = operands.padded_key_len();
        let keys = self.transposed_keys.resize(len * PAGE_TOKENS);
        if let Source::Cache(_) = operands.source {
            let tokens = operands.tokens_of_page(first);
            target.run(WidenTransposedKeys { operands, side: page.keys, tokens, out: keys });
        } else {
            let rows = widen_rows(operands, Side::Keys, first, page.keys, &mut self.rows);
            transpose(target, rows, len, [PAGE_TOKENS, len], keys);
        }
        let values = widen_rows(operands, Side::Values, first, page.values, &mut self.rows);
        Page {
            keys: of_f32(keys, PAGE_TOKENS),
            values: of_f32(values, operands.padded_value_len()),
        }
    }

    /// Such a copy of one side that has a line for each token, and keeps that.
    pub(super) fn widen_side(
        &mut self,
        operands: &Operands<'_>,
        side: Side,
        first: usize,
        from: PageSide<'_>,
    ) -> Lines<'_> {
        let rows = widen_rows(operands, side, first, from, &mut self.rows);
        Lines::of_f32(rows, operands.padded_len(side))
    }
}

fn widen_rows<'a>(
    operands: &Operands<'_>,
    side: Side,
    first: usize,
    from: PageSide<'_>,
    buffer: &'a mut Words,
) -> &'a [f32] {
    let out = buffer.resize(PAGE_TOKENS * operands.padded_len(side));
    let (tokens, len) = (operands.tokens_of_page(first), operands.shape.len(side));
    operands.attention.target.run(WidenRows { operands, side: from, tokens, len, out });
    out
}

fn of_f32(values: &[f32], stride: usize) -> PageSide<'_> {
    PageSide {
        lines: Lines::of_f32(values, stride),
        picks: None,
        corrections: None,
        upcoming: None,
    }
}

/// Writes a padded row of f32 for each token of a page.
struct WidenRows<'a> {
    operands: &'a Operands<'a>,
    side: PageSide<'a>,
    /// Those of the page that exist.
    tokens: Range<usize>,
    len: usize,
    out: &'a mut [f32],
}

impl Kernel for WidenRows<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self {
            operands,
            side: PageSide { lines, picks, corrections, upcoming },
            tokens,
            len,
            out,
        } = self;
        let is_padding = operands.attention.mask.is_padding;
        for (place, row) in out.chunks_exact_mut(len.next_multiple_of(COLUMN_MULTIPLE)).enumerate()
        {
            let token = tokens.start + place;
            let exists =
                token < tokens.end && is_padding.is_none_or(|is_padding| !is_padding[token]);
            let line = match picks {
                Some(picks) if exists => usize::try_from(picks[place]).ok(),
                _ => exists.then_some(place),
            };
            let Some(line) = line else {
                row.fill(0.0);
                continue;
            };
            if let Some(upcoming) = upcoming {
                upcoming
                    .during(PAGE_TOKENS, lines.bytes.stride, 0..lines.number.size_of(len))
                    .at(s, place);
            }
            let (row, padding) = row.split_at_mut(len);
            lines.widen(s, line, corrections.map_or(1.0, |own| own.scales[place]), row);
            if let Some(corrections) = corrections {
                corrections
                    .outliers
                    .lines()
                    .for_each(|(channel, numbers)| row[channel] += numbers[place]);
            }
            if !padding.is_empty() {
                padding.fill(0.0);
            }
        }
    }
}

/// Writes the keys of a cache's page in f32, with a line for each channel of a padded key.
struct WidenTransposedKeys<'a> {
    operands: &'a Operands<'a>,
    side: PageSide<'a>,
    /// Those of the page that exist.
    tokens: Range<usize>,
    out: &'a mut [f32],
}

impl Kernel for WidenTransposedKeys<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { operands, side: PageSide { lines, corrections, upcoming, .. }, tokens, out } =
            self;
        let (out, padding) =
            out.as_chunks_mut::<PAGE_TOKENS>().0.split_at_mut(operands.shape.key_len);
        padding.as_flattened_mut().fill(0.0);
        for (channel, line) in out.iter_mut().enumerate() {
            if let Some(upcoming) = upcoming {
                upcoming
                    .during(operands.shape.key_len, lines.bytes.stride, 0..lines.bytes.stride)
                    .at(s, channel);
            }
            lines.widen(s, channel, 1.0, line);
            if let Some(Corrections { scales, .. }) = corrections {
                combine(
                    s,
                    line,
                    scales,
                    #[inline(always)]
                    |number, scale| s.mul(number, scale),
                );
            }
        }
        for (channel, numbers) in corrections.iter().flat_map(|own| own.outliers.lines()) {
            out[channel].iter_mut().zip(numbers).for_each(|(sum, number)| *sum += number);
        }

        let runs = operands.attention.mask.runs(tokens.clone());
        let page_end = tokens.start + PAGE_TOKENS;
        let mut gap_start = 0;
        for run in runs.chain(std::iter::once(page_end..page_end)) {
            let gap = gap_start..run.start - tokens.start;
            if !gap.is_empty() {
                out.iter_mut().for_each(|line| line[gap.clone()].fill(0.0));
            }
            gap_start = run.end - tokens.start;
        }
    }
}
