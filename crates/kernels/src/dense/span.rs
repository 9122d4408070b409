//! Walking along several rows of weights at once, group by group and block by block.

use std::ops::Range;

use packmat_codecs::vector::Format;
use packmat_simd::Simd;

/// The blocks and the bytes of a group. Without headers, each block counts as one.
#[inline(always)]
pub(super) fn geometry<S: Simd, F: Format>() -> (usize, usize) {
    let block = 4 * S::LANES;
    if F::GROUP == 1 { (1, block * F::GROUP_BYTES) } else { (F::GROUP / block, F::GROUP_BYTES) }
}

/// How many bytes ahead the weights are asked for.
#[derive(Clone, Copy)]
pub(super) enum Prefetch {
    FirstLevel(usize),
    SecondLevel(usize),
}

impl Prefetch {
    #[inline(always)]
    fn after<S: Simd>(self, s: S, bytes: &[u8]) {
        for line in 0..bytes.len().div_ceil(64) {
            match self {
                Self::FirstLevel(ahead) => s.prefetch(bytes, ahead + 64 * line),
                Self::SecondLevel(ahead) => s.prefetch_far(bytes, ahead + 64 * line),
            }
        }
    }
}

/// The same stretch of `R` rows.
pub(super) struct Span<'a, const R: usize> {
    /// Whole groups, as many in each row. That lets one bounds check serve all.
    rows: [&'a [u8]; R],
    /// Where the next group starts.
    offset: usize,
    /// Counted from there.
    blocks: Range<usize>,
    inputs: &'a [f32],
    prefetch: Prefetch,
}

/// The part of a span that lies in one group, or all of it if there are no headers.
pub(super) struct Run<'a, const R: usize> {
    /// Each starts at its header.
    pub(super) groups: [&'a [u8]; R],
    blocks: Range<usize>,
    inputs: &'a [f32],
    prefetch: Prefetch,
}

impl<'a, const R: usize> Span<'a, R> {
    /// Each of `rows` starts at a header, from which `blocks` are counted.
    #[inline(always)]
    pub(super) fn new<S: Simd, F: Format>(
        mut rows: [&'a [u8]; R],
        blocks: Range<usize>,
        inputs: &'a [f32],
        prefetch: Prefetch,
    ) -> Self {
        let (group_blocks, group_bytes) = geometry::<S, F>();
        for r in 0..R {
            rows[r] = &rows[r][..blocks.end.div_ceil(group_blocks) * group_bytes];
        }
        Self { rows, offset: 0, blocks, inputs, prefetch }
    }

    /// Takes the next run. A block of inputs is `words` long.
    #[inline(always)]
    pub(super) fn next<S: Simd, F: Format>(&mut self, s: S, words: usize) -> Option<Run<'a, R>> {
        let (group_blocks, group_bytes) = geometry::<S, F>();
        let (most, len) = if F::GROUP == 1 {
            (self.blocks.end, self.rows[0].len())
        } else {
            (group_blocks, group_bytes)
        };
        if self.blocks.end == 0 {
            return None;
        }
        let blocks = self.blocks.start..self.blocks.end.min(most);
        let (inputs, rest) = self.inputs.split_at((blocks.end - blocks.start) * words);
        let mut groups = self.rows;
        for r in 0..R {
            groups[r] = &self.rows[r][self.offset..][..len];
            if F::GROUP > 1 {
                self.prefetch.after(s, groups[r]);
            }
        }
        (self.offset, self.blocks, self.inputs) =
            (self.offset + len, 0..self.blocks.end - blocks.end, rest);
        Some(Run { groups, blocks, inputs, prefetch: self.prefetch })
    }
}

impl<const R: usize> Run<'_, R> {
    /// Shows `f` each block, row by row: the row, the block's bytes and its inputs.
    #[inline(always)]
    pub(super) fn for_each_block<S: Simd, F: Format>(
        &self,
        s: S,
        words: usize,
        mut f: impl FnMut(usize, &[u8], &[f32]),
    ) {
        let (block_bytes, mut inputs) = (4 * S::LANES * F::BITS / 8, self.inputs);
        let mut offset = F::HEADER_BYTES + self.blocks.start * block_bytes;
        while let Some((used, rest)) = inputs.split_at_checked(words) {
            for r in 0..R {
                let block = &self.groups[r][offset..][..block_bytes];
                if F::GROUP == 1 {
                    self.prefetch.after(s, block);
                }
                f(r, block, used);
            }
            (offset, inputs) = (offset + block_bytes, rest);
        }
    }
}
