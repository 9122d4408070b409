//! 128-bit Arm vectors, at three levels: plain, with the dot products of Armv8.2, and also with the
//! matrix products of bytes of Armv8.6.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use crate::primitives::{Simd, dot_i8_2x2_in_turn, read, sealed::Sealed};
use crate::shuffles::{DEAL, DROP_HIGH, REPEAT};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Neon<const DOT: bool, const I8MM: bool>(());

token!(Neon<false, false>; "neon");
token!(Neon<true, false>, adds DOT_PRODUCTS to Neon::<false, false>(()); "neon", "dotprod");
token!(Neon<true, true>, adds BYTE_MATRICES to Neon::<true, false>(()); "neon", "dotprod", "i8mm");

type F = float32x4_t;
type D = [float64x2_t; 2];
type I = uint8x16_t;

impl<const DOT: bool, const I8MM: bool> Sealed for Neon<DOT, I8MM> {}

impl<const DOT: bool, const I8MM: bool> Simd for Neon<DOT, I8MM> {
    type F32 = F;
    type F64 = D;
    type Int = I;
    type Table = I;

    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    const HAS_FMA: bool = true;
    const HAS_BYTE_MATRICES: bool = I8MM;

    intrinsics! {
        splat(value: f32) -> F = vdupq_n_f32(value);
        add(a: F, b: F) -> F = vaddq_f32(a, b);
        sub(a: F, b: F) -> F = vsubq_f32(a, b);
        mul(a: F, b: F) -> F = vmulq_f32(a, b);
        div(a: F, b: F) -> F = vdivq_f32(a, b);
        mul_add(a: F, b: F, c: F) -> F = vfmaq_f32(c, a, b);
        // NEON's own minimum and maximum treat NaN and zeros differently from x86's.
        min(a: F, b: F) -> F = vbslq_f32(vcltq_f32(a, b), a, b);
        max(a: F, b: F) -> F = vbslq_f32(vcgtq_f32(a, b), a, b);
        sum4(v: [F; 4]) -> [f32; 4] = cast(vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])));
        extremes(low: F, high: F) -> [f32; 2] = [vminvq_f32(low), vmaxvq_f32(high)];
        zip(a: F, b: F) -> [F; 2] = [vzip1q_f32(a, b), vzip2q_f32(a, b)];

        widen(a: F) -> D = [vcvt_f64_f32(vget_low_f32(a)), vcvt_high_f64_f32(a)];
        add_f64(a: D, b: D) -> D = [vaddq_f64(a[0], b[0]), vaddq_f64(a[1], b[1])];
        mul_add_f64(a: D, b: D, c: D) -> D = [vfmaq_f64(c[0], a[0], b[0]), vfmaq_f64(c[1], a[1], b[1])];

        and(a: I, b: I) -> I = vandq_u8(a, b);
        or(a: I, b: I) -> I = vorrq_u8(a, b);
        xor(a: I, b: I) -> I = veorq_u8(a, b);
        add_u8(a: I, b: I) -> I = vaddq_u8(a, b);
        min_u8(a: I, b: I) -> I = vminq_u8(a, b);
        sub_u8(a: I, b: I) -> I = vsubq_u8(a, b);
        max_u8(a: I, b: I) -> I = vmaxq_u8(a, b);
        spread_max_u8(a: I) -> I = vdupq_n_u8(vmaxvq_u8(a));
        sub_i32(a: I, b: I) -> I = cast(vsubq_u32(cast(a), cast(b)));
        max_i32(a: I, b: I) -> I = cast(vmaxq_s32(cast(a), cast(b)));
        dot_i8(a: I, b: I, sum: I) -> I = if const { DOT } {
            signed_dot(a, b, sum)
        } else {
            // Two products are at most 2 * 128 * 127, which an i16 holds.
            let a = cast(a);
            let b = cast(b);
            let pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
            cast(vpadalq_s16(cast(sum), pairs))
        };
        // Each result is a 2 × 2 matrix of both sums and two lanes.
        interleave_sums(sums: [I; 2]) -> [I; 2] = if const { I8MM } {
            let [a, b] = cast(sums);
            cast([vzip1q_u64(a, b), vzip2q_u64(a, b)])
        } else {
            sums
        };
        mul_u16(a: I, b: I) -> I = cast(vmulq_u16(cast(a), cast(b)));
        mul_high_u16(a: I, b: I) -> I = {
            let low = vmull_u16(vget_low_u16(cast(a)), vget_low_u16(cast(b)));
            cast(vuzp2q_u16(cast(low), cast(vmull_high_u16(cast(a), cast(b)))))
        };
        unzip_segments(a: I, b: I) -> [I; 2] = cast([vuzp1q_u32(cast(a), cast(b)), vuzp2q_u32(cast(a), cast(b))]);
        shuffle_segments(a: I, indices: I) -> I = vqtbl1q_u8(a, indices);
        repeat_byte(a: I, byte: usize) -> I = vqtbl1q_u8(a, cast(REPEAT[byte]));
        transpose_segments(v: [I; 4]) -> [I; 4] = {
            let [a, b, c, d]: [uint32x4_t; 4] = cast(v);
            let ac_low = vzip1q_u32(a, c);
            let ac_high = vzip2q_u32(a, c);
            let bd_low = vzip1q_u32(b, d);
            let bd_high = vzip2q_u32(b, d);
            cast([
                vzip1q_u32(ac_low, bd_low), vzip2q_u32(ac_low, bd_low),
                vzip1q_u32(ac_high, bd_high), vzip2q_u32(ac_high, bd_high),
            ])
        };
        halve_u32(v: [I; 2]) -> I = cast(vuzp1q_u16(cast(v[0]), cast(v[1])));
        lookup32(table: &[u8; 32], indices: I) -> I = vqtbl2q_u8(read(table), indices);
        lookup64(table: &[u8; 64], indices: I) -> I = vqtbl4q_u8(read(table), indices);
        mul_sign_i8(a: I, b: I) -> I = vmulq_u8(a, vsubq_u8(vcltzq_s8(cast(b)), vcgtzq_s8(cast(b))));
        add_i32(a: I, b: I) -> I = cast(vaddq_u32(cast(a), cast(b)));
        shl_u32(a: I, bits: u8) -> I = cast(vshlq_u32(cast(a), vdupq_n_s32(bits.into())));
        shr_u32(a: I, bits: u8) -> I = cast(vshlq_u32(cast(a), vdupq_n_s32(-i32::from(bits))));
        dot_i16(a: I, b: I, sum: I) -> I = {
            let a = cast(a);
            let b = cast(b);
            let pairs = vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
            cast(vaddq_s32(cast(sum), pairs))
        };
        i32_to_f32(a: I) -> F = vcvtq_f32_s32(cast(a));
        zip_u8(a: I, b: I) -> [I; 2] = [vzip1q_u8(a, b), vzip2q_u8(a, b)];
        deal_u8(a: I) -> I = vqtbl1q_u8(a, cast(DEAL));
        narrow_u32(v: [I; 4]) -> I = vuzp1q_u8(vuzp1q_u8(v[0], v[1]), vuzp1q_u8(v[2], v[3]));

        lookup(table: I, indices: I) -> I = vqtbl1q_u8(table, indices);

        drop_high_u8(a: I) -> I = vqtbl1q_u8(a, cast(DROP_HIGH));
        repeat_quad(quad: &[f32; 4], _part: usize) -> F = vreinterpretq_f32_u8(read(quad));
        repeat_pair(pair: &[u32; 2], _part: usize) -> I = cast(vdupq_n_u64(read(pair)));
        join_halves(low: I, high: I) -> I = vcombine_u8(vget_low_u8(low), vget_high_u8(high));
        sum_quads(v: &[F]) -> [f32; 4] = cast(vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])));
        sum_pairs_i32(v: &[I]) -> [i32; 4] = cast(vpaddq_s32(cast(v[0]), cast(v[1])));

        load_i8_as_i32(from: &[u8]) -> I = cast(vmovl_s16(vget_low_s16(vmovl_s8(cast(vdup_n_u32(read(from)))))));
        load_i8_as_i16(from: &[u8]) -> I = cast(vmovl_s8(read(from)));
        load_u16_as_u32(from: &[u8]) -> I = cast(vmovl_u16(read(from)));
        // The reinterpreting intrinsic asks for the fp16 feature, and so would not be inlined.
        // Both types are eight plain bytes, so any value of one is a value of the other.
        load_f16(from: &[u8]) -> F = vcvt_f32_f16(std::mem::transmute::<uint16x4_t, float16x4_t>(read(from)));
        load_nibbles(from: &[u8]) -> I = {
            let bytes = read(from);
            vcombine_u8(vand_u8(bytes, vdup_n_u8(15)), vshr_n_u8::<4>(bytes))
        };
    }

    #[inline(always)]
    fn dot_i8_2x2(self, a: [I; 2], words: [[u32; 2]; 2], sums: [I; 2]) -> [I; 2] {
        if const { !I8MM } {
            return dot_i8_2x2_in_turn(self, a, words, sums);
        }
        let [first, second] = cast(a);
        // SAFETY: these ask only for CPU features, and at this level `self` proves those.
        unsafe {
            // A row of a matrix is one lane's bytes of both vectors.
            let lanes: [I; 2] = cast([vzip1q_u32(first, second), vzip2q_u32(first, second)]);
            [
                matrix_product(cast(words), lanes[0], sums[0]),
                matrix_product(cast(words), lanes[1], sums[1]),
            ]
        }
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
    fn load_segments<'a>(self, segment: impl Fn(usize) -> &'a [u8; 16]) -> I {
        read(segment(0))
    }

    #[inline(always)]
    fn prefetch(self, bytes: &[u8], offset: usize) {
        let line = bytes.as_ptr().wrapping_add(offset);
        // SAFETY: a prefetch never faults and changes nothing that a program can see.
        unsafe {
            asm!("prfm pldl1keep, [{0}]", in(reg) line, options(nostack, readonly, preserves_flags))
        }
    }

    #[inline(always)]
    fn prefetch_far(self, bytes: &[u8], offset: usize) {
        let line = bytes.as_ptr().wrapping_add(offset);
        // SAFETY: as in `prefetch`.
        unsafe {
            asm!("prfm pldl2keep, [{0}]", in(reg) line, options(nostack, readonly, preserves_flags))
        }
    }
}

/// As assembly, because the intrinsic is not stable yet.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn signed_dot(a: I, b: I, mut sum: I) -> I {
    // SAFETY: the instruction touches only these registers, and this function has its feature.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    sum
}

/// Adds to the 2 × 2 matrix `sum` the product of `a` and the transpose of `b`, which are 2 × 8 signed bytes.
/// As assembly, because the intrinsic is not stable yet.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn matrix_product(a: I, b: I, mut sum: I) -> I {
    // SAFETY: the instruction touches only these registers, and this function has its feature.
    unsafe {
        asm!(
            "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    sum
}
