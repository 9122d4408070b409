//! 512-bit x86 vectors, at three levels: Skylake's; Cascade Lake's, which adds fused integer
//! multiply-adds (VNNI); and Ice Lake's or Zen 4's, which also adds 128-entry byte tables (VBMI).

use std::arch::x86_64::*;

use bytemuck::cast;

use crate::portable::{bytes_by_shifts, look_up_each};
use crate::primitives::{Simd, read, sealed::Sealed};
use crate::shuffles::{DEAL, DROP_HIGH, REPEAT};
use crate::{avx2, sse4};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Avx512<const VNNI: bool, const VBMI: bool>(());

token!(Avx512<false, false>; "avx512f", "avx512bw", "avx512dq", "avx512vl");
token!(
    Avx512<true, false>, adds DOT_PRODUCTS to Avx512::<false, false>(());
    "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"
);
token!(
    Avx512<true, true>, adds BYTE_TABLES to Avx512::<true, false>(());
    "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "avx512vbmi"
);

type F = __m512;
type D = [__m512d; 2];
type I = __m512i;

/// Transposes sixteen lanes as a 4 × 4 matrix.
const TRANSPOSE: [u32; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];

/// The low byte of each u32 lane of two vectors, twice over.
const LOW_BYTES: [u8; 64] = {
    let mut indices = [0; 64];
    let mut i = 0;
    while i < indices.len() {
        indices[i] = 4 * (i % 32) as u8;
        i += 1;
    }
    indices
};

/// The low half of each u32 lane of two vectors.
const EVEN_HALVES: [u16; 32] = {
    let mut indices = [0; 32];
    let mut i = 0;
    while i < indices.len() {
        indices[i] = 2 * i as u16;
        i += 1;
    }
    indices
};

impl<const VNNI: bool, const VBMI: bool> Sealed for Avx512<VNNI, VBMI> {}

impl<const VNNI: bool, const VBMI: bool> Simd for Avx512<VNNI, VBMI> {
    type F32 = F;
    type F64 = D;
    type Int = I;
    type Table = I;

    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const HAS_FMA: bool = true;
    const HAS_LOOKUP128: bool = VBMI;
    const PAIRS_BYTES: bool = !VNNI;
    const BYTE_BIAS: u8 = 128;

