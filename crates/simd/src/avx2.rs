//! 256-bit x86 vectors, with FMA and F16C, at two levels: Haswell's, and Alder Lake's or
//! Zen 5's, which adds fused integer multiply-adds (AVX-VNNI).

use std::arch::x86_64::*;

use bytemuck::cast;

use crate::primitives::{Simd, read, sealed::Sealed};
use crate::shuffles::{DEAL, DROP_HIGH, REPEAT};
use crate::sse4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Avx2<const VNNI: bool>(());

token!(Avx2<false>; "avx2", "fma", "f16c");
token!(Avx2<true>, adds DOT_PRODUCTS to Avx2::<false>(()); "avx2", "fma", "f16c", "avxvnni");

type F = __m256;
type D = [__m256d; 2];
type I = __m256i;

impl<const VNNI: bool> Sealed for Avx2<VNNI> {}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F32 = F;
    type F64 = D;
    type Int = I;
    type Table = I;

    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const HAS_FMA: bool = true;
    const PAIRS_BYTES: bool = !VNNI;
    const BYTE_BIAS: u8 = 128;

    intrinsics! {
        splat(value: f32) -> F = _mm256_set1_ps(value);
        add(a: F, b: F) -> F = _mm256_add_ps(a, b);
        sub(a: F, b: F) -> F = _mm256_sub_ps(a, b);
        mul(a: F, b: F) -> F = _mm256_mul_ps(a, b);
        div(a: F, b: F) -> F = _mm256_div_ps(a, b);
        mul_add(a: F, b: F, c: F) -> F = _mm256_fmadd_ps(a, b, c);
        min(a: F, b: F) -> F = _mm256_min_ps(a, b);
        max(a: F, b: F) -> F = _mm256_max_ps(a, b);
        fold4(v: [F; 4], merge: impl Fn(F, F) -> F) -> [f32; 4] = {
            let ab = merge(_mm256_unpacklo_ps(v[0], v[1]), _mm256_unpackhi_ps(v[0], v[1]));
            let cd = merge(_mm256_unpacklo_ps(v[2], v[3]), _mm256_unpackhi_ps(v[2], v[3]));
            let all = merge(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xEE>(ab, cd));
            cast(_mm256_castps256_ps128(merge(all, _mm256_permute2f128_ps::<1>(all, all))))
        };
        extremes(low: F, high: F) -> [f32; 2] = extremes(low, high);
        zip(a: F, b: F) -> [F; 2] = {
            let low = _mm256_unpacklo_ps(a, b);
            let high = _mm256_unpackhi_ps(a, b);
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        };

        widen(a: F) -> D =
            [_mm256_cvtps_pd(_mm256_castps256_ps128(a)), _mm256_cvtps_pd(_mm256_extractf128_ps::<1>(a))];
        add_f64(a: D, b: D) -> D = [_mm256_add_pd(a[0], b[0]), _mm256_add_pd(a[1], b[1])];
        mul_add_f64(a: D, b: D, c: D) -> D = [_mm256_fmadd_pd(a[0], b[0], c[0]), _mm256_fmadd_pd(a[1], b[1], c[1])];

        and(a: I, b: I) -> I = _mm256_and_si256(a, b);
        or(a: I, b: I) -> I = _mm256_or_si256(a, b);
        xor(a: I, b: I) -> I = _mm256_xor_si256(a, b);
        add_u8(a: I, b: I) -> I = _mm256_add_epi8(a, b);
        min_u8(a: I, b: I) -> I = _mm256_min_epu8(a, b);
        sub_u8(a: I, b: I) -> I = _mm256_sub_epi8(a, b);
        max_u8(a: I, b: I) -> I = _mm256_max_epu8(a, b);
        spread_max_u8(a: I) -> I = {
            let a = _mm256_max_epu8(a, _mm256_alignr_epi8::<8>(a, a));
            let a = _mm256_max_epu8(a, _mm256_alignr_epi8::<4>(a, a));
            let a = _mm256_max_epu8(a, _mm256_alignr_epi8::<2>(a, a));
            _mm256_max_epu8(a, _mm256_alignr_epi8::<1>(a, a))
        };
        sub_i32(a: I, b: I) -> I = _mm256_sub_epi32(a, b);
        max_i32(a: I, b: I) -> I = _mm256_max_epi32(a, b);
        dot_i8(a: I, b: I, sum: I) -> I = if const { VNNI } {
            _mm256_dpbusd_avx_epi32(sum, a, b)
        } else {
            let pairs = _mm256_maddubs_epi16(a, b);
            _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
        };
        dot_i8_twice(a: [I; 2], b: [I; 2], sum: I) -> I = if const { VNNI } {
            _mm256_dpbusd_avx_epi32(_mm256_dpbusd_avx_epi32(sum, a[0], b[0]), a[1], b[1])
        } else {
            let fours = _mm256_add_epi16(_mm256_maddubs_epi16(a[0], b[0]), _mm256_maddubs_epi16(a[1], b[1]));
            _mm256_add_epi32(sum, _mm256_madd_epi16(fours, ones_from_memory()))
        };
        dot_i8_in_pairs(a: I, b: I, sum: I) -> I = _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b));
        opaque(a: I) -> I = if const { VNNI } { a } else { opaque(a) };
        lookup_wrapping(table: I, indices: I) -> I = _mm256_shuffle_epi8(table, indices);
        add_i16(a: I, b: I) -> I = _mm256_add_epi16(a, b);
        mul_u16(a: I, b: I) -> I = _mm256_mullo_epi16(a, b);
        mul_high_u16(a: I, b: I) -> I = _mm256_mulhi_epu16(a, b);
        unzip_segments(a: I, b: I) -> [I; 2] =
            cast([_mm256_shuffle_ps::<0x88>(cast(a), cast(b)), _mm256_shuffle_ps::<0xDD>(cast(a), cast(b))]);
        shuffle_segments(a: I, indices: I) -> I = _mm256_shuffle_epi8(a, indices);
        repeat_byte(a: I, byte: usize) -> I = _mm256_shuffle_epi8(a, cast([REPEAT[byte]; 2]));
        transpose_segments(v: [I; 4]) -> [I; 4] = {
            let ab_low = _mm256_unpacklo_epi32(v[0], v[1]);
            let ab_high = _mm256_unpackhi_epi32(v[0], v[1]);
            let cd_low = _mm256_unpacklo_epi32(v[2], v[3]);
            let cd_high = _mm256_unpackhi_epi32(v[2], v[3]);
            [
                _mm256_unpacklo_epi64(ab_low, cd_low), _mm256_unpackhi_epi64(ab_low, cd_low),
                _mm256_unpacklo_epi64(ab_high, cd_high), _mm256_unpackhi_epi64(ab_high, cd_high),
            ]
        };
        halve_u32(v: [I; 2]) -> I = {
            let half = _mm256_set1_epi32(0xFFFF);
            let packed = _mm256_packus_epi32(_mm256_and_si256(v[0], half), _mm256_and_si256(v[1], half));
            _mm256_permute4x64_epi64::<0xD8>(packed)
        };
        mul_sign_i8(a: I, b: I) -> I = _mm256_sign_epi8(a, b);
        add_i32(a: I, b: I) -> I = _mm256_add_epi32(a, b);
        shl_u32(a: I, bits: u8) -> I = _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits.into()));
        shr_u32(a: I, bits: u8) -> I = _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits.into()));
        dot_i16(a: I, b: I, sum: I) -> I = if const { VNNI } {
            fused_dot_i16(a, b, sum)
        } else {
            _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
        };
        i32_to_f32(a: I) -> F = _mm256_cvtepi32_ps(a);
        zip_u8(a: I, b: I) -> [I; 2] = [_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)];
        deal_u8(a: I) -> I = {
            let quads = _mm256_permutevar8x32_epi32(a, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
            _mm256_shuffle_epi8(quads, cast([DEAL; 2]))
        };
        narrow_u32(v: [I; 4]) -> I = {
            let byte = _mm256_set1_epi32(0xFF);
            let low = _mm256_packus_epi32(_mm256_and_si256(v[0], byte), _mm256_and_si256(v[1], byte));
            let high = _mm256_packus_epi32(_mm256_and_si256(v[2], byte), _mm256_and_si256(v[3], byte));
            _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        };

        table(bytes: &[u8; 16]) -> I = _mm256_broadcastsi128_si256(read(bytes));
        lookup(table: I, indices: I) -> I = _mm256_shuffle_epi8(table, indices);

        drop_high_u8(a: I) -> I = {
            let segments = _mm256_shuffle_epi8(a, cast([DROP_HIGH; 2]));
            _mm256_permutevar8x32_epi32(segments, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0))
        };
        repeat_quad(quad: &[f32; 4], _part: usize) -> F = cast(_mm256_broadcastsi128_si256(read(quad)));
        repeat_pair(pair: &[u32; 2], _part: usize) -> I = _mm256_set1_epi64x(read(pair));
        join_halves(low: I, high: I) -> I = _mm256_blend_epi32::<0xF0>(low, high);
        sum_quads(v: &[F]) -> [f32; 4] = {
            let pairs = _mm256_add_ps(_mm256_unpacklo_ps(v[0], v[1]), _mm256_unpackhi_ps(v[0], v[1]));
            let even = _mm256_castps256_ps128(pairs);
            let odd = _mm256_extractf128_ps::<1>(pairs);
            cast(_mm_add_ps(_mm_unpacklo_ps(even, odd), _mm_unpackhi_ps(even, odd)))
        };
        sum_pairs_i32(v: &[I]) -> [i32; 4] = sum_pairs(v[0]);

        load_i8_as_i32(from: &[u8]) -> I = _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read(from)));
        load_i8_as_i16(from: &[u8]) -> I = _mm256_cvtepi8_epi16(read(from));
        load_u16_as_u32(from: &[u8]) -> I = _mm256_cvtepu16_epi32(read(from));
        load_f16(from: &[u8]) -> F = _mm256_cvtph_ps(read(from));
        f16_by_lane(bits: impl Fn(usize) -> i16) -> F =
            _mm256_cvtph_ps(_mm_set_epi64x(join_in_scalars(&bits, 4), join_in_scalars(&bits, 0)));
        load_nibbles(from: &[u8]) -> I = {
            let twice = _mm256_broadcastsi128_si256(read(from));
            _mm256_and_si256(_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4)), _mm256_set1_epi8(15))
        };
        prefetch(bytes: &[u8], offset: usize) -> () = sse4::prefetch::<_MM_HINT_T0>(bytes, offset);
        prefetch_far(bytes: &[u8], offset: usize) -> () = sse4::prefetch::<_MM_HINT_T1>(bytes, offset);
    }

    #[inline(always)]
    fn map_table(self, bytes: &[u8; 16], f: impl Fn(I) -> [I; 2]) -> [I; 2] {
        f(self.table(bytes))
    }

    #[inline(always)]
    fn lookup32(self, table: &[u8; 32], indices: I) -> I {
        sse4::lookup_by_shuffles(self, table, indices)
    }

    #[inline(always)]
    fn lookup64(self, table: &[u8; 64], indices: I) -> I {
        sse4::lookup_by_shuffles(self, table, indices)
    }

    #[inline(always)]
    fn load_segments<'a>(self, segment: impl Fn(usize) -> &'a [u8; 16]) -> I {
        // SAFETY: the intrinsic asks only for CPU features, and `self` proves those.
        unsafe { _mm256_setr_m128i(read(segment(0)), read(segment(1))) }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut a: I) -> I {
    // SAFETY: there is no instruction, and this function has the register's feature.
    unsafe {
        std::arch::asm!(
            "/* {} */", inout(ymm_reg) a,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    a
}

/// Four values from `first` on, side by side. A kernel's scalar units are idle, and inserting each value
/// into a vector would take two of the instructions that bound it.
#[inline(always)]
fn join_in_scalars(bits: &impl Fn(usize) -> i16, first: usize) -> i64 {
    let mut joined = 0;
    for index in 0..4 {
        joined |= i64::from(bits(first + index).cast_unsigned()) << (16 * index);
    }
    // SAFETY: there is no instruction. It keeps the compiler from going back to insertions.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) joined, options(pure, nomem, nostack, preserves_flags));
    }
    joined
}

/// An i16 of 1 in each place, as an operand that takes no register. The compiler would rather keep a
/// constant in one, and spill a sum.
#[inline(always)]
fn ones_from_memory() -> I {
    static ONES: I = bytemuck::must_cast([1i16; 16]);
    // SAFETY: a reference is valid and aligned.
    unsafe { std::ptr::read_volatile(&ONES) }
}

/// As assembly, because the compiler splits the intrinsic into a multiplication and an addition.
#[inline]
#[target_feature(enable = "avx2,avxvnni")]
fn fused_dot_i16(a: I, b: I, mut sum: I) -> I {
    // SAFETY: the instruction touches only these registers, and this function has its feature.
    unsafe {
        std::arch::asm!(
            "{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    sum
}

#[inline]
#[target_feature(enable = "avx")]
pub(crate) fn sum_segments(a: F) -> [f32; 4] {
    cast(_mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a)))
}

#[inline]
#[target_feature(enable = "avx")]
pub(crate) fn extremes(low: F, high: F) -> [f32; 2] {
    sse4::extremes(
        _mm_min_ps(_mm256_castps256_ps128(low), _mm256_extractf128_ps::<1>(low)),
        _mm_max_ps(_mm256_castps256_ps128(high), _mm256_extractf128_ps::<1>(high)),
    )
}

#[inline]
#[target_feature(enable = "avx2")]
pub(crate) fn sum_pairs(a: I) -> [i32; 4] {
    let pairs = _mm256_add_epi32(a, _mm256_srli_epi64::<32>(a));
    cast(_mm256_castsi256_si128(_mm256_permutevar8x32_epi32(
        pairs,
        _mm256_setr_epi32(0, 2, 4, 6, 0, 0, 0, 0),
    )))
}
