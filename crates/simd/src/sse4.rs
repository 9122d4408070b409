//! 128-bit x86 vectors, without FMA or F16C.

use std::arch::x86_64::*;

use bytemuck::cast;

use crate::primitives::{Simd, read, sealed::Sealed};
use crate::scalar::{F16_REBIAS, QUIET_NAN};
use crate::shuffles::{DEAL, DROP_HIGH, REPEAT};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sse4(());

token!(Sse4; "ssse3", "sse4.1", "sse4.2");

type F = __m128;
type D = [__m128d; 2];
type I = __m128i;

impl Sealed for Sse4 {}

impl Simd for Sse4 {
    type F32 = F;
    type F64 = D;
    type Int = I;
    type Table = I;

    const LANES: usize = 4;
    const REGISTERS: usize = 16;
    const HAS_FMA: bool = false;
    const IS_FALLBACK: bool = true;
    const PAIRS_BYTES: bool = true;
    const BYTE_BIAS: u8 = 128;

    intrinsics! {
        splat(value: f32) -> F = _mm_set1_ps(value);
        add(a: F, b: F) -> F = _mm_add_ps(a, b);
        sub(a: F, b: F) -> F = _mm_sub_ps(a, b);
        mul(a: F, b: F) -> F = _mm_mul_ps(a, b);
        div(a: F, b: F) -> F = _mm_div_ps(a, b);
        mul_add(a: F, b: F, c: F) -> F = _mm_add_ps(_mm_mul_ps(a, b), c);
        min(a: F, b: F) -> F = _mm_min_ps(a, b);
        max(a: F, b: F) -> F = _mm_max_ps(a, b);
        sum4(v: [F; 4]) -> [f32; 4] = cast(_mm_hadd_ps(_mm_hadd_ps(v[0], v[1]), _mm_hadd_ps(v[2], v[3])));
        extremes(low: F, high: F) -> [f32; 2] = extremes(low, high);
        zip(a: F, b: F) -> [F; 2] = [_mm_unpacklo_ps(a, b), _mm_unpackhi_ps(a, b)];

        widen(a: F) -> D = [_mm_cvtps_pd(a), _mm_cvtps_pd(_mm_movehl_ps(a, a))];
        add_f64(a: D, b: D) -> D = [_mm_add_pd(a[0], b[0]), _mm_add_pd(a[1], b[1])];
        mul_add_f64(a: D, b: D, c: D) -> D =
            [_mm_add_pd(_mm_mul_pd(a[0], b[0]), c[0]), _mm_add_pd(_mm_mul_pd(a[1], b[1]), c[1])];

        and(a: I, b: I) -> I = _mm_and_si128(a, b);
        or(a: I, b: I) -> I = _mm_or_si128(a, b);
        xor(a: I, b: I) -> I = _mm_xor_si128(a, b);
        add_u8(a: I, b: I) -> I = _mm_add_epi8(a, b);
        min_u8(a: I, b: I) -> I = _mm_min_epu8(a, b);
        sub_u8(a: I, b: I) -> I = _mm_sub_epi8(a, b);
        max_u8(a: I, b: I) -> I = _mm_max_epu8(a, b);
        spread_max_u8(a: I) -> I = {
            let a = _mm_max_epu8(a, _mm_alignr_epi8::<8>(a, a));
            let a = _mm_max_epu8(a, _mm_alignr_epi8::<4>(a, a));
            let a = _mm_max_epu8(a, _mm_alignr_epi8::<2>(a, a));
            _mm_max_epu8(a, _mm_alignr_epi8::<1>(a, a))
        };
        sub_i32(a: I, b: I) -> I = _mm_sub_epi32(a, b);
        max_i32(a: I, b: I) -> I = _mm_max_epi32(a, b);
        dot_i8(a: I, b: I, sum: I) -> I = {
            let pairs = _mm_maddubs_epi16(a, b);
            _mm_add_epi32(sum, _mm_madd_epi16(pairs, _mm_set1_epi16(1)))
        };
        dot_i8_twice(a: [I; 2], b: [I; 2], sum: I) -> I = {
            let fours = _mm_add_epi16(_mm_maddubs_epi16(a[0], b[0]), _mm_maddubs_epi16(a[1], b[1]));
            _mm_add_epi32(sum, _mm_madd_epi16(fours, _mm_set1_epi16(1)))
        };
        dot_i8_in_pairs(a: I, b: I, sum: I) -> I = _mm_add_epi16(sum, _mm_maddubs_epi16(a, b));
        add_i16(a: I, b: I) -> I = _mm_add_epi16(a, b);
        mul_u16(a: I, b: I) -> I = _mm_mullo_epi16(a, b);
        mul_high_u16(a: I, b: I) -> I = _mm_mulhi_epu16(a, b);
        unzip_segments(a: I, b: I) -> [I; 2] =
            cast([_mm_shuffle_ps::<0x88>(cast(a), cast(b)), _mm_shuffle_ps::<0xDD>(cast(a), cast(b))]);
        shuffle_segments(a: I, indices: I) -> I = _mm_shuffle_epi8(a, indices);
        repeat_byte(a: I, byte: usize) -> I = _mm_shuffle_epi8(a, cast(REPEAT[byte]));
        transpose_segments(v: [I; 4]) -> [I; 4] = {
            let ab_low = _mm_unpacklo_epi32(v[0], v[1]);
            let ab_high = _mm_unpackhi_epi32(v[0], v[1]);
            let cd_low = _mm_unpacklo_epi32(v[2], v[3]);
            let cd_high = _mm_unpackhi_epi32(v[2], v[3]);
            [
                _mm_unpacklo_epi64(ab_low, cd_low), _mm_unpackhi_epi64(ab_low, cd_low),
                _mm_unpacklo_epi64(ab_high, cd_high), _mm_unpackhi_epi64(ab_high, cd_high),
            ]
        };
        halve_u32(v: [I; 2]) -> I = {
            let half = _mm_set1_epi32(0xFFFF);
            _mm_packus_epi32(_mm_and_si128(v[0], half), _mm_and_si128(v[1], half))
        };
        mul_sign_i8(a: I, b: I) -> I = _mm_sign_epi8(a, b);
        add_i32(a: I, b: I) -> I = _mm_add_epi32(a, b);
        shl_u32(a: I, bits: u8) -> I = _mm_sll_epi32(a, _mm_cvtsi32_si128(bits.into()));
        shr_u32(a: I, bits: u8) -> I = _mm_srl_epi32(a, _mm_cvtsi32_si128(bits.into()));
        dot_i16(a: I, b: I, sum: I) -> I = _mm_add_epi32(sum, _mm_madd_epi16(a, b));
        i32_to_f32(a: I) -> F = _mm_cvtepi32_ps(a);
        zip_u8(a: I, b: I) -> [I; 2] = [_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)];
        deal_u8(a: I) -> I = _mm_shuffle_epi8(a, cast(DEAL));
        narrow_u32(v: [I; 4]) -> I = {
            let byte = _mm_set1_epi32(0xFF);
            let low = _mm_packus_epi32(_mm_and_si128(v[0], byte), _mm_and_si128(v[1], byte));
            let high = _mm_packus_epi32(_mm_and_si128(v[2], byte), _mm_and_si128(v[3], byte));
            _mm_packus_epi16(low, high)
        };

