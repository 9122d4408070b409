//! Copying a page to f32.

use std::ops::Range;

use packmat_simd::{Extras, Kernel, Simd};

use super::cache::PAGE_TOKENS;
use super::job::Operands;
use super::lines::Lines;
use super::page::{Page, PageSide};
use super::plan::Route;
use super::slab::Corrections;
use super::source::Source;
use crate::scratch::Words;
use crate::slices::{combine, transpose};
use crate::small_product::COLUMN_MULTIPLE;

/// Room for a page in f32.
#[derive(Default)]
pub(super) struct PageBuffers {
    keys: Words,
    transposed_keys: Words,
    values: Words,
}

impl PageBuffers {
    /// In place, it copies only what cannot be multiplied as it lies. On the other routes the result is in f32 with
    /// transposed keys, and has zeros for padding and after the last token.
    #[inline(always)]
    pub(super) fn widen<'a>(
        &'a mut self,
        operands: &Operands<'_>,
        route: Route,
        first: usize,
        page: &mut Page<'a>,
    ) {
        let target = operands.attention.target;
        let tokens = first..operands.shape.tokens.min(first + PAGE_TOKENS);
        let must_widen = |side: &PageSide<'_>, len: usize| {
            let is_padded =
                matches!(operands.source, Source::Cache(_)) || len.is_multiple_of(COLUMN_MULTIPLE);
            route != Route::InPlace
                || !is_padded
                || side.picks.is_some()
                || side.lines.number.block_len() > 1
        };
        let widen_rows = |side: &mut PageSide<'a>, len: usize, buffer: &'a mut Words| {
            let stride = len.next_multiple_of(COLUMN_MULTIPLE);
            let out = buffer.resize(PAGE_TOKENS * stride);
            target.run(WidenRows { operands, side: *side, tokens: tokens.clone(), len, out });
            *side = of_f32(out, stride);
        };

        if must_widen(&page.values, operands.shape.value_len) {
            widen_rows(&mut page.values, operands.shape.value_len, &mut self.values);
        }
        if !must_widen(&page.keys, operands.shape.key_len) {
            return;
        }
        let len = operands.padded_key_len();
        let out = self.transposed_keys.resize(len * PAGE_TOKENS);
        if page.has_transposed_keys {
            target.run(WidenTransposedKeys { operands, side: page.keys, tokens, out });
        } else {
            widen_rows(&mut page.keys, operands.shape.key_len, &mut self.keys);
            if route == Route::InPlace {
                return;
            }
            let rows = bytemuck::cast_slice(page.keys.lines.bytes.values);
            transpose(target, rows, len, [PAGE_TOKENS, len], out);
        }
        (page.keys, page.has_transposed_keys) = (of_f32(out, PAGE_TOKENS), true);
    }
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
