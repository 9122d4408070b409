//! Decodes streams and hands their vectors to a [`Reduction`].

use std::marker::PhantomData;

use packmat_codecs::vector::{Format, MAX_BLOCK, WithFormat, for_each_block};
use packmat_codecs::{Codec, Stream};
use packmat_simd::{Kernel, Simd, Target};

use crate::Error;

/// Folds vectors into a result: of one stream if `N` is 1, and of two side by side if it is 2.
///
/// Written once, it runs on every codec and target. Mark each method `#[inline(always)]`.
/// `examples/largest_gap.rs` shows a whole one.
pub trait Reduction<const N: usize> {
    /// The result.
    type Output;
    /// A partial result. Four are kept, and the vectors go to them in turn.
    type State<S: Simd>: Copy;
    /// Fills the lanes past the end of the streams. It must not change the result.
    const PADDING: f32 = 0.0;

    /// The state before any value.
    fn start<S: Simd>(&self, s: S) -> Self::State<S>;

    /// Takes in a vector of each stream.
    fn step<S: Simd>(&self, s: S, state: Self::State<S>, values: [S::F32; N]) -> Self::State<S>;

    /// Combines the partial results.
    fn finish<S: Simd>(&self, s: S, states: [Self::State<S>; 4]) -> Self::Output;
}

/// Reduces one stream.
pub fn reduce<'a, R: Reduction<1>>(
    target: Target,
    values: impl Into<Stream<'a>>,
    reduction: &R,
) -> R::Output {
    let values = values.into();
    values.codec().with_format(Drive { target, streams: [values], reduction })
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
    Ok(a.codec().with_format(Drive { target, streams: [a, b], reduction }))
}

/// The values that are decoded into memory at a time, where registers will not do.
const STAGE: usize = 8 * MAX_BLOCK;

struct Drive<'a, R, const N: usize> {
    target: Target,
    streams: [Stream<'a>; N],
    reduction: &'a R,
}

impl<R: Reduction<N>, const N: usize> WithFormat for Drive<'_, R, N> {
    type Output = R::Output;

    fn call<F: Format>(self) -> R::Output {
        self.target.run(DriveAs::<F, R, N>(self, PhantomData))
    }
}

struct DriveAs<'a, F, R, const N: usize>(Drive<'a, R, N>, PhantomData<F>);

impl<F: Format, R: Reduction<N>, const N: usize> Kernel for DriveAs<'_, F, R, N> {
    type Output = R::Output;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> R::Output {
        let Drive { target, streams, reduction } = self.0;
        let (block, len, last) = (4 * S::LANES, streams[0].len(), streams[N - 1]);
        let (bytes, origin) = streams[0].origin();
        let in_place = N == 1 || last.codec() == Codec::F32 && last.scale() == 1.0;
        let mut states = [reduction.start(s); 4];
        let mut stages = None;
        let mut done = 0;
        while done < len {
            let (left, head) = (len - done, (origin + done).wrapping_neg() % block.min(F::GROUP));
            if head == 0 && left >= block && streams[0].scale() == 1.0 {
                let count = if in_place { left } else { left.min(STAGE) } / block * block;
                let others: &[u8] = if N == 1 {
                    &[]
                } else if in_place {
                    &last.origin().0[4 * (last.origin().1 + done)..]
                } else {
                    bytemuck::cast_slice(stage(
                        target,
                        last,
                        done,
                        count,
                        R::PADDING,
                        &mut stages,
                        N - 1,
                    ))
                };
                let mut others = others.chunks_exact(4 * block);
                for_each_block::<S, F>(
                    s,
                    bytes,
                    origin + done..origin + done + count,
                    #[inline(always)]
                    |values| {
                        let others =
                            if N == 1 { &[] } else { others.next().unwrap_or(&[0; 4 * MAX_BLOCK]) };
                        for v in 0..4 {
                            let mut operands = [values[v]; N];
                            if N == 2 {
                                operands[N - 1] = s.as_f32(s.load_int(&others[4 * v * S::LANES..]));
                            }
                            states[v] = reduction.step(s, states[v], operands);
                        }
                    },
                );
                done += count;
            } else {
                // The ends of a range, and streams with a scale.
                let count = left.min(if head > 0 { head } else { STAGE });
                for n in 0..N {
                    stage(target, streams[n], done, count, R::PADDING, &mut stages, n);
                }
                let Some(stages) = &stages else { break };
                for first in (0..count).step_by(block) {
                    for v in 0..4 {
                        let mut operands = [s.splat(0.0); N];
                        for n in 0..N {
                            operands[n] = s.load(&stages[n][first + v * S::LANES..]);
                        }
                        states[v] = reduction.step(s, states[v], operands);
                    }
                }
                done += count;
            }
        }
        reduction.finish(s, states)
    }
}

/// Decodes `count` values from `start` on into stage `n`, and pads them to whole blocks.
#[inline(never)]
fn stage<'a>(
    target: Target,
    stream: Stream<'_>,
    start: usize,
    count: usize,
    padding: f32,
    stages: &'a mut Option<[[f32; STAGE]; 2]>,
    n: usize,
) -> &'a [f32] {
    let stage = &mut stages.get_or_insert([[0.0; STAGE]; 2])[n];
    let decoded = stream
        .slice(start..start + count)
        .and_then(|part| part.decode(target, &mut stage[..count]));
    decoded.expect("the driver stays inside its streams");
    stage[count..count.next_multiple_of(MAX_BLOCK)].fill(padding);
    stage
}
