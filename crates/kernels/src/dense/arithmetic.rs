//! The inner loops of the fused route: one in f32 for every codec, and two in integers.

use std::marker::PhantomData;
use std::ops::Range;

use packmat_codecs::vector::{Format, I8, MAX_BLOCK, Nuq};
use packmat_simd::Simd;

use super::rounding::{self, pack_pairs};

/// A way to multiply stored weights with prepared inputs.
pub(super) trait Arithmetic {
    type Format: Format;
    /// Memory that [`multiply`](Self::multiply) reuses.
    type State: Default;
    /// The vectors that a block of inputs takes.
    const VECTORS: usize;

    /// The most values in a span: a whole number of groups.
    fn span<S: Simd>() -> usize;

    /// Which value of a block is multiplied at `index`.
    #[inline(always)]
    fn position<S: Simd>(index: usize) -> usize {
        Self::Format::shuffled_position::<S>(index)
    }

    /// What to multiply an input row by before, and its sums after.
    fn input_scale<S: Simd>(s: S, row: &[f32]) -> (f32, f32);

    #[inline(always)]
    fn store_inputs<S: Simd>(s: S, ordered: &[f32; MAX_BLOCK], gain: f32, to: &mut [f32]) {
        for v in 0..Self::VECTORS {
            let vector = if Self::VECTORS == 4 {
                s.mul(s.load(&ordered[v * S::LANES..]), s.splat(gain))
            } else {
                pack_pairs(s, &ordered[2 * v * S::LANES..], gain)
            };
            s.store(vector, &mut to[v * S::LANES..]);
        }
    }

    fn multiply<S: Simd, const R: usize, const M: usize>(
        s: S,
        span: Span<'_, R>,
        state: &mut Self::State,
    ) -> [[f32; R]; M];
}

/// The blocks and the bytes of a group. Without headers, each block counts as one.
#[inline(always)]
pub(super) fn geometry<S: Simd, F: Format>() -> (usize, usize) {
    let block = 4 * S::LANES;
    if F::GROUP == 1 { (1, block * F::GROUP_BYTES) } else { (F::GROUP / block, F::GROUP_BYTES) }
}

/// The same stretch of `R` rows.
pub(super) struct Span<'a, const R: usize> {
    /// Each starts at a header.
    pub(super) groups: [&'a [u8]; R],
    /// Counted from that header.
    pub(super) blocks: Range<usize>,
    pub(super) inputs: &'a [f32],
    /// How many bytes ahead to prefetch.
    pub(super) ahead: usize,
}

/// The part of a span that lies in one group, or all of it if there are no headers.
struct Run<'a, const R: usize> {
    headers: [&'a [u8]; R],
    values: [&'a [u8]; R],
    inputs: &'a [f32],
    ahead: usize,
}

impl<'a, const R: usize> Span<'a, R> {
    /// Takes the next run. A block of inputs is `words` long.
    #[inline(always)]
    fn next<S: Simd, F: Format>(&mut self, s: S, words: usize) -> Option<Run<'a, R>> {
        if self.blocks.is_empty() {
            return None;
        }
        let block_bytes = 4 * S::LANES * F::BITS / 8;
        let (group_blocks, group_bytes) = geometry::<S, F>();
        let (offset, first) =
            (self.blocks.start / group_blocks * group_bytes, self.blocks.start % group_blocks);
        let count = if F::GROUP == 1 {
            self.blocks.len()
        } else {
            self.blocks.len().min(group_blocks - first)
        };
        let (inputs, rest) = self.inputs.split_at(count * words);
        let mut run = Run { headers: self.groups, values: self.groups, inputs, ahead: self.ahead };
        for r in 0..R {
            let group =
                &self.groups[r][offset..offset + F::HEADER_BYTES + (first + count) * block_bytes];
            run.headers[r] = &group[..F::HEADER_BYTES];
            run.values[r] = &group[F::HEADER_BYTES + first * block_bytes..];
            if F::GROUP > 1 {
                for line in 0..group_bytes.div_ceil(64) {
                    s.prefetch(group, self.ahead + 64 * line);
                }
            }
        }
        (self.blocks.start, self.inputs) = (self.blocks.start + count, rest);
        Some(run)
    }
}