        lookup(table: I, indices: I) -> I = _mm_shuffle_epi8(table, indices);

        drop_high_u8(a: I) -> I = _mm_shuffle_epi8(a, cast(DROP_HIGH));
        repeat_quad(quad: &[f32; 4], _part: usize) -> F = _mm_castsi128_ps(read(quad));
        repeat_pair(pair: &[u32; 2], _part: usize) -> I = _mm_set1_epi64x(read(pair));
        join_halves(low: I, high: I) -> I = _mm_blend_epi16::<0xF0>(low, high);
        sum_quads(v: &[F]) -> [f32; 4] = cast(_mm_hadd_ps(_mm_hadd_ps(v[0], v[1]), _mm_hadd_ps(v[2], v[3])));
        sum_pairs_i32(v: &[I]) -> [i32; 4] = cast(_mm_hadd_epi32(v[0], v[1]));

        load_i8_as_i32(from: &[u8]) -> I = _mm_cvtepi8_epi32(_mm_cvtsi32_si128(read(from)));
        load_i8_as_i16(from: &[u8]) -> I = _mm_cvtepi8_epi16(_mm_cvtsi64_si128(read(from)));
        load_u16_as_u32(from: &[u8]) -> I = _mm_cvtepu16_epi32(_mm_cvtsi64_si128(read(from)));
        load_f16(from: &[u8]) -> F = {
            let half = _mm_cvtepi16_epi32(_mm_cvtsi64_si128(read(from)));
            let magnitude = _mm_and_si128(half, _mm_set1_epi32(0x7FFF));
            let finite = _mm_mul_ps(cast(_mm_slli_epi32::<13>(magnitude)), _mm_set1_ps(F16_REBIAS));
            let infinite = _mm_cmpgt_epi32(magnitude, _mm_set1_epi32(0x7BFF));
            let nan = _mm_cmpgt_epi32(magnitude, _mm_set1_epi32(0x7C00));
            let special = _mm_or_si128(
                _mm_and_si128(infinite, cast([f32::INFINITY; 4])),
                _mm_and_si128(nan, cast([QUIET_NAN; 4])),
            );
            let sign = _mm_and_si128(half, _mm_set1_epi32(i32::MIN));
            _mm_or_ps(finite, cast(_mm_or_si128(special, sign)))
        };
        load_nibbles(from: &[u8]) -> I = {
            let bytes = _mm_cvtsi64_si128(read(from));
            _mm_and_si128(_mm_unpacklo_epi64(bytes, _mm_srli_epi64::<4>(bytes)), _mm_set1_epi8(15))
        };
        prefetch(bytes: &[u8], offset: usize) -> () = prefetch::<_MM_HINT_T0>(bytes, offset);
        prefetch_far(bytes: &[u8], offset: usize) -> () = prefetch::<_MM_HINT_T1>(bytes, offset);
    }

    #[inline(always)]
    fn table(self, bytes: &[u8; 16]) -> I {
        read(bytes)
    }

    #[inline(always)]
    fn map_table(self, bytes: &[u8; 16], f: impl Fn(I) -> [I; 2]) -> [I; 2] {
        f(self.table(bytes))
    }

    #[inline(always)]
    fn lookup32(self, table: &[u8; 32], indices: I) -> I {
        lookup_by_shuffles(self, table, indices)
    }

    #[inline(always)]
    fn lookup64(self, table: &[u8; 64], indices: I) -> I {
        lookup_by_shuffles(self, table, indices)
    }

    #[inline(always)]
    fn load_segments<'a>(self, segment: impl Fn(usize) -> &'a [u8; 16]) -> I {
        read(segment(0))
    }
}

