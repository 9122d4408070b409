//! What a kernel may ask of a target.

use bytemuck::Pod;

/// The largest [`Simd::LANES`] of any target, for sizing buffers.
pub const MAX_LANES: usize = 16;

/// Adding this to a number below 2^22 rounds it to an integer, ties to even, and leaves that
/// integer in the low bits of the sum.
pub const ROUNDER: f32 = (3 << 22) as f32;

pub(crate) mod sealed {
    #[allow(unreachable_pub, reason = "nameable only here, which seals `Simd`")]
    pub trait Sealed {}
}

/// Reads a `V` from the start of `from`, at any alignment.
#[inline(always)]
pub(crate) fn read<V: Pod, T: Pod>(from: &[T]) -> V {
    let from = &from[..size_of::<V>() / size_of::<T>()];
    const { assert!(size_of::<V>().is_multiple_of(size_of::<T>())) };
    // SAFETY: `from` holds exactly the bytes of one `V`, and any bytes are a valid `Pod`.
    unsafe { from.as_ptr().cast::<V>().read_unaligned() }
}

#[inline(always)]
fn write<V: Pod, T: Pod>(value: V, to: &mut [T]) {
    let to = &mut to[..size_of::<V>() / size_of::<T>()];
    const { assert!(size_of::<V>().is_multiple_of(size_of::<T>())) };
    // SAFETY: `to` has room for exactly one `V`, and any bytes are a valid `Pod`.
    unsafe { to.as_mut_ptr().cast::<V>().write_unaligned(value) }
}

/// A token that proves the CPU has an instruction set, and that set's primitives.
///
/// Loads and stores work at the start of a slice and at any alignment. Like indexing, they panic
/// if the slice is too short.
// The hidden items serve packmat's own kernels, and change with them. There, a *segment* is 16
// bytes of a vector, or all of a narrower one.
pub trait Simd: Copy + sealed::Sealed {
    /// `LANES` f32 values.
    type F32: Pod;
    /// `LANES` f64 values, in as many registers as that takes.
    type F64: Pod;
    /// `4 * LANES` bytes. Each operation names the integers it sees in them.
    type Int: Pod;
    /// Sixteen bytes, ready for [`lookup`](Self::lookup).
    #[doc(hidden)]
    type Table: Copy;

    /// The number of 32-bit lanes in a vector.
    const LANES: usize;
    /// The number of vector registers, which bounds a kernel's tile.
    const REGISTERS: usize;
    /// Whether [`mul_add`](Self::mul_add) rounds only once.
    const HAS_FMA: bool;
    /// Whether [`lookup128`](Self::lookup128) is a single instruction.
    #[doc(hidden)]
    const HAS_LOOKUP128: bool = false;