impl<const R: usize> Run<'_, R> {
    /// Shows `f` each block's bytes in every row, and its inputs.
    #[inline(always)]
    fn for_each_block<S: Simd, F: Format>(
        &self,
        s: S,
        words: usize,
        mut f: impl FnMut([&[u8]; R], &[f32]),
    ) {
        let block_bytes = 4 * S::LANES * F::BITS / 8;
        let (mut values, mut inputs) = (self.values, self.inputs);
        while values[0].len() >= block_bytes && inputs.len() >= words {
            let mut blocks = values;
            for r in 0..R {
                (blocks[r], values[r]) = values[r].split_at(block_bytes);
                if F::GROUP == 1 {
                    for line in 0..block_bytes.div_ceil(64) {
                        s.prefetch(blocks[r], self.ahead + 64 * line);
                    }
                }
            }
            f(blocks, &inputs[..words]);
            inputs = &inputs[words..];
        }
    }
}

/// The sum of each vector's lanes.
#[inline(always)]
fn sum_lanes<S: Simd, const R: usize, const M: usize>(
    s: S,
    vectors: [[S::F32; R]; M],
) -> [[f32; R]; M] {
    let mut sums = [[0.0; R]; M];
    for first in (0..R * M).step_by(4) {
        let mut four = [s.splat(0.0); 4];
        for i in 0..4.min(R * M - first) {
            four[i] = vectors[(first + i) / R][(first + i) % R];
        }
        let four = s.sum4(four);
        for i in 0..4.min(R * M - first) {
            sums[(first + i) / R][(first + i) % R] = four[i];
        }
    }
    sums
}

/// Decodes to f32 and multiplies in f32.
pub(super) struct Exact<F>(PhantomData<F>);

impl<F: Format> Arithmetic for Exact<F> {
    type Format = F;
    type State = ();
    const VECTORS: usize = 4;

    #[inline(always)]
    fn span<S: Simd>() -> usize {
        // A lane adds this many products in turn, for an error near 3e-7.
        const CHAIN: usize = 256;
        CHAIN * S::LANES
    }

    #[inline(always)]
    fn input_scale<S: Simd>(_: S, _: &[f32]) -> (f32, f32) {
        (F::gain::<S>().recip(), 1.0)
    }

    #[inline(always)]
    fn multiply<S: Simd, const R: usize, const M: usize>(
        s: S,
        mut span: Span<'_, R>,
        (): &mut (),
    ) -> [[f32; R]; M] {
        let words = M * 4 * S::LANES;
        let mut sums = [[s.splat(0.0); R]; M];
        while let Some(run) = span.next::<S, F>(s, words) {
            let mut headers = [F::header(s, run.headers[0]); R];
            for r in 1..R {
                headers[r] = F::header(s, run.headers[r]);
            }
            run.for_each_block::<S, F>(
                s,
                words,
                #[inline(always)]
                |blocks, inputs| {
                    for r in 0..R {
                        let weights = F::decode_shuffled(s, headers[r], blocks[r]);
                        for v in 0..4 {
                            for m in 0..M {
                                sums[m][r] = s.mul_add(
                                    weights[v],
                                    s.load(&inputs[(4 * m + v) * S::LANES..]),
                                    sums[m][r],
                                );
                            }
                        }
                    }
                },
            );
        }
        sum_lanes(s, sums)
    }
}

#[inline(always)]
fn add_products<S: Simd, const R: usize, const M: usize>(
    s: S,
    weights: [S::Int; 2],
    inputs: &[f32],
    sums: &mut [[S::Int; R]; M],
    r: usize,
) {
    for v in 0..2 {
        for m in 0..M {
            sums[m][r] =
                s.dot_i16(weights[v], s.load_int(&inputs[(2 * m + v) * S::LANES..]), sums[m][r]);
        }
    }
}

/// Multiplies I8's bytes with 16-bit inputs, and applies step and zero point once per group.
pub(super) struct FastI8;

impl Arithmetic for FastI8 {
    type Format = I8;
    type State = ();
    const VECTORS: usize = 2;

    #[inline(always)]
    fn span<S: Simd>() -> usize {
        1 << 20
    }

    #[inline(always)]
    fn position<S: Simd>(index: usize) -> usize {
        let (vector, lane) = (index / S::LANES, index % S::LANES);
        2 * (vector / 2 * S::LANES + lane) + vector % 2
    }

    #[inline(always)]
    fn input_scale<S: Simd>(s: S, row: &[f32]) -> (f32, f32) {
        rounding::scale_by_sums(s, row, I8::GROUP, 128)
    }

