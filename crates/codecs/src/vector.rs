//! Decoding into registers, for kernels that compute on a stream as it is.
//!
//! A stream is a run of *groups*, each a header and then its values. The unit of decoding is a
//! *block* of four vectors, `4 * S::LANES` values, and a group holds a whole number of blocks.

use packmat_simd::{MAX_LANES, Simd};

use crate::Codec;
pub use crate::int8::I8;
pub use crate::nuq::{IntegerCentres, Nuq};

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

/// Decodes `out.len()` values from value `start` of a stream, times `scale`.
///
/// With `SHUFFLED` they come in any order, and times [`Format::gain`] too.
#[inline(always)]
pub fn decode_range<S: Simd, F: Format, const SHUFFLED: bool>(
    s: S,
    bytes: &[u8],
    start: usize,
    scale: f32,
    out: &mut [f32],
) {
    let (block, block_bytes) = (4 * S::LANES, 4 * S::LANES * F::BITS / 8);
    let skipped = if F::GROUP == 1 { 0 } else { start % block };
    let (head, rest) = out.split_at_mut(((block - skipped) % block).min(out.len()));
    let (mut body, tail) = rest.split_at_mut(rest.len() / block * block);

    let mut position = start + head.len();
    while !body.is_empty() {
        let (group, skipped) =
            (&bytes[position / F::GROUP * F::GROUP_BYTES..], position % F::GROUP);
        let count = if F::GROUP == 1 { body.len() } else { body.len().min(F::GROUP - skipped) };
        let (header, (run, rest)) = (F::header(s, group), body.split_at_mut(count));
        let values = &group[F::HEADER_BYTES + skipped * F::BITS / 8..][..count * F::BITS / 8];
        // Multiplying by 1 would take time, and change the bits of a signalling NaN.
        if scale == 1.0 {
            decode_run::<S, F, SHUFFLED>(s, header, values, None, run);
        } else {
            decode_run::<S, F, SHUFFLED>(s, header, values, Some(scale), run);
        }
        (position, body) = (position + count, rest);
    }

    let scale = if SHUFFLED { scale * F::gain::<S>() } else { scale };
    // A block at either end may be cut short by the end of the stream, so decode a copy.
    for (first, skipped, part) in [(start - skipped, skipped, head), (position, 0, tail)] {
        if part.is_empty() {
            continue;
        }
        rarely();
        let group = &bytes[first / F::GROUP * F::GROUP_BYTES..];
        let from = &group[F::HEADER_BYTES + first % F::GROUP * F::BITS / 8..];
        let (mut padded, mut decoded) = ([0; 4 * MAX_BLOCK], [0.0; MAX_BLOCK]);
        let from = if from.len() >= block_bytes {
            from
        } else {
            padded[..from.len()].copy_from_slice(from);
            &padded
        };
        let scale = (scale != 1.0).then_some(scale);
        decode_run::<S, F, false>(s, F::header(s, group), from, scale, &mut decoded[..block]);
        part.copy_from_slice(&decoded[skipped..][..part.len()]);
    }
}

#[inline(always)]
fn decode_run<S: Simd, F: Format, const SHUFFLED: bool>(
    s: S,
    header: F::Header<S>,
    bytes: &[u8],
    scale: Option<f32>,
    out: &mut [f32],
) {
    let block = 4 * S::LANES;
    for (from, to) in bytes.chunks_exact(block * F::BITS / 8).zip(out.chunks_exact_mut(block)) {
        let values =
            if SHUFFLED { F::decode_shuffled(s, header, from) } else { F::decode(s, header, from) };
        for v in 0..4 {
            let value =
                if let Some(scale) = scale { s.mul(values[v], s.splat(scale)) } else { values[v] };
            s.store(value, &mut to[v * S::LANES..]);
        }
    }
}

/// Marks a branch as seldom taken, so that registers are saved for its calls there and not before.
#[cold]
#[inline]
pub fn rarely() {}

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

/// Which of the 16-bit values of two vectors lies at `index`, once each is split into its even and
/// its odd ones.
#[inline(always)]
pub fn split_position<S: Simd>(index: usize) -> usize {
    let (vector, lane) = (index / S::LANES, index % S::LANES);
    2 * (vector / 2 * S::LANES + lane) + vector % 2
}

/// `[f(0), f(1), f(2), f(3)]`, certain to be inlined.
#[inline(always)]
pub(crate) fn four<T>(f: impl Fn(usize) -> T) -> [T; 4] {
    [f(0), f(1), f(2), f(3)]
}
