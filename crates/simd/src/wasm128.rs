//! WebAssembly's 128-bit vectors. A module cannot ask what its engine has, so this target exists only
//! in builds with the feature `simd128`.

use std::arch::wasm32::*;

use bytemuck::cast;

use crate::primitives::{Simd, read, sealed::Sealed};
use crate::scalar::{F16_REBIAS, QUIET_NAN};
use crate::shuffles::{DEAL, DROP_HIGH, REPEAT};
use crate::target::Kernel;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Wasm128;

impl Wasm128 {
    pub(crate) fn detect() -> Option<Self> {
        Some(Self)
    }

    #[inline(never)]
    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }
}

type V = v128;
type D = [v128; 2];

impl Sealed for Wasm128 {}

impl Simd for Wasm128 {
    type F32 = V;
    type F64 = D;
    type Int = V;
    type Table = V;

    const LANES: usize = 4;
    // As on x86, which has the fewest of the CPUs that an engine may run on.
    const REGISTERS: usize = 16;
    const HAS_FMA: bool = false;

    plain! {
        splat(value: f32) -> V = f32x4_splat(value);
        add(a: V, b: V) -> V = f32x4_add(a, b);
        sub(a: V, b: V) -> V = f32x4_sub(a, b);
        mul(a: V, b: V) -> V = f32x4_mul(a, b);
        div(a: V, b: V) -> V = f32x4_div(a, b);
        mul_add(a: V, b: V, c: V) -> V = f32x4_add(f32x4_mul(a, b), c);
        // These give their first operand unless the second beats it.
        min(a: V, b: V) -> V = f32x4_pmin(b, a);
        max(a: V, b: V) -> V = f32x4_pmax(b, a);
        less(a: V, b: V) -> V = f32x4_lt(a, b);
        sum4(v: [V; 4]) -> [f32; 4] = cast(add_neighbours(add_neighbours(v[0], v[1]), add_neighbours(v[2], v[3])));
        extremes(low: V, high: V) -> [f32; 2] = {
            let low = f32x4_pmin(low, i32x4_shuffle::<2, 3, 0, 1>(low, low));
            let high = f32x4_pmax(high, i32x4_shuffle::<2, 3, 0, 1>(high, high));
            [
                f32x4_extract_lane::<0>(f32x4_pmin(low, i32x4_shuffle::<1, 0, 3, 2>(low, low))),
                f32x4_extract_lane::<0>(f32x4_pmax(high, i32x4_shuffle::<1, 0, 3, 2>(high, high))),
            ]
        };
        zip(a: V, b: V) -> [V; 2] = [i32x4_shuffle::<0, 4, 1, 5>(a, b), i32x4_shuffle::<2, 6, 3, 7>(a, b)];

        widen(a: V) -> D = [f64x2_promote_low_f32x4(a), f64x2_promote_low_f32x4(i64x2_shuffle::<1, 1>(a, a))];
        add_f64(a: D, b: D) -> D = [f64x2_add(a[0], b[0]), f64x2_add(a[1], b[1])];
        mul_add_f64(a: D, b: D, c: D) -> D =
            [f64x2_add(f64x2_mul(a[0], b[0]), c[0]), f64x2_add(f64x2_mul(a[1], b[1]), c[1])];

        and(a: V, b: V) -> V = v128_and(a, b);
        or(a: V, b: V) -> V = v128_or(a, b);
        xor(a: V, b: V) -> V = v128_xor(a, b);
        add_u8(a: V, b: V) -> V = u8x16_add(a, b);
        sub_u8(a: V, b: V) -> V = u8x16_sub(a, b);
        min_u8(a: V, b: V) -> V = u8x16_min(a, b);
        max_u8(a: V, b: V) -> V = u8x16_max(a, b);
        add_i32(a: V, b: V) -> V = i32x4_add(a, b);
        sub_i32(a: V, b: V) -> V = i32x4_sub(a, b);
        max_i32(a: V, b: V) -> V = i32x4_max(a, b);
        shl_u32(a: V, bits: u8) -> V = u32x4_shl(a, bits.into());
        shr_u32(a: V, bits: u8) -> V = u32x4_shr(a, bits.into());
        i32_to_f32(a: V) -> V = f32x4_convert_i32x4(a);
        dot_i16(a: V, b: V, sum: V) -> V = i32x4_add(sum, i32x4_dot_i16x8(a, b));
        dot_i8(a: V, b: V, sum: V) -> V = {
            let even = i32x4_dot_i16x8(i16x8_shr(i16x8_shl(a, 8), 8), i16x8_shr(i16x8_shl(b, 8), 8));
            let odd = i32x4_dot_i16x8(i16x8_shr(a, 8), i16x8_shr(b, 8));
            i32x4_add(sum, i32x4_add(even, odd))
        };
        mul_sign_i8(a: V, b: V) -> V = {
            let is_negative = i8x16_lt(b, i8x16_splat(0));
            v128_andnot(i8x16_sub(v128_xor(a, is_negative), is_negative), i8x16_eq(b, i8x16_splat(0)))
        };

        mul_u16(a: V, b: V) -> V = u16x8_mul(a, b);
        unzip_segments(a: V, b: V) -> [V; 2] = [u32x4_shuffle::<0, 2, 4, 6>(a, b), u32x4_shuffle::<1, 3, 5, 7>(a, b)];
        shuffle_segments(a: V, indices: V) -> V = u8x16_swizzle(a, indices);
        repeat_byte(a: V, byte: usize) -> V = u8x16_swizzle(a, cast(REPEAT[byte]));
        deal_u8(a: V) -> V = u8x16_swizzle(a, cast(DEAL));
        drop_high_u8(a: V) -> V = u8x16_swizzle(a, cast(DROP_HIGH));
        zip_u8(a: V, b: V) -> [V; 2] = [
            u8x16_shuffle::<0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23>(a, b),
            u8x16_shuffle::<8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31>(a, b),
        ];
        transpose_segments(v: [V; 4]) -> [V; 4] = {
            let [ab_low, ab_high] = Self.zip(v[0], v[1]);
            let [cd_low, cd_high] = Self.zip(v[2], v[3]);
            [
                i64x2_shuffle::<0, 2>(ab_low, cd_low), i64x2_shuffle::<1, 3>(ab_low, cd_low),
                i64x2_shuffle::<0, 2>(ab_high, cd_high), i64x2_shuffle::<1, 3>(ab_high, cd_high),
            ]
        };
        halve_u32(v: [V; 2]) -> V = {
            let half = u32x4_splat(0xFFFF);
            u16x8_narrow_i32x4(v128_and(v[0], half), v128_and(v[1], half))
        };
        narrow_u32(v: [V; 4]) -> V = {
            let byte = u32x4_splat(0xFF);
            let low = u16x8_narrow_i32x4(v128_and(v[0], byte), v128_and(v[1], byte));
            let high = u16x8_narrow_i32x4(v128_and(v[2], byte), v128_and(v[3], byte));
            u8x16_narrow_i16x8(low, high)
        };
        join_halves(low: V, high: V) -> V = i64x2_shuffle::<0, 3>(low, high);
        repeat_quad(quad: &[f32; 4], _part: usize) -> V = read(quad);
        repeat_pair(pair: &[u32; 2], _part: usize) -> V = u64x2_splat(read(pair));
        sum_quads(v: &[V]) -> [f32; 4] = Self.sum4([v[0], v[1], v[2], v[3]]);

        table(bytes: &[u8; 16]) -> V = read(bytes);
        map_table(bytes: &[u8; 16], f: impl Fn(V) -> [V; 2]) -> [V; 2] = f(read(bytes));
        lookup(table: V, indices: V) -> V = u8x16_swizzle(table, indices);
        lookup32(table: &[u8; 32], indices: V) -> V = lookup_by_parts(table, indices);
        lookup64(table: &[u8; 64], indices: V) -> V = lookup_by_parts(table, indices);

        load_i8_as_i32(from: &[u8]) -> V = i32x4_extend_low_i16x8(i16x8_extend_low_i8x16(u32x4_splat(read(from))));
        load_i8_as_i16(from: &[u8]) -> V = i16x8_extend_low_i8x16(u64x2_splat(read(from)));
        load_u16_as_u32(from: &[u8]) -> V = u32x4_extend_low_u16x8(u64x2_splat(read(from)));
        load_f16(from: &[u8]) -> V = {
            let half = i32x4_extend_low_i16x8(u64x2_splat(read(from)));
            let magnitude = v128_and(half, u32x4_splat(0x7FFF));
            let finite = f32x4_mul(u32x4_shl(magnitude, 13), f32x4_splat(F16_REBIAS));
            let infinite = v128_and(i32x4_gt(magnitude, u32x4_splat(0x7BFF)), f32x4_splat(f32::INFINITY));
            let nan = v128_and(i32x4_gt(magnitude, u32x4_splat(0x7C00)), u32x4_splat(QUIET_NAN));
            let sign = v128_and(half, i32x4_splat(i32::MIN));
            v128_or(v128_or(finite, sign), v128_or(infinite, nan))
        };
        load_nibbles(from: &[u8]) -> V = {
            let bytes = u64x2_splat(read(from));
            v128_and(i64x2_shuffle::<0, 2>(bytes, u64x2_shr(bytes, 4)), u8x16_splat(15))
        };
        prefetch(_bytes: &[u8], _offset: usize) -> () = ();
    }

    #[inline(always)]
    fn load_segments<'a>(self, segment: impl Fn(usize) -> &'a [u8; 16]) -> V {
        read(segment(0))
    }
}

/// The sum of each even lane and the next: those of `a`, and then those of `b`.
#[inline(always)]
fn add_neighbours(a: V, b: V) -> V {
    f32x4_add(i32x4_shuffle::<0, 2, 4, 6>(a, b), i32x4_shuffle::<1, 3, 5, 7>(a, b))
}

/// A swizzle gives 0 for any index outside its 16 entries, so only one part finds each.
#[inline(always)]
fn lookup_by_parts(table: &[u8], indices: V) -> V {
    let mut found = u8x16_splat(0);
    for (part, entries) in table.chunks_exact(16).enumerate() {
        let within = u8x16_sub(indices, u8x16_splat(16 * part as u8));
        found = v128_or(found, u8x16_swizzle(read(entries), within));
    }
    found
}
