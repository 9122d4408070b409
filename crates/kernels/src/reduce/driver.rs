//! Decodes streams and hands their vectors to a [`Reduction`].

use std::ops::Range;

use packmat_codecs::vector::{MAX_BLOCK, Order, split_bf16};
use packmat_codecs::{Codec, Stream};
use packmat_simd::{Core, Extras, Kernel, Simd, Target};

use crate::Error;
use crate::ranges::parts;
use crate::scratch::with_scratch;

/// Folds vectors into a result: of one stream if `N` is 1, and of two side by side if it is 2.
///
/// Written once, it runs on every codec and target. Mark each method `#[inline(always)]`.
///
/// ```
#[doc = include_str!("../../examples/largest_gap.rs")]
/// ```
pub trait Reduction<const N: usize> {
    /// The result.
    type Output;
    /// A partial result. Several are kept, and the vectors go to them in turn.
    type State<S: Simd>: Copy;
    /// Fills the lanes past the end of the streams. It must not change the result.
    const PADDING: f32 = 0.0;

    /// The state before any value.
    fn start<S: Simd>(&self, s: S) -> Self::State<S>;

    /// Takes in a vector of each stream.
    fn step<S: Simd>(&self, s: S, state: Self::State<S>, values: [S::F32; N]) -> Self::State<S>;

    /// Combines the partial results.
    fn finish<S: Simd>(&self, s: S, states: &[Self::State<S>]) -> Self::Output;
}

/// Reduces one stream.
pub fn reduce<'a, R: Reduction<1>>(
    target: Target,
    values: impl Into<Stream<'a>>,
    reduction: &R,
) -> R::Output {
    drive(target, [values.into()], Order::Kept, reduction).0
}

/// Reduces two streams of the same length, in any two codecs.
///
/// # Errors
///
/// It fails if the lengths differ.
pub fn reduce_pairs<'a, R: Reduction<2>>(
    target: Target,
    a: impl Into<Stream<'a>>,
    b: impl Into<Stream<'a>>,
    reduction: &R,
) -> Result<R::Output, Error> {
    let a = a.into();
    let b = b.into();
    Error::check_length("the second operand", a.len(), b.len())?;
    Ok(drive(target, [a, b], Order::Kept, reduction).0)
}

/// The first stream comes in `order`, and times the gain that is returned.
pub(super) fn drive<R: Reduction<N>, const N: usize>(
    target: Target,
    streams: [Stream<'_>; N],
    order: Order,
    reduction: &R,
) -> (R::Output, f32) {
    with_scratch(2 * STAGE, |stages| {
        target.run(Drive { target, streams, order, reduction, stages })
    })
}

/// The values that are decoded at a time. They pass through the first-level cache because a Zen
/// widens to f64 from memory about twice as fast as from a register. So decoding can be a call,
/// and a reduction is compiled once for all codecs.
const STAGE: usize = 2048;

struct Drive<'a, R, const N: usize> {
    target: Target,
    streams: [Stream<'a>; N],
    order: Order,
    reduction: &'a R,
    stages: &'a mut [f32],
}

impl<R: Reduction<N>, const N: usize> Kernel for Drive<'_, R, N> {
    type Output = (R::Output, f32);
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Self::Output {
        let Self { target, streams, order, reduction, stages } = self;
        let vector_bytes = 4 * S::LANES;
        let (first_stage, last_stage) = stages.split_at_mut(STAGE);
        // Four wide states and two operands would not fit into 16 registers.
        let crowded = N == 2 && size_of::<R::State<S>>() > vector_bytes && S::REGISTERS < 32;
        let ways = if crowded { 2 } else { 4 };
        let mut states = [reduction.start(s); 4];
        let mut gain = 1.0;
        let mut done = 0;
        if N == 1 && order == Order::Any {
            let blocks = bf16_for_registers(&streams[0]).chunks_exact(2 * vector_bytes);
            done = blocks.len() * 4 * S::LANES;
            for block in blocks {
                let values = split_bf16(s, [s.load_int(block), s.load_int(&block[vector_bytes..])]);
                for v in 0..4 {
                    states[v] = reduction.step(s, states[v], [values[v]; N]);
                }
            }
        }
        for part in parts(done..streams[0].len(), part_len(&streams)) {
            let firsts;
            (firsts, gain) = stage(target, &streams[0], &part, order, R::PADDING, first_stage);
            let lasts = match N {
                1 => firsts,
                _ => stage(target, &streams[N - 1], &part, Order::Kept, R::PADDING, last_stage).0,
            };
            for (firsts, lasts) in firsts
                .chunks_exact(ways * vector_bytes)
                .zip(lasts.chunks_exact(ways * vector_bytes))
            {
                for v in 0..ways {
                    let mut operands = [s.as_f32(s.load_int(&firsts[v * vector_bytes..])); N];
                    operands[N - 1] = s.as_f32(s.load_int(&lasts[v * vector_bytes..]));
                    states[v] = reduction.step(s, states[v], operands);
                }
            }
        }
        (reduction.finish(s, &states[..ways]), gain)
    }
}

/// How many values to take at a time. Whole blocks of f32 are read where they lie, so they need no
/// stage, and one loop can take them all.
#[inline(always)]
fn part_len(streams: &[Stream<'_>]) -> usize {
    let mut needs_decoding = false;
    for stream in streams {
        needs_decoding |= stream.plain_bytes(Codec::F32).is_none();
    }
    if needs_decoding { STAGE } else { (streams[0].len() / MAX_BLOCK).max(1) * MAX_BLOCK }
}

/// The bytes of a stream of bf16, or else none. Those take one instruction to decode, which on other
/// cores than a Zen costs less than the way through the cache.
#[inline(never)]
fn bf16_for_registers<'a>(stream: &Stream<'a>) -> &'a [u8] {
    stream.plain_bytes(Codec::Bf16).filter(|_| Core::detect() == Core::Other).unwrap_or_default()
}

/// The bytes of a part of a stream as f32, padded to whole blocks, and the gain in them.
#[inline(never)]
fn stage<'a>(
    target: Target,
    stream: &Stream<'a>,
    part: &Range<usize>,
    order: Order,
    padding: f32,
    room: &'a mut [f32],
) -> (&'a [u8], f32) {
    if let Some(bytes) =
        stream.plain_bytes(Codec::F32).filter(|_| part.len().is_multiple_of(MAX_BLOCK))
    {
        return (&bytes[4 * part.start..4 * part.end], 1.0);
    }
    let padded = &mut room[..part.len().next_multiple_of(MAX_BLOCK)];
    let (values, rest) = padded.split_at_mut(part.len());
    rest.fill(padding);
    let gain = stream.slice(part.clone()).and_then(|part| part.decode_in(order, target, values));
    (bytemuck::cast_slice(padded), gain.expect("the driver stays inside its streams"))
}
