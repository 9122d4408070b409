//! Small loops over slices, which many kernels inline.

use std::ops::Range;

use packmat_simd::Simd;

/// The bytes in a cache line.
pub(crate) const CACHE_LINE: usize = 64;

/// Asks for every line that a range of `values` touches. The range may lie past their end.
#[inline(always)]
pub(crate) fn prefetch_values<S: Simd>(s: S, values: &[f32], range: Range<usize>) {
    let end = range.end * size_of::<f32>() + CACHE_LINE - 1;
    for offset in (range.start * size_of::<f32>()..end).step_by(CACHE_LINE) {
        s.prefetch_far(bytemuck::cast_slice(values), offset);
    }
}

/// The largest magnitude, or NaN if there is one.
#[inline(always)]
pub(crate) fn largest_magnitude_or_nan(values: &[f32]) -> f32 {
    // As integers, magnitudes keep their order and NaN is the greatest.
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    f32::from_bits(largest)
}

/// Replaces each `N` whole vectors by `f` of them, and gives the values that are left.
#[inline(always)]
pub(crate) fn map_several<S: Simd, const N: usize>(
    s: S,
    values: &mut [f32],
    mut f: impl FnMut([S::F32; N]) -> [S::F32; N],
) -> &mut [f32] {
    let mut runs = values.chunks_exact_mut(N * S::LANES);
    for run in &mut runs {
        let mut vectors = [s.splat(0.0); N];
        for i in 0..N {
            vectors[i] = s.load(&run[i * S::LANES..]);
        }
        let results = f(vectors);
        for i in 0..N {
            s.store(results[i], &mut run[i * S::LANES..]);
        }
    }
    runs.into_remainder()
}

/// Replaces each value by `f` of it.
#[inline(always)]
pub(crate) fn map<S: Simd>(s: S, values: &mut [f32], f: impl Fn(S::F32) -> S::F32) {
    let mut vectors = values.chunks_exact_mut(S::LANES);
    for vector in &mut vectors {
        s.store(f(s.load(vector)), vector);
    }
    let rest = vectors.into_remainder();
    if !rest.is_empty() {
        s.store_partial(f(s.load_padded(rest, 0.0)), rest);
    }
}

/// `to = from * factor`, where the lengths agree.
#[inline(always)]
pub(crate) fn copy_scaled<S: Simd>(s: S, from: &[f32], factor: f32, to: &mut [f32]) {
    for (from, to) in from.chunks_exact(S::LANES).zip(to.chunks_exact_mut(S::LANES)) {
        s.store(s.mul(s.load(from), s.splat(factor)), to);
    }
    for index in from.len() / S::LANES * S::LANES..from.len() {
        to[index] = from[index] * factor;
    }
}
