//! Small loops over slices, which many kernels inline.

use std::ops::Range;

use packmat_simd::{Extras, Kernel, MAX_LANES, Simd, Target};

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

/// Asks for the cache lines that end within a range of `bytes`, or with it. It may lie past their end.
#[inline(always)]
pub(crate) fn prefetch_lines<S: Simd>(s: S, bytes: &[u8], range: Range<usize>) {
    let mut end = range.end;
    while end > range.start {
        s.prefetch_far(bytes, end - 1);
        end = end.saturating_sub(CACHE_LINE);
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

/// Asks for all of `items`, whatever their type.
#[inline(always)]
pub(crate) fn prefetch_items<S: Simd, T>(s: S, items: &[T]) {
    // Any address is some offset from any slice.
    let origin: &[u8] = &[];
    let Range { start, end } = items.as_ptr_range();
    for address in (start.addr() / CACHE_LINE * CACHE_LINE..end.addr()).step_by(CACHE_LINE) {
        s.prefetch(origin, address.wrapping_sub(origin.as_ptr().addr()));
    }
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

/// Replaces each value by `f` of it and the one of `others` in its place. The lengths agree.
#[inline(always)]
pub(crate) fn combine<S: Simd>(
    s: S,
    values: &mut [f32],
    others: &[f32],
    f: impl Fn(S::F32, S::F32) -> S::F32,
) {
    let mut vectors = values.chunks_exact_mut(S::LANES);
    let mut other_vectors = others.chunks_exact(S::LANES);
    for (vector, other) in (&mut vectors).zip(&mut other_vectors) {
        // Or the compiler turns a short copy into a call.
        s.store_int(s.opaque(s.as_int(f(s.load(vector), s.load(other)))), vector);
    }
    let rest = vectors.into_remainder();
    if !rest.is_empty() {
        s.store_partial(
            f(s.load_padded(rest, 0.0), s.load_padded(other_vectors.remainder(), 0.0)),
            rest,
        );
    }
}

/// Writes the transpose of `[rows, cols]` values, whose rows start `stride` apart, to unbroken rows.
pub(crate) fn transpose(
    target: Target,
    from: &[f32],
    stride: usize,
    shape: [usize; 2],
    to: &mut [f32],
) {
    struct Transpose<'a>(&'a [f32], usize, [usize; 2], &'a mut [f32]);

    impl Kernel for Transpose<'_> {
        type Output = ();
        const EXTRAS: Extras = Extras::NOTHING;

        #[inline(always)]
        fn run<S: Simd>(self, s: S) {
            let Self(from, stride, [rows, cols], to) = self;
            let [whole_rows, whole_cols] = [rows / S::LANES * S::LANES, cols / S::LANES * S::LANES];
            for row in (0..whole_rows).step_by(S::LANES) {
                for col in (0..whole_cols).step_by(S::LANES) {
                    let mut square = [s.splat(0.0); MAX_LANES];
                    for lane in 0..S::LANES {
                        square[lane] = s.load(&from[(row + lane) * stride + col..]);
                    }
                    s.transpose(&mut square);
                    for lane in 0..S::LANES {
                        s.store(square[lane], &mut to[(col + lane) * rows + row..]);
                    }
                }
            }
            for row in 0..rows {
                for col in if row < whole_rows { whole_cols } else { 0 }..cols {
                    to[col * rows + row] = from[row * stride + col];
                }
            }
        }
    }

    target.run(Transpose(from, stride, shape, to));
}

/// `to = from`, for so few values that a call would cost more than the copy. The lengths agree.
#[inline(always)]
pub(crate) fn copy<S: Simd>(s: S, from: &[f32], to: &mut [f32]) {
    combine(
        s,
        to,
        from,
        #[inline(always)]
        |_, new| new,
    );
}