/// A long table from x86's byte shuffle, which gives 0 for a negative index. Each 16 entries are
/// looked up as their difference from the 16 before, so the XOR of the parts that an index reaches
/// is its own entry.
#[inline(always)]
pub(crate) fn lookup_by_shuffles<S, const LEN: usize>(
    s: S,
    table: &[u8; LEN],
    indices: S::Int,
) -> S::Int
where
    S: Simd<Table = <S as Simd>::Int>,
{
    let parts = table.as_chunks().0;
    let mut found = s.lookup(s.table(&parts[0]), indices);
    for part in 1..parts.len() {
        let difference = s.xor(s.table(&parts[part]), s.table(&parts[part - 1]));
        let within = s.sub_u8(indices, s.splat_u8(16 * part as u8));
        found = s.xor(found, s.lookup(difference, within));
    }
    found
}

#[inline]
#[target_feature(enable = "sse")]
pub(crate) fn prefetch<const LEVEL: i32>(bytes: &[u8], offset: usize) {
    // A prefetch never faults, wherever it points.
    _mm_prefetch::<LEVEL>(bytes.as_ptr().wrapping_add(offset).cast());
}

#[inline]
#[target_feature(enable = "sse")]
pub(crate) fn extremes(low: F, high: F) -> [f32; 2] {
    let low = _mm_min_ps(low, _mm_movehl_ps(low, low));
    let high = _mm_max_ps(high, _mm_movehl_ps(high, high));
    [
        _mm_cvtss_f32(_mm_min_ss(low, _mm_shuffle_ps::<1>(low, low))),
        _mm_cvtss_f32(_mm_max_ss(high, _mm_shuffle_ps::<1>(high, high))),
    ]
}
