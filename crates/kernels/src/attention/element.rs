//! The numbers that a cache can hold.

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;
use packmat_simd::ROUNDER;

use super::lines::NumberType;

pub(super) trait Element: Pod {
    const TYPE: NumberType;
    /// What a head's largest magnitude is scaled to, if the type has scales.
    const LARGEST: Option<f32>;
    /// Whether it has so few digits that a head's [outliers](super::outliers) are kept apart.
    const IS_COARSE: bool = false;

    fn round(values: &[f32], out: &mut [Self]);
}

impl Element for f32 {
    const TYPE: NumberType = NumberType::F32;
    const LARGEST: Option<f32> = None;

    #[inline(always)]
    fn round(values: &[f32], out: &mut [Self]) {
        out.copy_from_slice(values);
    }
}

impl Element for f16 {
    const TYPE: NumberType = NumberType::F16;
    const LARGEST: Option<f32> = Some(32_768.0);

    #[inline(always)]
    fn round(values: &[f32], out: &mut [Self]) {
        out.convert_from_f32_slice(values);
    }
}

impl Element for i8 {
    const TYPE: NumberType = NumberType::I8;
    const LARGEST: Option<f32> = Some(127.0);
    const IS_COARSE: bool = true;

    #[inline(always)]
    fn round(values: &[f32], out: &mut [Self]) {
        for (out, value) in out.iter_mut().zip(values) {
            *out = (value + ROUNDER).to_bits() as i8;
        }
    }
}
