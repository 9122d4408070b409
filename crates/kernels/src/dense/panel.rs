//! A few rows of weights, decoded for the blocked route.

use std::marker::PhantomData;
use std::ops::Range;

use packmat_codecs::vector::{Format, WithFormat, decode_range};
use packmat_simd::{Kernel, Simd, Target};

use super::Job;
use super::rounding::{Scale, pack_pairs, scale_by_norm};

/// The most steps in a panel. The tallest then fills half of a 32 KiB first-level cache, and a
/// sum of that many products stays exact to 4e-7.
pub(super) const DEPTH: usize = 384;
pub(super) const MAX_HEIGHT: usize = height(32);

/// The rows of a panel: with two vectors of sums each, they take three quarters of the registers.
pub(super) const fn height(registers: usize) -> usize {
    registers * 3 / 8
}

/// Each word is one f32, or in the fast mode two i16.
pub(super) struct Panel<'a> {
    pub(super) words: &'a mut [[f32; DEPTH]],
    /// In the fast mode, the value of each row's integer 1.
    pub(super) units: [f32; MAX_HEIGHT],
    /// Room for one row before it is rounded, in the fast mode only.
    pub(super) unrounded: &'a mut [f32],
}

impl Panel<'_> {
    /// Decodes `rows` × `cols` of the weights, without their scale.
    pub(super) fn fill(&mut self, job: &Job<'_>, rows: Range<usize>, cols: Range<usize>) {
        let (bytes, origin) = job.weights.stream().origin();
        let (stride, target) = (job.weights.stride(), job.target);
        let start = origin + rows.start * stride + cols.start;
        job.weights.codec().with_format(Fill {
            target,
            panel: self,
            bytes,
            start,
            stride,
            rows: rows.len(),
            cols: cols.len(),
        });
    }
}

struct Fill<'a, 'b> {
    target: Target,
    panel: &'a mut Panel<'b>,
    bytes: &'a [u8],
    start: usize,
    stride: usize,
    rows: usize,
    cols: usize,
}

impl WithFormat for Fill<'_, '_> {
    type Output = ();

    fn call<F: Format>(self) {
        self.target.run(FillAs::<F>(self, PhantomData));
    }
}

struct FillAs<'a, 'b, F>(Fill<'a, 'b>, PhantomData<F>);

impl<F: Format> Kernel for FillAs<'_, '_, F> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Fill {
            panel: Panel { words, units, unrounded }, bytes, start, stride, rows, cols, ..
        } = self.0;
        let round = !unrounded.is_empty();
        let padded = cols.next_multiple_of(2 * S::LANES);
        if round {
            unrounded[cols..padded].fill(0.0);
        }
        for (row, words) in words[..rows].iter_mut().enumerate() {
            let decoded = if round { &mut unrounded[..cols] } else { &mut words[..cols] };
            decode_range::<S, F, false>(s, bytes, start + row * stride, 1.0, decoded);
            if round {
                let gain;
                Scale { gain, unit: units[row] } = scale_by_norm(s, &unrounded[..padded]);
                for (values, to) in unrounded[..padded]
                    .chunks_exact(2 * S::LANES)
                    .zip(words.chunks_exact_mut(S::LANES))
                {
                    s.store(pack_pairs(s, values, gain), to);
                }
            }
        }
    }
}
