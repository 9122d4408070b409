//! Vectors as arrays of lanes, for the default bodies of the specialised primitives.
//!
//! A default is right on any target, and the compiler often finds good instructions for it. So a
//! new target starts without these primitives, and replaces those that a measurement asks for.

use bytemuck::Pod;

use crate::Simd;

/// The bytes of a segment, on a target whose vectors are at least that long.
pub(crate) const SEGMENT: usize = 16;

/// The lanes of some vectors, one after another.
#[inline(always)]
pub(crate) fn lanes<T: Pod, V: Pod>(vectors: &[V]) -> &[T] {
    bytemuck::cast_slice(vectors)
}

/// Lane `index` of `vector`.
#[inline(always)]
pub(crate) fn lane<T: Pod, V: Pod>(vector: V, index: usize) -> T {
    lanes(&[vector])[index]
}

/// The vector whose lane `i` is `f(i)`.
#[inline(always)]
pub(crate) fn from_lanes<T: Pod, V: Pod>(f: impl Fn(usize) -> T) -> V {
    let mut vector = [V::zeroed()];
    let lanes: &mut [T] = bytemuck::cast_slice_mut(&mut vector);
    for index in 0..lanes.len() {
        lanes[index] = f(index);
    }
    vector[0]
}

/// `f` of each two corresponding lanes.
#[inline(always)]
pub(crate) fn zip_lanes<T: Pod, V: Pod>(a: V, b: V, f: impl Fn(T, T) -> T) -> V {
    from_lanes(
        #[inline(always)]
        |index| f(lane(a, index), lane(b, index)),
    )
}

/// `table[i % table.len()]` for each lane `i` of `indices`.
#[inline(always)]
pub(crate) fn look_up_each<T: Pod + Into<u32>, V: Pod>(table: &[T], indices: V) -> V {
    from_lanes(
        #[inline(always)]
        |index| table[lane::<T, V>(indices, index).into() as usize % table.len()],
    )
}

/// [`Simd::bytes_from_bits`], one byte of each lane at a time.
#[inline(always)]
pub(crate) fn bytes_by_shifts<S: Simd>(s: S, a: S::Int, starts: [i8; 4]) -> S::Int {
    let mut bytes = s.splat_u32(0);
    for byte in 0..4 {
        let distance = 8 * byte as i8 - starts[byte];
        let raised = s.shl_u32(a, distance.max(0).unsigned_abs());
        let moved = s.shr_u32(raised, distance.min(0).unsigned_abs());
        bytes = s.or(bytes, s.and(moved, s.splat_u32(0xFF << (8 * byte))));
    }
    bytes
}
