//! The numbers that a cache can hold.

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;
use packmat_simd::{ROUNDER, Simd};

pub(super) trait Element: Pod {
    /// What a head's largest magnitude is scaled to, if the type has scales.
    const LARGEST: Option<f32>;

    /// One vector from the start of `from`.
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F32;

    fn round(values: &[f32], out: &mut [Self]);
}

impl Element for f32 {
    const LARGEST: Option<f32> = None;

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F32 {
        s.load(from)
    }

    #[inline(always)]
    fn round(values: &[f32], out: &mut [Self]) {
        out.copy_from_slice(values);
    }
}

impl Element for f16 {
    const LARGEST: Option<f32> = Some(32_768.0);

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F32 {
        s.load_f16(bytemuck::cast_slice(from))
    }

    #[inline(always)]
    fn round(values: &[f32], out: &mut [Self]) {
        out.convert_from_f32_slice(values);
    }
}

impl Element for i8 {
    const LARGEST: Option<f32> = Some(127.0);

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F32 {
        s.i32_to_f32(s.load_i8_as_i32(bytemuck::cast_slice(from)))
    }

    #[inline(always)]
    fn round(values: &[f32], out: &mut [Self]) {
        for (out, value) in out.iter_mut().zip(values) {
            *out = (value + ROUNDER).to_bits() as i8;
        }
    }
}
