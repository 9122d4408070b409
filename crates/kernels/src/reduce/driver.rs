//! Decodes streams and hands their vectors to a [`Reduction`].

use std::marker::PhantomData;
use std::ops::Range;

use packmat_codecs::vector::{Format, MAX_BLOCK, WithFormat, decode_range, rarely};
use packmat_codecs::{Codec, Stream};
use packmat_simd::{Kernel, Simd, Target};

use crate::Error;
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
    drive::<R, 1, false>(target, [values.into()], reduction).0
}

/// Reduces two streams of the same length, in any two codecs.
pub fn reduce_pairs<'a, R: Reduction<2>>(
    target: Target,
    a: impl Into<Stream<'a>>,
    b: impl Into<Stream<'a>>,
    reduction: &R,
) -> Result<R::Output, Error> {
    let (a, b) = (a.into(), b.into());
    Error::check_length("the second operand", a.len(), b.len())?;
    Ok(drive::<R, 2, false>(target, [a, b], reduction).0)
}

/// With `SHUFFLED`, the first stream comes in any order, and times the gain that is returned.
pub(super) fn drive<R: Reduction<N>, const N: usize, const SHUFFLED: bool>(
    target: Target,
    streams: [Stream<'_>; N],
    reduction: &R,
) -> (R::Output, f32) {
    with_scratch(2 * STAGE, |stages| {
        streams[0].codec().with_format(Drive::<R, N, SHUFFLED> {
            target,
            streams,
            reduction,
            stages,
        })
    })
}

/// The values that are decoded at a time. They pass through the first-level cache because x86
/// widens to f64 from memory about twice as fast as from a register.
const STAGE: usize = 1024;

struct Drive<'a, R, const N: usize, const SHUFFLED: bool> {
    target: Target,
    streams: [Stream<'a>; N],
    reduction: &'a R,
    stages: &'a mut [f32],
}

impl<R: Reduction<N>, const N: usize, const SHUFFLED: bool> WithFormat
    for Drive<'_, R, N, SHUFFLED>
{
    type Output = (R::Output, f32);

    fn call<F: Format>(self) -> Self::Output {
        self.target.run(DriveAs(self, PhantomData::<F>))
    }
}

struct DriveAs<D, F>(D, PhantomData<F>);

impl<F: Format, R: Reduction<N>, const N: usize, const SHUFFLED: bool> Kernel
    for DriveAs<Drive<'_, R, N, SHUFFLED>, F>
{
    type Output = (R::Output, f32);

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Self::Output {
        let Drive { target, streams, reduction, stages } = self.0;
        let (first, last, vector_bytes) = (streams[0], streams[N - 1], 4 * S::LANES);
        let (first_stage, last_stage) = stages.split_at_mut(STAGE);
        // Four wide states and two operands would not fit into 16 registers.
        let crowded = N == 2 && size_of::<R::State<S>>() > vector_bytes && S::REGISTERS < 32;
        let (mut states, ways) = ([reduction.start(s); 4], if crowded { 2 } else { 4 });
        for start in (0..first.len()).step_by(STAGE) {
            let part = start..first.len().min(start + STAGE);
            let firsts = match in_place(first, &part) {
                Some(bytes) if F::CODEC == Codec::F32 => bytes,
                _ => {
                    let ((bytes, origin), to) = (first.origin(), &mut first_stage[..part.len()]);
                    decode_range::<S, F, SHUFFLED>(s, bytes, origin + start, first.scale(), to);
                    pad(first_stage, part.len(), R::PADDING)
                }
            };
            let lasts = match in_place(last, &part) {
                _ if N == 1 => firsts,
                Some(bytes) => bytes,
                None => {
                    decode_part(target, last, &part, last_stage);
                    pad(last_stage, part.len(), R::PADDING)
                }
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
        (reduction.finish(s, &states[..ways]), if SHUFFLED { F::gain::<S>() } else { 1.0 })
    }
}

/// The bytes of a part that needs neither decoding nor padding.
#[inline(always)]
fn in_place<'a>(stream: Stream<'a>, part: &Range<usize>) -> Option<&'a [u8]> {
    let (bytes, origin) = stream.origin();
    let plain = stream.codec() == Codec::F32 && stream.scale() == 1.0;
    (plain && part.len().is_multiple_of(MAX_BLOCK))
        .then(|| &bytes[4 * (origin + part.start)..4 * (origin + part.end)])
}

/// The bytes of the first `len` values, padded to whole blocks.
#[inline(always)]
fn pad(stage: &mut [f32], len: usize, padding: f32) -> &[u8] {
    let padded = &mut stage[..len.next_multiple_of(MAX_BLOCK)];
    if len < padded.len() {
        rarely();
        padded[len..].fill(padding);
    }
    bytemuck::cast_slice(padded)
}

#[cold]
#[inline(never)]
fn decode_part(target: Target, stream: Stream<'_>, part: &Range<usize>, stage: &mut [f32]) {
    let decoded =
        stream.slice(part.clone()).and_then(|part| part.decode(target, &mut stage[..part.len()]));
    decoded.expect("the driver stays inside its streams");
}
