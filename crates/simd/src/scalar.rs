//! One lane, in plain Rust: the target that every CPU has.

use std::array::from_fn;

use crate::portable::{look_up_each, zip_lanes};
use crate::primitives::{Simd, read, sealed::Sealed};
use crate::target::Kernel;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scalar;

impl Scalar {
    pub(crate) fn detect() -> Option<Self> {
        Some(Self)
    }

    #[inline(never)]
    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }
}

impl Sealed for Scalar {}

impl Simd for Scalar {
    type F32 = f32;
    type F64 = f64;
    type Int = u32;
    type Table = [u8; 16];

    const LANES: usize = 1;
    const REGISTERS: usize = 16;
    const HAS_FMA: bool = false;
    const IS_FALLBACK: bool = true;

    plain! {
        splat(value: f32) -> f32 = value;
        add(a: f32, b: f32) -> f32 = a + b;
        sub(a: f32, b: f32) -> f32 = a - b;
        mul(a: f32, b: f32) -> f32 = a * b;
        div(a: f32, b: f32) -> f32 = a / b;
        mul_add(a: f32, b: f32, c: f32) -> f32 = a * b + c;
        min(a: f32, b: f32) -> f32 = if a < b { a } else { b };
        max(a: f32, b: f32) -> f32 = if a > b { a } else { b };
        extremes(low: f32, high: f32) -> [f32; 2] = [low, high];
        zip(a: f32, b: f32) -> [f32; 2] = [a, b];

        widen(a: f32) -> f64 = a.into();
        add_f64(a: f64, b: f64) -> f64 = a + b;
        mul_add_f64(a: f64, b: f64, c: f64) -> f64 = a * b + c;

        and(a: u32, b: u32) -> u32 = a & b;
        or(a: u32, b: u32) -> u32 = a | b;
        xor(a: u32, b: u32) -> u32 = a ^ b;
        add_u8(a: u32, b: u32) -> u32 = zip_lanes(a, b, u8::wrapping_add);
        min_u8(a: u32, b: u32) -> u32 = zip_lanes(a, b, u8::min);
        add_i32(a: u32, b: u32) -> u32 = a.wrapping_add(b);
        shl_u32(a: u32, bits: u8) -> u32 = a << bits;
        shr_u32(a: u32, bits: u8) -> u32 = a >> bits;
        dot_i16(a: u32, b: u32, sum: u32) -> u32 = {
            let product = |a: u32, b: u32| (i32::from(a as i16) * i32::from(b as i16)) as u32;
            sum.wrapping_add(product(a, b)).wrapping_add(product(a >> 16, b >> 16))
        };
        i32_to_f32(a: u32) -> f32 = a as i32 as f32;

        table(bytes: &[u8; 16]) -> [u8; 16] = *bytes;
        map_table(bytes: &[u8; 16], f: impl Fn(u32) -> [u32; 2]) -> [[u8; 16]; 2] = {
            let mapped = bytemuck::cast::<_, [u32; 4]>(*bytes).map(f);
            from_fn(|table| bytemuck::cast(mapped.map(|pair| pair[table])))
        };
        lookup(table: [u8; 16], indices: u32) -> u32 = look_up_each(&table, indices);


        // Written so, these let the compiler vectorise the loops around them.
        drop_high_u8(a: u32) -> u32 = a;
        repeat_quad(quad: &[f32; 4], part: usize) -> f32 = quad[part % 4];
        sum_quads(v: &[f32]) -> [f32; 4] = from_fn(|i| (v[4 * i] + v[4 * i + 1]) + (v[4 * i + 2] + v[4 * i + 3]));

        load_i8_as_i32(from: &[u8]) -> u32 = from[0] as i8 as u32;
        load_i8_as_i16(from: &[u8]) -> u32 = u32::from(from[0] as i8 as u16) | (from[1] as i8 as u32) << 16;
        load_u16_as_u32(from: &[u8]) -> u32 = read::<u16, _>(from).into();
        load_f16(from: &[u8]) -> f32 = {
            let half = u32::from(read::<u16, _>(from));
            let shifted = (half & 0x7FFF) << 13;
            let magnitude = match half & 0x7FFF {
                0..0x7C00 => (f32::from_bits(shifted) * F16_REBIAS).to_bits(),
                0x7C00 => f32::INFINITY.to_bits(),
                _ => shifted | QUIET_NAN,
            };
            f32::from_bits(magnitude | (half & 0x8000) << 16)
        };
        prefetch(_bytes: &[u8], _offset: usize) -> () = ();
    }
}

/// 2^112: the difference between the exponent biases of f32 and f16.
pub(crate) const F16_REBIAS: f32 = f32::from_bits((127 + 112) << 23);
pub(crate) const QUIET_NAN: u32 = 0x7FC0_0000;