    #[inline(always)]
    fn multiply<S: Simd, const R: usize, const M: usize>(
        s: S,
        mut span: Span<'_, R>,
        (): &mut (),
    ) -> [[f32; R]; M] {
        let words = M * 2 * S::LANES;
        let mut totals = [[s.splat(0.0); R]; M];
        while let Some(run) = span.next::<S, I8>(s, words) {
            let (mut sums, mut input_sums) = ([[s.splat_u32(0); R]; M], [[s.splat_u32(0)]; M]);
            run.for_each_block::<S, I8>(
                s,
                words,
                #[inline(always)]
                |blocks, inputs| {
                    add_products(s, [s.splat_u32(0x0001_0001); 2], inputs, &mut input_sums, 0);
                    for r in 0..R {
                        let weights = [
                            s.load_i8_as_i16(blocks[r]),
                            s.load_i8_as_i16(&blocks[r][2 * S::LANES..]),
                        ];
                        add_products(s, weights, inputs, &mut sums, r);
                    }
                },
            );
            for r in 0..R {
                let [step, offset] = I8::header(s, run.headers[r]);
                for m in 0..M {
                    let total = s.mul_add(s.i32_to_f32(input_sums[m][0]), offset, totals[m][r]);
                    totals[m][r] = s.mul_add(s.i32_to_f32(sums[m][r]), step, total);
                }
            }
        }
        sum_lanes(s, totals)
    }
}

/// Turns NUQ's tables into integers with one scale per span, and multiplies with 16-bit inputs.
pub(super) struct FastNuq;

const SPAN_GROUPS: usize = 16;
type Tables = [[u8; 16]; SPAN_GROUPS];

impl FastNuq {
    /// The groups whose products are added as integers.
    #[inline(always)]
    fn integer_groups<S: Simd>() -> usize {
        (S::LANES / 4).max(1)
    }
}

impl Arithmetic for FastNuq {
    type Format = Nuq;
    /// For each row, its tables as stored and as integers.
    type State = ([Tables; 4], [[Tables; 2]; 4]);
    const VECTORS: usize = 2;

    #[inline(always)]
    fn span<S: Simd>() -> usize {
        SPAN_GROUPS * Nuq::GROUP
    }

    #[inline(always)]
    fn input_scale<S: Simd>(s: S, row: &[f32]) -> (f32, f32) {
        rounding::scale_by_sums(
            s,
            row,
            Self::integer_groups::<S>() * Nuq::GROUP / S::LANES,
            Nuq::INTEGER_LIMIT,
        )
    }

    #[inline(always)]
    fn multiply<S: Simd, const R: usize, const M: usize>(
        s: S,
        mut span: Span<'_, R>,
        (stored, planes): &mut Self::State,
    ) -> [[f32; R]; M] {
        let (words, count) =
            (M * 2 * S::LANES, span.blocks.end.div_ceil(geometry::<S, Nuq>().0).min(SPAN_GROUPS));
        for r in 0..R {
            for group in 0..count {
                stored[r][group].copy_from_slice(&span.groups[r][group * Nuq::GROUP_BYTES..][..16]);
            }
        }
        let mut units = [0.0; R];
        for r in 0..R {
            units[r] = Nuq::integer_tables(s, &stored[r], count, &mut planes[r]);
        }

        let mut totals = [[s.splat(0.0); R]; M];
        for first in (0..count).step_by(Self::integer_groups::<S>()) {
            let mut sums = [[s.splat_u32(0); R]; M];
            for group in first..count.min(first + Self::integer_groups::<S>()) {
                let Some(run) = span.next::<S, Nuq>(s, words) else { break };
                let mut tables = [[s.table(&[0; 16]); 2]; R];
                for r in 0..R {
                    tables[r] = [s.table(&planes[r][0][group]), s.table(&planes[r][1][group])];
                }
                run.for_each_block::<S, Nuq>(
                    s,
                    words,
                    #[inline(always)]
                    |blocks, inputs| {
                        for r in 0..R {
                            let indices = s.load_nibbles(blocks[r]);
                            let weights = s.zip_u8(
                                s.lookup(tables[r][0], indices),
                                s.lookup(tables[r][1], indices),
                            );
                            add_products(s, weights, inputs, &mut sums, r);
                        }
                    },
                );
            }
            for r in 0..R {
                for m in 0..M {
                    totals[m][r] =
                        s.mul_add(s.i32_to_f32(sums[m][r]), s.splat(units[r]), totals[m][r]);
                }
            }
        }
        sum_lanes(s, totals)
    }
}
