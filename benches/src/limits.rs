//! What one thread of this machine can do at best.

use std::hint::black_box;
use std::time::Duration;

use packmat_kernels::Precision;
use packmat_simd::{Extras, Kernel, Simd, Target};

use crate::best_seconds;
use crate::inputs::aligned;

const BUDGET: Duration = Duration::from_millis(100);

/// The instruction whose peak is measured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MultiplyAdd {
    /// On f32.
    Floats,
    /// On 16-bit integers.
    Shorts,
    /// On bytes.
    Bytes,
}

impl MultiplyAdd {
    /// The coarsest that `precision` permits.
    pub fn of(precision: Precision) -> Self {
        match precision {
            Precision::Fast => Self::Shorts,
            Precision::Int8 => Self::Bytes,
            _ => Self::Floats,
        }
    }

    /// Operations per second on registers.
    pub fn peak(self, target: Target) -> f64 {
        self.operations(target) as f64 / best_seconds(BUDGET, || self.run(target))
    }

    /// Runs nothing but this instruction, for some tens of microseconds.
    pub fn run(self, target: Target) {
        target.run(Chains(self));
    }

    /// Those of one [`run`](Self::run), counting a multiplication and an addition as two.
    pub fn operations(self, target: Target) -> usize {
        let per_lane = match self {
            Self::Floats => 2,
            Self::Shorts => 4,
            Self::Bytes => 8,
        };
        per_lane * STEPS * CHAINS * target.lanes()
    }
}

const STEPS: usize = 20_000;
const CHAINS: usize = 12;

struct Chains(MultiplyAdd);

impl Kernel for Chains {
    type Output = ();
    const EXTRAS: Extras = Extras::DOT_PRODUCTS;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        /// Each step multiplies the result of the one before, so that no product can be reused. It also
        /// adds to that, so that an instruction that overwrites its sum needs no copy. Without such an
        /// instruction the product overwrites it, and needing it again would spill registers.
        #[inline(always)]
        fn chains<S: Simd, V: Copy>(start: V, step: impl Fn(V, V, V) -> V) {
            let factor = black_box(start);
            let mut sums = black_box([start; CHAINS]);
            for _ in 0..STEPS {
                for chain in 0..CHAINS {
                    let sum = sums[chain];
                    sums[chain] =
                        if S::HAS_FMA { step(factor, sum, sum) } else { step(sum, factor, factor) };
                }
            }
            black_box(sums);
        }
        match self.0 {
            MultiplyAdd::Floats => chains::<S, _>(
                s.splat(0.0),
                #[inline(always)]
                |a, b, sum| s.mul_add(a, b, sum),
            ),
            MultiplyAdd::Shorts => chains::<S, _>(
                s.splat_u32(0),
                #[inline(always)]
                |a, b, sum| s.dot_i16(a, b, sum),
            ),
            MultiplyAdd::Bytes => chains::<S, _>(
                s.splat_u32(0),
                #[inline(always)]
                |a, b, sum| s.dot_i8(a, b, sum),
            ),
        }
    }
}

/// How many bytes ahead a reader may ask for its data. Which is best depends on the CPU.
pub const PREFETCH_DISTANCES: [usize; 2] = [256, 2048];

/// Reads `bytes` as four streams with the best target, and asks for them `ahead`.
pub fn read(bytes: &[u8], ahead: usize) {
    Target::default().run(Read { bytes: black_box(bytes), ahead });
}

struct Read<'a> {
    bytes: &'a [u8],
    ahead: usize,
}

impl Kernel for Read<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let lines = self.bytes.as_chunks::<64>().0;
        let mut seen = [s.splat_u32(0); 4];
        let part = lines.len() / 4;
        let streams = [
            &lines[..part],
            &lines[part..][..part],
            &lines[2 * part..][..part],
            &lines[3 * part..][..part],
        ];
        for line in 0..part {
            for stream in 0..4 {
                if part > 1 << 12 {
                    s.prefetch(&streams[stream][line], self.ahead);
                }
                for vector in streams[stream][line].chunks_exact(4 * S::LANES) {
                    seen[stream] = s.xor(seen[stream], s.load_int(vector));
                }
            }
        }
        black_box(seen);
    }
}

/// Bytes per second of [`read`] on a buffer of `bytes`.
pub fn read_bandwidth(bytes: usize) -> f64 {
    let buffer = aligned(&vec![1u8; bytes]);
    let budget = if bytes > 1 << 24 { 2 * BUDGET } else { BUDGET / 2 };
    let rate = |ahead| bytes as f64 / best_seconds(budget, || read(&buffer, ahead));
    PREFETCH_DISTANCES.map(rate).into_iter().fold(0.0, f64::max)
}

/// Bytes per second of `memcpy` between two buffers of `bytes`.
pub fn copy_bandwidth(bytes: usize) -> f64 {
    let from = aligned(&vec![1u8; bytes]);
    let mut to = aligned(&vec![0u8; bytes]);
    bytes as f64 / best_seconds(BUDGET, || black_box(&mut to).copy_from_slice(black_box(&from)))
}