    intrinsics! {
        splat(value: f32) -> F = _mm512_set1_ps(value);
        add(a: F, b: F) -> F = _mm512_add_ps(a, b);
        sub(a: F, b: F) -> F = _mm512_sub_ps(a, b);
        mul(a: F, b: F) -> F = _mm512_mul_ps(a, b);
        div(a: F, b: F) -> F = _mm512_div_ps(a, b);
        mul_add(a: F, b: F, c: F) -> F = _mm512_fmadd_ps(a, b, c);
        min(a: F, b: F) -> F = _mm512_min_ps(a, b);
        max(a: F, b: F) -> F = _mm512_max_ps(a, b);
        fold4(v: [F; 4], merge: impl Fn(F, F) -> F) -> [f32; 4] = {
            let ab = merge(_mm512_unpacklo_ps(v[0], v[1]), _mm512_unpackhi_ps(v[0], v[1]));
            let cd = merge(_mm512_unpacklo_ps(v[2], v[3]), _mm512_unpackhi_ps(v[2], v[3]));
            let all = merge(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xEE>(ab, cd));
            let halves = merge(all, _mm512_shuffle_f32x4::<0xEE>(all, all));
            cast(_mm512_castps512_ps128(merge(halves, _mm512_shuffle_f32x4::<1>(halves, halves))))
        };
        extremes(low: F, high: F) -> [f32; 2] = avx2::extremes(
            _mm256_min_ps(_mm512_castps512_ps256(low), _mm512_extractf32x8_ps::<1>(low)),
            _mm256_max_ps(_mm512_castps512_ps256(high), _mm512_extractf32x8_ps::<1>(high)),
        );
        zip(a: F, b: F) -> [F; 2] = {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        };

        widen(a: F) -> D =
            [_mm512_cvtps_pd(_mm512_castps512_ps256(a)), _mm512_cvtps_pd(_mm512_extractf32x8_ps::<1>(a))];
        add_f64(a: D, b: D) -> D = [_mm512_add_pd(a[0], b[0]), _mm512_add_pd(a[1], b[1])];
        mul_add_f64(a: D, b: D, c: D) -> D = [_mm512_fmadd_pd(a[0], b[0], c[0]), _mm512_fmadd_pd(a[1], b[1], c[1])];

        and(a: I, b: I) -> I = _mm512_and_si512(a, b);
        or(a: I, b: I) -> I = _mm512_or_si512(a, b);
        xor(a: I, b: I) -> I = _mm512_xor_si512(a, b);
        add_u8(a: I, b: I) -> I = _mm512_add_epi8(a, b);
        min_u8(a: I, b: I) -> I = _mm512_min_epu8(a, b);
        sub_u8(a: I, b: I) -> I = _mm512_sub_epi8(a, b);
        max_u8(a: I, b: I) -> I = _mm512_max_epu8(a, b);
        spread_max_u8(a: I) -> I = {
            let a = _mm512_max_epu8(a, _mm512_alignr_epi8::<8>(a, a));
            let a = _mm512_max_epu8(a, _mm512_alignr_epi8::<4>(a, a));
            let a = _mm512_max_epu8(a, _mm512_alignr_epi8::<2>(a, a));
            _mm512_max_epu8(a, _mm512_alignr_epi8::<1>(a, a))
        };
        sub_i32(a: I, b: I) -> I = _mm512_sub_epi32(a, b);
        max_i32(a: I, b: I) -> I = _mm512_max_epi32(a, b);
        dot_i8(a: I, b: I, sum: I) -> I = if const { VNNI } {
            _mm512_dpbusd_epi32(sum, a, b)
        } else {
            let pairs = _mm512_maddubs_epi16(a, b);
            _mm512_add_epi32(sum, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
        };
        dot_i8_twice(a: [I; 2], b: [I; 2], sum: I) -> I = if const { VNNI } {
            _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(sum, a[0], b[0]), a[1], b[1])
        } else {
            let fours = _mm512_add_epi16(_mm512_maddubs_epi16(a[0], b[0]), _mm512_maddubs_epi16(a[1], b[1]));
            _mm512_add_epi32(sum, _mm512_madd_epi16(fours, _mm512_set1_epi16(1)))
        };
        dot_i8_in_pairs(a: I, b: I, sum: I) -> I = _mm512_add_epi16(sum, _mm512_maddubs_epi16(a, b));
        add_i16(a: I, b: I) -> I = _mm512_add_epi16(a, b);
        mul_u16(a: I, b: I) -> I = _mm512_mullo_epi16(a, b);
        mul_high_u16(a: I, b: I) -> I = _mm512_mulhi_epu16(a, b);
        unzip_segments(a: I, b: I) -> [I; 2] =
            cast([_mm512_shuffle_ps::<0x88>(cast(a), cast(b)), _mm512_shuffle_ps::<0xDD>(cast(a), cast(b))]);
        shuffle_segments(a: I, indices: I) -> I = _mm512_shuffle_epi8(a, indices);
        repeat_byte(a: I, byte: usize) -> I = _mm512_shuffle_epi8(a, cast([REPEAT[byte]; 4]));
        bytes_from_bits(a: I, starts: [i8; 4]) -> I = if const { VBMI } {
            // The instruction counts the bits of two lanes as one.
            let second_lane = _mm512_set1_epi64(0x2020_2020 << 32);
            _mm512_multishift_epi64_epi8(_mm512_add_epi8(_mm512_set1_epi32(cast(starts)), second_lane), a)
        } else {
            bytes_by_shifts(Self(()), a, starts)
        };
        choose_bytes(selectors: I, bit: u8, choices: [I; 2]) -> I =
            _mm512_mask_blend_epi8(_mm512_test_epi8_mask(selectors, _mm512_set1_epi8(1 << bit)), choices[0], choices[1]);
        transpose_segments(v: [I; 4]) -> [I; 4] = {
            let ab_low = _mm512_unpacklo_epi32(v[0], v[1]);
            let ab_high = _mm512_unpackhi_epi32(v[0], v[1]);
            let cd_low = _mm512_unpacklo_epi32(v[2], v[3]);
            let cd_high = _mm512_unpackhi_epi32(v[2], v[3]);
            [
                _mm512_unpacklo_epi64(ab_low, cd_low), _mm512_unpackhi_epi64(ab_low, cd_low),
                _mm512_unpacklo_epi64(ab_high, cd_high), _mm512_unpackhi_epi64(ab_high, cd_high),
            ]
        };
        halve_u32(v: [I; 2]) -> I = _mm512_permutex2var_epi16(v[0], cast(EVEN_HALVES), v[1]);
        mul_sign_i8(a: I, b: I) -> I = {
            let kept = _mm512_maskz_mov_epi8(_mm512_test_epi8_mask(b, b), a);
            _mm512_mask_sub_epi8(kept, _mm512_movepi8_mask(b), _mm512_setzero_si512(), a)
        };
        add_i32(a: I, b: I) -> I = _mm512_add_epi32(a, b);
        shl_u32(a: I, bits: u8) -> I = _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits.into()));
        shr_u32(a: I, bits: u8) -> I = _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits.into()));
        dot_i16(a: I, b: I, sum: I) -> I = if const { VNNI } {
            fused_dot_i16(a, b, sum)
        } else {
            _mm512_add_epi32(sum, _mm512_madd_epi16(a, b))
        };
        i32_to_f32(a: I) -> F = _mm512_cvtepi32_ps(a);
        zip_u8(a: I, b: I) -> [I; 2] = [_mm512_unpacklo_epi8(a, b), _mm512_unpackhi_epi8(a, b)];
        deal_u8(a: I) -> I = _mm512_shuffle_epi8(_mm512_permutexvar_epi32(cast(TRANSPOSE), a), cast([DEAL; 4]));
        narrow_u32(v: [I; 4]) -> I = if const { VBMI } {
            let low = _mm512_permutex2var_epi8(v[0], cast(LOW_BYTES), v[1]);
            _mm512_mask_blend_epi64(0xF0, low, _mm512_permutex2var_epi8(v[2], cast(LOW_BYTES), v[3]))
        } else {
            let byte = _mm512_set1_epi32(0xFF);
            let low = _mm512_packus_epi32(_mm512_and_si512(v[0], byte), _mm512_and_si512(v[1], byte));
            let high = _mm512_packus_epi32(_mm512_and_si512(v[2], byte), _mm512_and_si512(v[3], byte));
            _mm512_permutexvar_epi32(cast(TRANSPOSE), _mm512_packus_epi16(low, high))
        };

        table(bytes: &[u8; 16]) -> I = _mm512_broadcast_i32x4(read(bytes));
        lookup(table: I, indices: I) -> I = _mm512_shuffle_epi8(table, indices);
        lookup128(table: &[u8; 128], indices: I) -> I = if const { VBMI } {
            _mm512_permutex2var_epi8(read(table), indices, read(&table[64..]))
        } else {
            look_up_each(table, indices)
        };
        permute(table: F, indices: I) -> F = _mm512_permutexvar_ps(indices, table);
        permute_u16(table: I, indices: I) -> I = _mm512_permutexvar_epi16(indices, table);

        drop_high_u8(a: I) -> I = {
            let kept = _mm512_setr_epi32(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
            _mm512_permutexvar_epi32(kept, _mm512_shuffle_epi8(a, cast([DROP_HIGH; 4])))
        };
        repeat_32_bytes(bytes: &[u8; 32]) -> I = _mm512_broadcast_i64x4(read(bytes));
        repeat_quad(quad: &[f32; 4], _part: usize) -> F = _mm512_broadcast_f32x4(read(quad));
        repeat_pair(pair: &[u32; 2], _part: usize) -> I = _mm512_set1_epi64(read(pair));
        join_halves(low: I, high: I) -> I = _mm512_mask_blend_epi64(0xF0, low, high);
        sum_quads(v: &[F]) -> [f32; 4] = {
            let columns = _mm512_permutexvar_ps(cast(TRANSPOSE), v[0]);
            avx2::sum_segments(_mm256_add_ps(_mm512_castps512_ps256(columns), _mm512_extractf32x8_ps::<1>(columns)))
        };
        sum_pairs_i32(v: &[I]) -> [i32; 4] =
            avx2::sum_pairs(_mm256_add_epi32(_mm512_castsi512_si256(v[0]), _mm512_extracti64x4_epi64::<1>(v[0])));

        load_i8_as_i32(from: &[u8]) -> I = _mm512_cvtepi8_epi32(read(from));
        load_i8_as_i16(from: &[u8]) -> I = _mm512_cvtepi8_epi16(read(from));
        load_u16_as_u32(from: &[u8]) -> I = _mm512_cvtepu16_epi32(read(from));
        load_f16(from: &[u8]) -> F = _mm512_cvtph_ps(read(from));
        f16_by_lane(bits: impl Fn(usize) -> i16) -> F = _mm512_cvtph_ps(_mm256_setr_epi16(
            bits(0), bits(1), bits(2), bits(3), bits(4), bits(5), bits(6), bits(7),
            bits(8), bits(9), bits(10), bits(11), bits(12), bits(13), bits(14), bits(15),
        ));
        load_nibbles(from: &[u8]) -> I = {
            let twice = _mm512_broadcast_i64x4(read(from));
            let shifted = _mm512_srlv_epi64(twice, _mm512_setr_epi64(0, 0, 0, 0, 4, 4, 4, 4));
            _mm512_and_si512(shifted, _mm512_set1_epi8(15))
        };
        lookup_nibbles(table: I, from: &[u8]) -> I = {
            let twice = _mm512_broadcast_i64x4(read(from));
            let shifted = _mm512_srlv_epi64(twice, _mm512_setr_epi64(0, 0, 0, 0, 4, 4, 4, 4));
            if const { VBMI } {
                // The two further bits that this reads only choose among four copies of the table.
                _mm512_permutexvar_epi8(shifted, table)
            } else {
                _mm512_shuffle_epi8(table, _mm512_and_si512(shifted, _mm512_set1_epi8(15)))
            }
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
        if const { VBMI } {
            // SAFETY: the intrinsic asks only for CPU features, and at this level `self` proves those.
            unsafe { _mm512_permutexvar_epi8(indices, read(table)) }
        } else {
            sse4::lookup_by_shuffles(self, table, indices)
        }
    }

    #[inline(always)]
    fn load_segments<'a>(self, segment: impl Fn(usize) -> &'a [u8; 16]) -> I {
        // SAFETY: the intrinsics ask only for CPU features, and `self` proves those.
        unsafe {
            let low = _mm256_setr_m128i(read(segment(0)), read(segment(1)));
            let high = _mm256_setr_m128i(read(segment(2)), read(segment(3)));
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
        }
    }
}

/// As assembly, because the compiler splits the intrinsic into a multiplication and an addition.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn fused_dot_i16(a: I, b: I, mut sum: I) -> I {
    // SAFETY: the instruction touches only these registers, and this function has its feature.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    sum
}