    /// `value` in every lane.
    fn splat(self, value: f32) -> Self::F32;
    /// `a + b`.
    fn add(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `a - b`.
    fn sub(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `a * b`.
    fn mul(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `a / b`.
    fn div(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `a * b + c`.
    fn mul_add(self, a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32;
    /// `if a < b { a } else { b }`, so `b` if either is NaN.
    fn min(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `if a > b { a } else { b }`, so `b` if either is NaN.
    fn max(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// The sum of each vector's lanes, added in the same order for all four.
    #[doc(hidden)]
    fn sum4(self, vectors: [Self::F32; 4]) -> [f32; 4];
    /// The least lane of `low` and the greatest of `high`, which hold no NaN.
    fn extremes(self, low: Self::F32, high: Self::F32) -> [f32; 2];

    /// Interleaves the lanes of `a` and `b`: their lower halves, then their upper halves.
    fn zip(self, a: Self::F32, b: Self::F32) -> [Self::F32; 2];

    /// Each lane as an f64.
    fn widen(self, a: Self::F32) -> Self::F64;
    /// `a + b`.
    fn add_f64(self, a: Self::F64, b: Self::F64) -> Self::F64;
    /// `a * b + c`, rounded as [`mul_add`](Self::mul_add) does.
    fn mul_add_f64(self, a: Self::F64, b: Self::F64, c: Self::F64) -> Self::F64;

    /// `a & b`.
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// `a | b`.
    fn or(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// `a ^ b`.
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Wrapping `a + b`.
    fn add_u8(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// The lesser of `a` and `b`.
    fn min_u8(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Wrapping `a * b.signum()`.
    #[doc(hidden)]
    fn mul_sign_i8(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Wrapping `a + b`.
    fn add_i32(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// `a << bits`, for `bits` below 32.
    fn shl_u32(self, a: Self::Int, bits: u8) -> Self::Int;
    /// `a >> bits`, for `bits` below 32.
    fn shr_u32(self, a: Self::Int, bits: u8) -> Self::Int;
    /// Adds to each i32 of `sum`, wrapping, the two products of the i16 pairs in that lane.
    fn dot_i16(self, a: Self::Int, b: Self::Int, sum: Self::Int) -> Self::Int;
    /// The nearest f32 to each i32.
    fn i32_to_f32(self, a: Self::Int) -> Self::F32;
    /// Interleaves the bytes of `a` and `b`: the lower half of each segment, then the upper.
    #[doc(hidden)]
    fn zip_u8(self, a: Self::Int, b: Self::Int) -> [Self::Int; 2];
    /// Moves byte `i` to [`zipped_position(i)`](Self::zipped_position), which makes the result of
    /// zipping and splitting come out in the original order.
    #[doc(hidden)]
    fn deal_u8(self, a: Self::Int) -> Self::Int;
    /// The low byte of each u32 lane of four vectors, in order.
    #[doc(hidden)]
    fn narrow_u32(self, vectors: [Self::Int; 4]) -> Self::Int;

    /// The low three bytes of each u32 lane, in order. The last quarter of the result is unspecified.
    #[doc(hidden)]
    fn drop_high_u8(self, a: Self::Int) -> Self::Int;

    /// Loads a table.
    #[doc(hidden)]
    fn table(self, bytes: &[u8; 16]) -> Self::Table;
    /// Makes two tables by a function that treats each byte on its own.
    #[doc(hidden)]
    fn map_table(
        self,
        bytes: &[u8; 16],
        f: impl Fn(Self::Int) -> [Self::Int; 2],
    ) -> [Self::Table; 2];
    /// `table[i]` for each byte `i`, which must be below 16.
    #[doc(hidden)]
    fn lookup(self, table: Self::Table, indices: Self::Int) -> Self::Int;

    /// `LANES` signed bytes, each widened to i32.
    fn load_i8_as_i32(self, from: &[u8]) -> Self::Int;
    /// `2 * LANES` signed bytes, each widened to i16.
    fn load_i8_as_i16(self, from: &[u8]) -> Self::Int;
    /// `LANES` u16 values, each widened to u32.
    fn load_u16_as_u32(self, from: &[u8]) -> Self::Int;
    /// `LANES` IEEE half-precision values.
    fn load_f16(self, from: &[u8]) -> Self::F32;
    /// The low nibbles of `2 * LANES` bytes and then their high nibbles, one per byte.
    #[doc(hidden)]
    fn load_nibbles(self, from: &[u8]) -> Self::Int;

    /// Vector `part` of `quad` repeated without end.
    #[doc(hidden)]
    fn repeat_quad(self, quad: &[f32; 4], part: usize) -> Self::F32;
    /// Vector `part` of `pair` repeated without end.
    #[doc(hidden)]
    fn repeat_pair(self, pair: &[u32; 2], part: usize) -> Self::Int;
    /// The lower half of the bytes of `low` and the upper half of those of `high`.
    #[doc(hidden)]
    fn join_halves(self, low: Self::Int, high: Self::Int) -> Self::Int;
    /// The sum of each four neighbours among the first 16 values.
    #[doc(hidden)]
    fn sum_quads(self, vectors: &[Self::F32]) -> [f32; 4];
    /// The wrapping sum of each two neighbours among the first 8 values. A vector of 16 lanes has
    /// its halves added first.
    #[doc(hidden)]
    fn sum_pairs_i32(self, vectors: &[Self::Int]) -> [i32; 4];

    /// Asks for the cache line at `bytes[offset]`. The offset may lie outside the slice.
    fn prefetch(self, bytes: &[u8], offset: usize);
    /// The same, but only into the second-level cache, which can wait for more lines at once.
    #[doc(hidden)]
    fn prefetch_far(self, bytes: &[u8], offset: usize);

    /// `table[i & 127]` for each byte `i`.
    #[inline(always)]
    #[doc(hidden)]
    fn lookup128(self, table: &[u8; 128], indices: Self::Int) -> Self::Int {
        lookup_each(table, indices)
    }

    /// Lane `i % LANES` of `table` for each u32 `i`. It is one instruction where `LANES` is 16.
    #[inline(always)]
    #[doc(hidden)]
    fn permute(self, table: Self::F32, indices: Self::Int) -> Self::F32 {
        self.as_f32(permute_each::<u32, _>(self.as_int(table), indices))
    }

    /// As [`permute`](Self::permute), on `2 * LANES` u16 values.
    #[inline(always)]
    #[doc(hidden)]
    fn permute_u16(self, table: Self::Int, indices: Self::Int) -> Self::Int {
        permute_each::<u16, _>(table, indices)
    }

    /// After [`zip_u8`](Self::zip_u8), split each result into its even and its odd u16 values.
    /// This is the byte position that value `index` of those four vectors came from.
    #[inline(always)]
    #[doc(hidden)]
    fn zipped_position(index: usize) -> usize {
        let (vector, lane) = (index / Self::LANES, index % Self::LANES);
        let per_segment = Self::LANES.min(4);
        let segment = lane / per_segment * 4 * per_segment;
        segment + vector / 2 * 2 * per_segment + lane % per_segment * 2 + vector % 2
    }

    /// `LANES` values.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::F32 {
        read(from)
    }

    /// Up to `LANES` values, then `padding`.
    #[inline(always)]
    fn load_padded(self, from: &[f32], padding: f32) -> Self::F32 {
        if from.len() >= Self::LANES {
            return self.load(from);
        }
        let mut lanes = [padding; MAX_LANES];
        lanes[..from.len()].copy_from_slice(from);
        self.load(&lanes)
    }

    /// `LANES` values.
    #[inline(always)]
    fn load_f64(self, from: &[f64]) -> Self::F64 {
        read(from)
    }

    /// `4 * LANES` bytes.
    #[inline(always)]
    fn load_int<T: Pod>(self, from: &[T]) -> Self::Int {
        read(from)
    }

    /// Stores `LANES` values.
    #[inline(always)]
    fn store(self, value: Self::F32, to: &mut [f32]) {
        write(value, to);
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    fn store_partial(self, value: Self::F32, to: &mut [f32]) {
        if to.len() >= Self::LANES {
            return self.store(value, to);
        }
        let mut lanes = [0.0; MAX_LANES];
        self.store(value, &mut lanes);
        to.copy_from_slice(&lanes[..to.len()]);
    }

    /// Stores `LANES` values.
    #[inline(always)]
    fn store_f64(self, value: Self::F64, to: &mut [f64]) {
        write(value, to);
    }

    /// Stores `4 * LANES` bytes.
    #[inline(always)]
    fn store_int<T: Pod>(self, value: Self::Int, to: &mut [T]) {
        write(value, to);
    }

    /// The same bits as integers.
    #[inline(always)]
    fn as_int(self, a: Self::F32) -> Self::Int {
        read(&[a])
    }

    /// The same bits as floats.
    #[inline(always)]
    fn as_f32(self, a: Self::Int) -> Self::F32 {
        read(&[a])
    }

    /// `value` in every lane.
    #[inline(always)]
    fn splat_u32(self, value: u32) -> Self::Int {
        self.as_int(self.splat(f32::from_bits(value)))
    }

    /// `value` in every byte.
    #[inline(always)]
    fn splat_u8(self, value: u8) -> Self::Int {
        self.splat_u32(u32::from_ne_bytes([value; 4]))
    }

    /// `value` in every lane.
    #[inline(always)]
    fn splat_f64(self, value: f64) -> Self::F64 {
        read(&[value; MAX_LANES])
    }

    /// The magnitude of each lane.
    #[inline(always)]
    fn abs(self, a: Self::F32) -> Self::F32 {
        self.as_f32(self.and(self.as_int(a), self.splat_u32(0x7FFF_FFFF)))
    }

    /// Transposes the first `LANES` vectors as a square matrix.
    #[inline(always)]
    #[doc(hidden)]
    fn transpose(self, rows: &mut [Self::F32; MAX_LANES]) {
        for _ in 0..Self::LANES.ilog2() {
            let from = *rows;
            for i in 0..Self::LANES / 2 {
                [rows[2 * i], rows[2 * i + 1]] = self.zip(from[i], from[i + Self::LANES / 2]);
            }
        }
    }

    /// The sum of the lanes.
    #[inline(always)]
    fn sum(self, a: Self::F32) -> f32 {
        self.sum4([a; 4])[0]
    }

    /// The sum of the lanes.
    #[inline(always)]
    fn sum_f64(self, a: Self::F64) -> f64 {
        let mut lanes = [0.0; MAX_LANES];
        self.store_f64(a, &mut lanes);
        let mut width = Self::LANES;
        while width > 1 {
            width /= 2;
            for lane in 0..width {
                lanes[lane] += lanes[lane + width];
            }
        }
        lanes[0]
    }
}

#[inline(always)]
pub(crate) fn lookup_each<V: Pod>(table: &[u8; 128], mut indices: V) -> V {
    for byte in bytemuck::bytes_of_mut(&mut indices) {
        *byte = table[usize::from(*byte & 127)];
    }
    indices
}

#[inline(always)]
fn permute_each<T: Pod + Into<u32>, V: Pod>(table: V, mut indices: V) -> V {
    let table: &[T] = bytemuck::cast_slice(std::slice::from_ref(&table));
    for lane in bytemuck::cast_slice_mut::<V, T>(std::slice::from_mut(&mut indices)) {
        *lane = table[(*lane).into() as usize % table.len()];
    }
    indices
}

/// The byte shuffle within one segment that [`Simd::deal_u8`] ends with.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) const DEAL: [u8; 16] = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15];

/// The byte shuffle within one segment that [`Simd::drop_high_u8`] starts with.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) const DROP_HIGH: [u8; 16] = [0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0];
