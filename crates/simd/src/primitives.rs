//! What a kernel may ask of a target.

use bytemuck::Pod;

use crate::portable::{SEGMENT, bytes_by_shifts, from_lanes, lane, lanes, look_up_each, zip_lanes};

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

/// [`Simd::dot_i8_2x2`] where sums are not interleaved.
#[inline(always)]
pub(crate) fn dot_i8_2x2_in_turn<S: Simd>(
    s: S,
    a: [S::Int; 2],
    words: [[u32; 2]; 2],
    mut sums: [S::Int; 2],
) -> [S::Int; 2] {
    for (sum, [first, second]) in sums.iter_mut().zip(words) {
        *sum = s.dot_i8(a[1], s.splat_u32(second), s.dot_i8(a[0], s.splat_u32(first), *sum));
    }
    sums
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
    /// Whether it serves only CPUs that are old or rare. Kernels then compile fewer sizes of tile for it.
    #[doc(hidden)]
    const IS_FALLBACK: bool = false;
    /// Whether [`lookup128`](Self::lookup128) and [`bytes_from_bits`](Self::bytes_from_bits) are single
    /// instructions.
    #[doc(hidden)]
    const HAS_LOOKUP128: bool = false;
    /// Whether [`dot_i8`](Self::dot_i8) adds each two products in 16 bits first. That takes three
    /// instructions in all, and limits its second operand.
    #[doc(hidden)]
    const PAIRS_BYTES: bool = false;
    /// What [`dot_i8`](Self::dot_i8) wants added to its first operand: 128 where the instruction
    /// takes that one unsigned, and otherwise 0.
    #[doc(hidden)]
    const BYTE_BIAS: u8 = 0;
    /// Whether [`dot_i8_2x2`](Self::dot_i8_2x2) takes half the instructions of its four parts.
    #[doc(hidden)]
    const HAS_BYTE_MATRICES: bool = false;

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

    /// Asks for the cache line at `bytes[offset]`. The offset may lie outside the slice.
    fn prefetch(self, bytes: &[u8], offset: usize);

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

    // The specialised primitives. Each has a default that is right on any target.

    /// Each vector's lanes joined by `merge`, which works lane by lane and in any order.
    #[inline(always)]
    #[doc(hidden)]
    fn fold4(
        self,
        mut vectors: [Self::F32; 4],
        merge: impl Fn(Self::F32, Self::F32) -> Self::F32,
    ) -> [f32; 4] {
        for vector in &mut vectors {
            for _ in 0..Self::LANES.ilog2() {
                let [low, high] = self.zip(*vector, *vector);
                *vector = merge(low, high);
            }
        }
        from_lanes(|index| lane::<f32, _>(vectors[index], 0))
    }

    /// The sum of each vector's lanes, added in the same order for all four.
    #[inline(always)]
    #[doc(hidden)]
    fn sum4(self, vectors: [Self::F32; 4]) -> [f32; 4] {
        self.fold4(
            vectors,
            #[inline(always)]
            |a, b| self.add(a, b),
        )
    }

    /// Ones in the lanes where `a < b`, and zeros in the others.
    #[inline(always)]
    #[doc(hidden)]
    fn less(self, a: Self::F32, b: Self::F32) -> Self::Int {
        from_lanes(
            #[inline(always)]
            |index| -i32::from(lane::<f32, _>(a, index) < lane::<f32, _>(b, index)),
        )
    }

    /// The bits of `yes` where `mask` has ones, and those of `no` elsewhere.
    #[inline(always)]
    #[doc(hidden)]
    fn select(self, mask: Self::Int, yes: Self::Int, no: Self::Int) -> Self::Int {
        self.xor(no, self.and(mask, self.xor(yes, no)))
    }

    /// Lane `i ^ distance` in each lane `i`. `distance` is a constant power of two below `LANES`.
    #[inline(always)]
    #[doc(hidden)]
    fn swap_lanes(self, a: Self::F32, distance: usize) -> Self::F32 {
        from_lanes(
            #[inline(always)]
            |index| lane::<f32, _>(a, index ^ distance),
        )
    }

    /// Wrapping `a - b`.
    #[inline(always)]
    #[doc(hidden)]
    fn sub_u8(self, a: Self::Int, b: Self::Int) -> Self::Int {
        zip_lanes(a, b, u8::wrapping_sub)
    }

    /// The greater of `a` and `b`.
    #[inline(always)]
    #[doc(hidden)]
    fn max_u8(self, a: Self::Int, b: Self::Int) -> Self::Int {
        zip_lanes(a, b, u8::max)
    }

    /// The greatest byte of each segment, in all the bytes of that segment.
    #[inline(always)]
    #[doc(hidden)]
    fn spread_max_u8(self, a: Self::Int) -> Self::Int {
        let len = SEGMENT.min(4 * Self::LANES);
        from_lanes(|index| {
            lanes::<u8, _>(&[a])[index / len * len..][..len].iter().fold(0, |a, &b| a.max(b))
        })
    }

    /// Wrapping `a * b.signum()`.
    #[inline(always)]
    #[doc(hidden)]
    fn mul_sign_i8(self, a: Self::Int, b: Self::Int) -> Self::Int {
        zip_lanes(a, b, |a: i8, b| a.wrapping_mul(b.signum()))
    }

    /// Wrapping `a + b`.
    #[inline(always)]
    #[doc(hidden)]
    fn add_i16(self, a: Self::Int, b: Self::Int) -> Self::Int {
        zip_lanes(a, b, i16::wrapping_add)
    }

    /// Wrapping `a * b`.
    #[inline(always)]
    #[doc(hidden)]
    fn mul_u16(self, a: Self::Int, b: Self::Int) -> Self::Int {
        zip_lanes(a, b, u16::wrapping_mul)
    }

    /// The upper half of `a * b`.
    #[inline(always)]
    #[doc(hidden)]
    fn mul_high_u16(self, a: Self::Int, b: Self::Int) -> Self::Int {
        zip_lanes(a, b, |a: u16, b| ((u32::from(a) * u32::from(b)) >> 16) as u16)
    }

    /// Wrapping `a - b`.
    #[inline(always)]
    #[doc(hidden)]
    fn sub_i32(self, a: Self::Int, b: Self::Int) -> Self::Int {
        zip_lanes(a, b, i32::wrapping_sub)
    }

    /// The greater of `a` and `b`.
    #[inline(always)]
    #[doc(hidden)]
    fn max_i32(self, a: Self::Int, b: Self::Int) -> Self::Int {
        zip_lanes(a, b, i32::max)
    }

    /// Adds to each i32 of `sum`, wrapping, the four products of the bytes in that lane.
    ///
    /// `a` is unsigned if [`BYTE_BIAS`](Self::BYTE_BIAS) is 128, and otherwise signed. `b` is signed,
    /// and must not be -128. If the target [pairs bytes](Self::PAIRS_BYTES), the sum of each even
    /// byte of `b` and the next must be within ±128, or else `a` below 128. Then nothing saturates.
    #[inline(always)]
    #[doc(hidden)]
    fn dot_i8(self, a: Self::Int, b: Self::Int, sum: Self::Int) -> Self::Int {
        let product = |byte| i32::from(lane::<i8, _>(a, byte)) * i32::from(lane::<i8, _>(b, byte));
        from_lanes(|index| {
            (4 * index..4 * index + 4).map(product).fold(lane(sum, index), i32::wrapping_add)
        })
    }

    /// [`dot_i8`](Self::dot_i8) twice, with every byte of `a` from 0 to 127.
    ///
    /// A target that [pairs bytes](Self::PAIRS_BYTES) adds the four products of each half of a lane
    /// in 16 bits. There, the positive ones among their bytes of `b` must add up to at most 258, and
    /// so must the magnitudes of the negative ones.
    #[inline(always)]
    #[doc(hidden)]
    fn dot_i8_twice(self, a: [Self::Int; 2], b: [Self::Int; 2], sum: Self::Int) -> Self::Int {
        self.dot_i8(a[1], b[1], self.dot_i8(a[0], b[0], sum))
    }

    /// Four of [`dot_i8`](Self::dot_i8): sum `i` gets `a[0]` times `words[i][0]`, and `a[1]` times
    /// `words[i][1]`, with the words in every lane. The sums are [interleaved](Self::interleave_sums).
    #[inline(always)]
    #[doc(hidden)]
    fn dot_i8_2x2(
        self,
        a: [Self::Int; 2],
        words: [[u32; 2]; 2],
        sums: [Self::Int; 2],
    ) -> [Self::Int; 2] {
        dot_i8_2x2_in_turn(self, a, words, sums)
    }

    /// Puts two vectors of sums into the order that [`dot_i8_2x2`](Self::dot_i8_2x2) keeps them in, or back.
    #[inline(always)]
    #[doc(hidden)]
    fn interleave_sums(self, sums: [Self::Int; 2]) -> [Self::Int; 2] {
        sums
    }

    /// Adds to each i16 of `sum`, wrapping, the two products of the bytes in its place. Every byte
    /// of `a` is from 0 to 127, and `b` is signed. It is for a target that [pairs bytes](Self::PAIRS_BYTES).
    #[inline(always)]
    #[doc(hidden)]
    fn dot_i8_in_pairs(self, a: Self::Int, b: Self::Int, sum: Self::Int) -> Self::Int {
        let product = |byte| i16::from(lane::<i8, _>(a, byte)) * i16::from(lane::<i8, _>(b, byte));
        from_lanes(|index| {
            lane::<i16, _>(sum, index).wrapping_add(product(2 * index) + product(2 * index + 1))
        })
    }

    /// `a`, hidden from the compiler where that would otherwise regroup a chain of additions into a
    /// tree, and run out of registers for the addends.
    #[inline(always)]
    #[doc(hidden)]
    fn opaque(self, a: Self::Int) -> Self::Int {
        a
    }

    /// The IEEE half-precision value whose bits are `bits(lane)`, in each lane.
    #[inline(always)]
    #[doc(hidden)]
    fn f16_by_lane(self, bits: impl Fn(usize) -> i16) -> Self::F32 {
        let mut halves = [0; MAX_LANES];
        for lane in 0..Self::LANES {
            halves[lane] = bits(lane);
        }
        self.load_f16(bytemuck::cast_slice(&halves))
    }

    /// Byte `byte` of each u32 lane, in all four bytes of that lane.
    #[inline(always)]
    #[doc(hidden)]
    fn repeat_byte(self, a: Self::Int, byte: usize) -> Self::Int {
        from_lanes(
            #[inline(always)]
            |index| lane::<u8, _>(a, index / 4 * 4 + byte),
        )
    }

    /// In byte `i` of each u32 lane, the 8 bits of that lane from bit `starts[i]` on. Bits that lie outside
    /// the lane may be anything.
    #[inline(always)]
    #[doc(hidden)]
    fn bytes_from_bits(self, a: Self::Int, starts: [i8; 4]) -> Self::Int {
        bytes_by_shifts(self, a, starts)
    }

    /// Each byte of `choices[1]` where that of `selectors` has `bit` set, and otherwise that of `choices[0]`.
    #[inline(always)]
    #[doc(hidden)]
    fn choose_bytes(self, selectors: Self::Int, bit: u8, choices: [Self::Int; 2]) -> Self::Int {
        from_lanes(
            #[inline(always)]
            |index| {
                let choice = lane::<u8, _>(selectors, index) >> bit & 1;
                lane::<u8, _>(choices[usize::from(choice)], index)
            },
        )
    }

    /// Transposes the u32 values of four vectors as a 4 × 4 matrix in each segment. It needs at
    /// least four lanes.
    #[inline(always)]
    #[doc(hidden)]
    fn transpose_segments(self, vectors: [Self::Int; 4]) -> [Self::Int; 4] {
        from_lanes(|index| {
            let vector = index / Self::LANES;
            let place = index % Self::LANES;
            lane::<u32, _>(vectors[place % 4], place / 4 * 4 + vector)
        })
    }

    /// In each segment, the even u32 values of `a` and of `b`; and likewise the odd ones.
    #[inline(always)]
    #[doc(hidden)]
    fn unzip_segments(self, a: Self::Int, b: Self::Int) -> [Self::Int; 2] {
        let words = Self::LANES.min(SEGMENT / 4);
        from_lanes(|index| {
            let (parity, place) = (index / Self::LANES, index % Self::LANES);
            let among_both = place % words * 2 + parity;
            lane::<u32, _>([a, b][among_both / words], place / words * words + among_both % words)
        })
    }

    /// For each byte `i` of `indices`, byte `i` of the same segment of `a`, or 0 where `i` is 128.
    #[inline(always)]
    #[doc(hidden)]
    fn shuffle_segments(self, a: Self::Int, indices: Self::Int) -> Self::Int {
        from_lanes(|place| match lane::<u8, _>(indices, place) {
            128.. => 0,
            index => lane::<u8, _>(a, place / SEGMENT * SEGMENT + usize::from(index)),
        })
    }

    /// Interleaves the bytes of `a` and `b`: the lower half of each segment, then the upper.
    #[inline(always)]
    #[doc(hidden)]
    fn zip_u8(self, a: Self::Int, b: Self::Int) -> [Self::Int; 2] {
        let len = SEGMENT.min(4 * Self::LANES);
        let byte = |half: usize, index: usize| -> u8 {
            lane([a, b][index % 2], index / len * len + (half * len + index % len) / 2)
        };
        [from_lanes(|index| byte(0, index)), from_lanes(|index| byte(1, index))]
    }

    /// After [`zip_u8`](Self::zip_u8), split each result into its even and its odd u16 values.
    /// This is the byte position that value `index` of those four vectors came from.
    #[inline(always)]
    #[doc(hidden)]
    fn zipped_position(index: usize) -> usize {
        let vector = index / Self::LANES;
        let lane = index % Self::LANES;
        let per_segment = Self::LANES.min(4);
        let segment = lane / per_segment * 4 * per_segment;
        segment + vector / 2 * 2 * per_segment + lane % per_segment * 2 + vector % 2
    }

    /// Moves byte `i` to [`zipped_position(i)`](Self::zipped_position), which makes the result of
    /// zipping and splitting come out in the original order.
    #[inline(always)]
    #[doc(hidden)]
    fn deal_u8(self, a: Self::Int) -> Self::Int {
        let mut dealt = [0u8; 4 * MAX_LANES];
        for index in 0..4 * Self::LANES {
            dealt[Self::zipped_position(index)] = lane(a, index);
        }
        read(&dealt)
    }

    /// The low byte of each u32 lane of four vectors, in order.
    #[inline(always)]
    #[doc(hidden)]
    fn narrow_u32(self, vectors: [Self::Int; 4]) -> Self::Int {
        from_lanes(|index| lanes::<u32, _>(&vectors)[index] as u8)
    }

    /// The low half of each u32 lane of two vectors, in order.
    #[inline(always)]
    #[doc(hidden)]
    fn halve_u32(self, vectors: [Self::Int; 2]) -> Self::Int {
        from_lanes(|index| lanes::<u32, _>(&vectors)[index] as u16)
    }

    /// The low three bytes of each u32 lane, in order. The last quarter of the result is unspecified.
    #[inline(always)]
    #[doc(hidden)]
    fn drop_high_u8(self, a: Self::Int) -> Self::Int {
        from_lanes(|index| lane::<u8, _>(a, (index / 3 * 4 + index % 3) % (4 * Self::LANES)))
    }

    /// The lower half of the bytes of `low` and the upper half of those of `high`.
    #[inline(always)]
    #[doc(hidden)]
    fn join_halves(self, low: Self::Int, high: Self::Int) -> Self::Int {
        from_lanes(|index| lane::<u8, _>(if index < 2 * Self::LANES { low } else { high }, index))
    }

    /// As [`lookup`](Self::lookup) with `i % 16`, for bytes below 128.
    #[inline(always)]
    #[doc(hidden)]
    fn lookup_wrapping(self, table: Self::Table, indices: Self::Int) -> Self::Int {
        self.lookup(table, self.and(indices, self.splat_u8(15)))
    }

    /// `table[i]` for each byte `i`, which must be below 32.
    #[inline(always)]
    #[doc(hidden)]
    fn lookup32(self, table: &[u8; 32], indices: Self::Int) -> Self::Int {
        look_up_each(table, indices)
    }

    /// `table[i]` for each byte `i`, which must be below 64. With [`HAS_LOOKUP128`](Self::HAS_LOOKUP128)
    /// it may be any, and is taken modulo 64.
    #[inline(always)]
    #[doc(hidden)]
    fn lookup64(self, table: &[u8; 64], indices: Self::Int) -> Self::Int {
        look_up_each(table, indices)
    }

    /// `table[i & 127]` for each byte `i`.
    #[inline(always)]
    #[doc(hidden)]
    fn lookup128(self, table: &[u8; 128], indices: Self::Int) -> Self::Int {
        look_up_each(table, indices)
    }

    /// Lane `i % LANES` of `table` for each u32 `i`. It is one instruction where `LANES` is 16.
    #[inline(always)]
    #[doc(hidden)]
    fn permute(self, table: Self::F32, indices: Self::Int) -> Self::F32 {
        self.as_f32(look_up_each(lanes::<u32, _>(&[table]), indices))
    }

    /// As [`permute`](Self::permute), on `2 * LANES` u16 values.
    #[inline(always)]
    #[doc(hidden)]
    fn permute_u16(self, table: Self::Int, indices: Self::Int) -> Self::Int {
        look_up_each(lanes::<u16, _>(&[table]), indices)
    }

    /// The low nibbles of `2 * LANES` bytes and then their high nibbles, one per byte.
    #[inline(always)]
    #[doc(hidden)]
    fn load_nibbles(self, from: &[u8]) -> Self::Int {
        let half = 2 * Self::LANES;
        from_lanes(|index| from[index % half] >> (index / half * 4) & 15)
    }

    /// [`lookup`](Self::lookup) of [`load_nibbles`](Self::load_nibbles).
    #[inline(always)]
    #[doc(hidden)]
    fn lookup_nibbles(self, table: Self::Table, from: &[u8]) -> Self::Int {
        self.lookup(table, self.load_nibbles(from))
    }

    /// A vector whose segment `i` is `segment(i)`.
    #[inline(always)]
    #[doc(hidden)]
    fn load_segments<'a>(self, segment: impl Fn(usize) -> &'a [u8; SEGMENT]) -> Self::Int {
        from_lanes(|index| segment(index / SEGMENT)[index % SEGMENT])
    }

    /// A vector whose lane `i` is `word(i)`.
    #[inline(always)]
    #[doc(hidden)]
    fn load_words<'a>(self, word: impl Fn(usize) -> &'a [u8; 4]) -> Self::Int {
        from_lanes(
            #[inline(always)]
            |lane| u32::from_le_bytes(*word(lane)),
        )
    }

    /// Two vectors, whose lanes `i` are the two halves of `pair(i)`.
    #[inline(always)]
    #[doc(hidden)]
    fn load_word_pairs<'a>(self, pair: impl Fn(usize) -> &'a [u8; 8]) -> [Self::Int; 2] {
        // Unzipping takes two lanes of a segment from each vector. As floats, the compiler loads two pairs
        // with two instructions and not three.
        let per_vector = Self::LANES.div_ceil(2);
        let [a, b] = from_lanes(
            #[inline(always)]
            |place| {
                let (vector, place) = (place / per_vector, place % per_vector);
                f64::from_le_bytes(*pair(place / 2 * 4 + 2 * vector + place % 2))
            },
        );
        self.unzip_segments(a, b)
    }

    /// The first vector of `bytes` repeated without end.
    #[inline(always)]
    #[doc(hidden)]
    fn repeat_32_bytes(self, bytes: &[u8; 32]) -> Self::Int {
        from_lanes(|index| bytes[index % 32])
    }

    /// Vector `part` of `quad` repeated without end.
    #[inline(always)]
    #[doc(hidden)]
    fn repeat_quad(self, quad: &[f32; 4], part: usize) -> Self::F32 {
        from_lanes(|index| quad[(part * Self::LANES + index) % 4])
    }

    /// Vector `part` of `pair` repeated without end.
    #[inline(always)]
    #[doc(hidden)]
    fn repeat_pair(self, pair: &[u32; 2], part: usize) -> Self::Int {
        from_lanes(|index| pair[(part * Self::LANES + index) % 2])
    }

    /// The sum of each four neighbours among the first 16 values.
    #[inline(always)]
    #[doc(hidden)]
    fn sum_quads(self, vectors: &[Self::F32]) -> [f32; 4] {
        let quads = lanes::<[f32; 4], _>(&vectors[..16 / Self::LANES]);
        from_lanes(|index| {
            (quads[index][0] + quads[index][1]) + (quads[index][2] + quads[index][3])
        })
    }

    /// The wrapping sum of each two neighbours among the first 8 values. A vector of 16 lanes has
    /// its halves added first.
    #[inline(always)]
    #[doc(hidden)]
    fn sum_pairs_i32(self, vectors: &[Self::Int]) -> [i32; 4] {
        let mut sums = [0i32; 4];
        for index in 0..Self::LANES.max(8) {
            let sum = &mut sums[index % 8 / 2];
            *sum = sum.wrapping_add(lanes(vectors)[index]);
        }
        sums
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

    /// As [`prefetch`](Self::prefetch), but only into the second-level cache, which can wait for
    /// more lines at once.
    #[inline(always)]
    #[doc(hidden)]
    fn prefetch_far(self, bytes: &[u8], offset: usize) {
        self.prefetch(bytes, offset);
    }
}
