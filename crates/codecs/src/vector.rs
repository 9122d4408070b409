//! Decoding into registers, for kernels that compute on a stream as it is.
//!
//! A stream is a run of *groups*, each a header and then its values. The unit of decoding is a
//! *block* of four vectors, `4 * S::LANES` values, and a group holds a whole number of blocks.

use std::ops::Range;

use packmat_simd::{MAX_LANES, Simd};

use crate::Codec;
pub use crate::{int8::I8, nuq::Nuq, sfp::Sfp};

/// The most values in a block, on any target.
pub const MAX_BLOCK: usize = 4 * MAX_LANES;

pub(crate) mod sealed {
    use crate::{Error, Target};

    #[allow(unreachable_pub, reason = "nameable only here, which seals `Format`")]
    pub trait Encoder {
        /// Whether the range is so narrow that a tensor needs a scale.
        const SCALED: bool = false;

        /// Encodes `values * factor`. `out` has the right size, and `factor` is 1 unless `SCALED`.
        fn encode(target: Target, values: &[f32], factor: f32, out: &mut [u8])
        -> Result<(), Error>;
    }
}

/// A [`Codec`] as a type.
pub trait Format: sealed::Encoder {
    /// The codec.
    const CODEC: Codec;
    /// The bits of one value.
    const BITS: usize;
    /// The values in a group; 1 if there are no headers.
    const GROUP: usize = 1;
    /// The bytes of a group's header.
    const HEADER_BYTES: usize = 0;
    /// The bytes of a whole group.
    const GROUP_BYTES: usize = Self::HEADER_BYTES + Self::GROUP * Self::BITS / 8;

    /// A header, in registers.
    type Header<S: Simd>: Copy;

    /// Reads the header at the start of `group`.
    fn header<S: Simd>(s: S, group: &[u8]) -> Self::Header<S>;

    /// Decodes the block at the start of `bytes`: exactly, and in order.
    fn decode<S: Simd>(s: S, header: Self::Header<S>, bytes: &[u8]) -> [S::F32; 4];

    /// Decodes a block in the order that is cheapest, and times [`gain`](Self::gain). A product
    /// arranges its other operand to match, once.
    #[inline(always)]
    fn decode_shuffled<S: Simd>(s: S, header: Self::Header<S>, bytes: &[u8]) -> [S::F32; 4] {
        Self::decode(s, header, bytes)
    }

    /// Which value of the block [`decode_shuffled`](Self::decode_shuffled) puts at `index`.
    #[inline(always)]
    fn shuffled_position<S: Simd>(index: usize) -> usize {
        index
    }

    /// The power of two that [`decode_shuffled`](Self::decode_shuffled) leaves in its results.
    #[inline(always)]
    fn gain<S: Simd>() -> f32 {
        1.0
    }
}

/// Work that is written once for all codecs. See [`Codec::with_format`].
pub trait WithFormat {
    /// What the work returns.
    type Output;

    /// Does the work.
    fn call<F: Format>(self) -> Self::Output;
}

/// Decodes the values `range` of a stream in order, a block at a time. The range must be whole
/// blocks, and for a codec with headers it must start at a multiple of the block length.
#[inline(always)]
pub fn for_each_block<S: Simd, F: Format>(
    s: S,
    bytes: &[u8],
    range: Range<usize>,
    mut f: impl FnMut([S::F32; 4]),
) {
    let block_bytes = 4 * S::LANES * F::BITS / 8;
    let mut position = range.start;
    while position < range.end {
        let group = &bytes[position / F::GROUP * F::GROUP_BYTES..];
        let skipped = position % F::GROUP;
        let left = range.end - position;
        let count = if F::GROUP == 1 { left } else { left.min(F::GROUP - skipped) };
        let header = F::header(s, group);
        let values = &group[F::HEADER_BYTES + skipped * F::BITS / 8..][..count * F::BITS / 8];
        for block in values.chunks_exact(block_bytes) {
            f(F::decode(s, header, block));
        }
        position += count;
    }
}

/// Decodes `out.len()` values from value `start` of a stream, times `scale`.
#[inline(always)]
pub fn decode_range<S: Simd, F: Format>(
    s: S,
    bytes: &[u8],
    start: usize,
    scale: f32,
    out: &mut [f32],
) {
    let block = 4 * S::LANES;
    let skipped = if F::GROUP == 1 { 0 } else { start % block };
    let (head, rest) = out.split_at_mut(((block - skipped) % block).min(out.len()));
    let (body, tail) = rest.split_at_mut(rest.len() / block * block);
    let whole = start + head.len()..start + head.len() + body.len();

    let mut blocks = body.chunks_exact_mut(block);
    for_each_block::<S, F>(
        s,
        bytes,
        whole.clone(),
        #[inline(always)]
        |values| {
            if let Some(to) = blocks.next() {
                store_scaled(s, values, scale, to);
            }
        },
    );

    // A block at either end may be cut short by the end of the stream, so decode a copy.
    for (first, skipped, part) in [(start - skipped, skipped, head), (whole.end, 0, tail)] {
        if part.is_empty() {
            continue;
        }
        let group = &bytes[first / F::GROUP * F::GROUP_BYTES..];
        let from = &group[F::HEADER_BYTES + first % F::GROUP * F::BITS / 8..];
        let (mut padded, mut decoded) = ([0; 4 * MAX_BLOCK], [0.0; MAX_BLOCK]);
        let from = if from.len() >= block * F::BITS / 8 {
            from
        } else {
            padded[..from.len()].copy_from_slice(from);
            &padded
        };
        store_scaled(s, F::decode(s, F::header(s, group), from), scale, &mut decoded);
        part.copy_from_slice(&decoded[skipped..][..part.len()]);
    }
}

#[inline(always)]
fn store_scaled<S: Simd>(s: S, mut values: [S::F32; 4], scale: f32, to: &mut [f32]) {
    // Multiplying by 1 would change the bits of a signalling NaN.
    if scale.to_bits() != 1f32.to_bits() {
        for value in &mut values {
            *value = s.mul(*value, s.splat(scale));
        }
    }
    for i in 0..4 {
        s.store(values[i], &mut to[i * S::LANES..]);
    }
}

/// Two vectors of bf16 as f32: the even and the odd values of the first, then of the second.
#[inline(always)]
pub(crate) fn split_bf16<S: Simd>(s: S, [a, b]: [S::Int; 2]) -> [S::F32; 4] {
    let upper = s.splat_u32(0xFFFF_0000);
    [
        s.as_f32(s.shl_u32(a, 16)),
        s.as_f32(s.and(a, upper)),
        s.as_f32(s.shl_u32(b, 16)),
        s.as_f32(s.and(b, upper)),
    ]
}

/// `[f(0), f(1), f(2), f(3)]`, certain to be inlined.
#[inline(always)]
pub(crate) fn four<T>(f: impl Fn(usize) -> T) -> [T; 4] {
    [f(0), f(1), f(2), f(3)]
}
