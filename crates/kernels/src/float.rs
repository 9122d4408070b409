//! The types that a product's inputs and results may have.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use packmat_codecs::Stream;
use packmat_simd::Target;

/// `f32`, or the `f16` or `bf16` of the crate `half`.
pub trait Float: Pod + sealed::Sealed {}

#[allow(unreachable_pub, reason = "nameable only in this crate, which seals `Float`")]
pub(crate) mod sealed {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum FloatType {
        F32,
        F16,
        Bf16,
    }

    pub trait Sealed {
        const TYPE: FloatType;

        fn to_f32(self) -> f32;
    }
}

pub(crate) use sealed::FloatType;

macro_rules! floats {
    ($($type:ty => $variant:ident, $to_f32:expr;)+) => {$(
        impl Float for $type {}

        impl sealed::Sealed for $type {
            const TYPE: FloatType = FloatType::$variant;

            #[inline(always)]
            fn to_f32(self) -> f32 {
                $to_f32(self)
            }
        }
    )+};
}

floats! {
    f32 => F32, std::convert::identity;
    f16 => F16, f16::to_f32_const;
    bf16 => Bf16, bf16::to_f32_const;
}

/// Each method takes the bytes of aligned values of this type.
impl FloatType {
    #[inline(always)]
    pub(crate) fn size(self) -> usize {
        match self {
            Self::F32 => size_of::<f32>(),
            Self::F16 | Self::Bf16 => size_of::<f16>(),
        }
    }

    pub(crate) fn stream(self, bytes: &[u8]) -> Stream<'_> {
        match self {
            Self::F32 => cast_slice::<_, f32>(bytes).into(),
            Self::F16 => cast_slice::<_, f16>(bytes).into(),
            Self::Bf16 => cast_slice::<_, bf16>(bytes).into(),
        }
    }

    pub(crate) fn widen(self, target: Target, bytes: &[u8], out: &mut [f32]) {
        self.stream(bytes).decode(target, out).expect("the lengths agree");
    }

    /// Rounds to the nearest, with ties to even.
    #[inline(always)]
    pub(crate) fn narrow(self, target: Target, values: &[f32], bytes: &mut [u8]) {
        match self {
            Self::F32 => bytes.copy_from_slice(cast_slice(values)),
            Self::F16 => packmat_codecs::round_to_f16(target, values, cast_slice_mut(bytes)),
            Self::Bf16 => {
                for (half, &value) in cast_slice_mut(bytes).iter_mut().zip(values) {
                    *half = packmat_codecs::nearest_bf16(value);
                }
            }
        }
    }
}
