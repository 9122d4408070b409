//! What one thread of this machine can do at best.

use std::hint::black_box;
use std::time::Duration;

use packmat_simd::{Kernel, Simd, Target};

use crate::best_seconds;
use crate::inputs::aligned;

const BUDGET: Duration = Duration::from_millis(100);

/// f32 operations per second, from multiply-adds on registers.
pub fn fma_peak(target: Target) -> f64 {
    const STEPS: usize = 20_000;
    const CHAINS: usize = 12;
    struct Chains;
    impl Kernel for Chains {
        type Output = ();
        #[inline(always)]
        fn run<S: Simd>(self, s: S) {
            let (factor, mut sums) = (black_box(s.splat(0.5)), black_box([s.splat(1.0); CHAINS]));
            for _ in 0..STEPS {
                for sum in &mut sums {
                    *sum = s.mul_add(*sum, factor, factor);
                }
            }
            black_box(sums);
        }
    }
    (2 * STEPS * CHAINS * target.lanes()) as f64 / best_seconds(BUDGET, || target.run(Chains))
}

/// Bytes per second, reading a buffer of `bytes` as four streams with the best target.
pub fn read_bandwidth(bytes: usize) -> f64 {
    struct Read<'a>(&'a [u8]);
    impl Kernel for Read<'_> {
        type Output = ();
        #[inline(always)]
        fn run<S: Simd>(self, s: S) {
            let (lines, mut seen) = (self.0.as_chunks::<64>().0, [s.splat_u32(0); 4]);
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
                        s.prefetch(&streams[stream][line], 256);
                    }
                    for vector in streams[stream][line].chunks_exact(4 * S::LANES) {
                        seen[stream] = s.xor(seen[stream], s.load_int(vector));
                    }
                }
            }
            black_box(seen);
        }
    }
    let buffer = aligned(&vec![1u8; bytes]);
    let budget = if bytes > 1 << 24 { 4 * BUDGET } else { BUDGET };
    bytes as f64 / best_seconds(budget, || Target::default().run(Read(black_box(&buffer))))
}

/// Bytes per second of `memcpy` between two buffers of `bytes`.
pub fn copy_bandwidth(bytes: usize) -> f64 {
    let (from, mut to) = (aligned(&vec![1u8; bytes]), aligned(&vec![0u8; bytes]));
    bytes as f64 / best_seconds(BUDGET, || black_box(&mut to).copy_from_slice(black_box(&from)))
}
