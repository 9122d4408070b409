//! Element types.

use std::fmt;

use half::{bf16, f16};

use crate::{Codec, Error, Fixed, Ggml, Trellis};

macro_rules! dtypes {
    (
        [$($(#[$codec_doc:meta])+ $codec:ident = $codec_name:literal, $codec_number:literal, $module:ident;)+]
        $($(#[$doc:meta])+ $variant:ident = $number:literal, $name:literal, $bits:literal;)+
    ) => {
        /// How a tensor's values are stored. Each [`Codec`] is the variant of the same name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$codec_doc])+ $codec,)+
            $($(#[$doc])+ $variant,)+
            /// 16-bit fixed point.
            Fixed16(Fixed<i16>),
            /// A trellis codec. Such a tensor has the layout [`Trellis`](crate::TensorLayout::Trellis).
            Trellis(Trellis),
            /// One of ggml's block types. Such a tensor is dense, and its rows are whole blocks.
            Ggml(Ggml),
            /// One that this release does not know. Such a tensor is listed, but cannot be read.
            Unknown,
        }

        impl DType {
            /// The bits of each value, or `None` where groups or strings make them vary.
            pub fn bits(self) -> Option<usize> {
                match self {
                    $(Self::$codec => bits_of(Codec::$codec),)+
                    $(Self::$variant => ($bits > 0).then_some($bits),)+
                    Self::Fixed16(_) => Some(16),
                    Self::Trellis(_) | Self::Ggml(_) | Self::Unknown => None,
                }
            }

            /// The codec, for the types that kernels compute on as a [`Stream`](crate::Stream).
            pub fn codec(self) -> Option<Codec> {
                match self {
                    $(Self::$codec => Some(Codec::$codec),)+
                    _ => None,
                }
            }

            /// The number that stands for the type in a file.
            pub(crate) fn number(self) -> u32 {
                match self {
                    $(Self::$codec => $codec_number,)+
                    $(Self::$variant => $number,)+
                    Self::Fixed16(format) => FIXED16 + format.exponent_bits(),
                    Self::Trellis(codec) => TRELLIS + codec.bits() as u32,
                    Self::Ggml(codec) => GGML + codec.id(),
                    Self::Unknown => 0,
                }
            }

            #[deny(unreachable_patterns, reason = "two types would have the same number")]
            pub(crate) fn from_number(number: u32) -> Option<Self> {
                match number {
                    $($codec_number => Some(Self::$codec),)+
                    $($number => Some(Self::$variant),)+
                    GGML.. => Ggml::from_id(number - GGML).map(Self::Ggml),
                    TRELLIS..GGML => {
                        let mut types = Trellis::ALL.iter().copied().map(Self::Trellis);
                        types.find(|dtype| dtype.number() == number)
                    }
                    _ => Fixed::new(number.checked_sub(FIXED16)?).ok().map(Self::Fixed16),
                }
            }
        }

        impl From<Codec> for DType {
            fn from(codec: Codec) -> Self {
                match codec {
                    $(Codec::$codec => Self::$codec,)+
                    _ => unreachable!("both enums are made from one table"),
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$codec => f.pad($codec_name),)+
                    $(Self::$variant => f.pad($name),)+
                    Self::Fixed16(format) => format.fmt(f),
                    Self::Trellis(codec) => codec.fmt(f),
                    Self::Ggml(codec) => codec.fmt(f),
                    Self::Unknown => f.pad("unknown"),
                }
            }
        }
    };
}

const FIXED16: u32 = 256;
const TRELLIS: u32 = 512;
const GGML: u32 = 1024;

// The types besides the codecs. Numbers up to 8 are gemma.cpp's.
packmat_codecs::with_codec_table! {
    dtypes
    /// IEEE double precision.
    F64 = 5, "f64", 64;
    /// `u32`.
    UInt32 = 6, "uint32", 32;
    /// `u64`.
    UInt64 = 7, "uint64", 64;
    /// A byte that is 0 or 1.
    Bool = 33, "bool", 8;
    /// `i8`. Real numbers in groups of bytes are [`I8`](Self::I8).
    Int8 = 34, "int8", 8;
    /// `u8`.
    UInt8 = 35, "uint8", 8;
    /// `i16`.
    Int16 = 36, "int16", 16;
    /// `u16`.
    UInt16 = 37, "uint16", 16;
    /// `i32`.
    Int32 = 38, "int32", 32;
    /// `i64`.
    Int64 = 39, "int64", 64;
    /// Byte strings: the u64 end of each, then all their bytes.
    String = 40, "string", 0;
    /// Pairs of f32. Like the small floats below, it is kept but not multiplied.
    Complex64 = 41, "complex64", 64;
    /// 8-bit floats with 4 exponent bits.
    F8E4M3 = 42, "f8_e4m3", 8;
    /// 8-bit floats with 5 exponent bits.
    F8E5M2 = 43, "f8_e5m2", 8;
    /// 8-bit powers of two.
    F8E8M0 = 44, "f8_e8m0", 8;
    /// 8-bit floats with 4 exponent bits and no negative zero.
    F8E4M3Fnuz = 45, "f8_e4m3fnuz", 8;
    /// 8-bit floats with 5 exponent bits and no negative zero.
    F8E5M2Fnuz = 46, "f8_e5m2fnuz", 8;
    /// 6-bit floats with 2 exponent bits.
    F6E2M3 = 47, "f6_e2m3", 6;
    /// 6-bit floats with 3 exponent bits.
    F6E3M2 = 48, "f6_e3m2", 6;
    /// 4-bit floats.
    F4 = 49, "f4", 4;
}

fn bits_of(codec: Codec) -> Option<usize> {
    (codec.group_len() == 1).then(|| 8 * codec.stream_bytes(1))
}

impl DType {
    /// Whether this is one of packmat's own encodings or of ggml's, which safetensors and NumPy lack.
    pub fn is_compressed(self) -> bool {
        matches!(self, Self::Fixed16(_) | Self::Trellis(_) | Self::Ggml(_))
            || self.codec().is_some_and(|codec| !codec.is_standard())
    }

    /// Whether its values are floats that can be encoded anew, however they are stored. The 8-bit
    /// floats are only read, and the smaller ones only kept.
    #[doc(hidden)]
    pub fn is_float(self) -> bool {
        self.codec().is_some() || matches!(self, Self::F64 | Self::Trellis(_) | Self::Ggml(_))
    }

    /// The bytes that `count` values take. For strings, that is without their text, and for a
    /// trellis codec without its padding and scales. An unknown type counts as 8 bytes a value.
    pub fn size_of(self, count: usize) -> usize {
        let bits = match (self, self.codec()) {
            (_, Some(codec)) => return codec.stream_bytes(count),
            (Self::Ggml(codec), _) => return codec.bytes_for(count),
            (Self::Trellis(codec), _) => codec.bits(),
            _ => self.bits().unwrap_or(64),
        };
        (count as u128 * bits as u128).div_ceil(8).try_into().unwrap_or(usize::MAX)
    }

    /// Whether it is one of the floats that real numbers can be decoded to.
    pub(crate) fn is_plain_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// The fewest values that end both a group and a byte.
    pub(crate) fn values_in_whole_bytes(self) -> usize {
        match self.bits() {
            Some(bits) => 8 >> bits.trailing_zeros().min(3),
            None => self.group_len(),
        }
    }

    pub(crate) fn trellis(self) -> Option<Trellis> {
        if let Self::Trellis(codec) = self { Some(codec) } else { None }
    }

    /// The values that are stored together. Dense bytes can be cut at multiples of this.
    #[doc(hidden)]
    pub fn group_len(self) -> usize {
        match self {
            Self::Ggml(codec) => codec.block_len(),
            _ => self.codec().map_or(1, Codec::group_len),
        }
    }

    /// Whether its encoder has a use for statistics of the inputs.
    pub(crate) fn has_feedback(self) -> bool {
        matches!(self, Self::Trellis(_) | Self::Ggml(_))
            || self.codec().is_some_and(Codec::takes_calibration)
    }

    /// Whether it is given those of a file, and a note tells if they lack. `i8` gains too little for that.
    pub(crate) fn takes_calibration(self) -> bool {
        self.has_feedback() && self != Self::I8
    }

    /// What the address of a [`Tensor`](crate::Tensor)'s storage must be a multiple of.
    pub fn alignment(self) -> usize {
        match self {
            Self::String => 8,
            Self::Complex64 => 4,
            _ => self.bits().map_or(1, |bits| bits.div_ceil(8)),
        }
    }

    pub(crate) fn require_codec(self) -> Result<Codec, Error> {
        self.codec().ok_or_else(|| {
            Error::unsupported(match self {
                Self::Ggml(_) => {
                    format!("it is {self}, which is no stream; `Product::of` and `Entry::read_f32` take an entry of it")
                }
                _ => format!("it is {self}, which kernels do not compute on"),
            })
        })
    }
}

mod sealed {
    #[allow(unreachable_pub, reason = "nameable only here, which seals `Element`")]
    pub trait Sealed {}
}

/// A number type that a tensor can lend as a slice.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The type of such a tensor.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(f32 => F32, f64 => F64, f16 => F16, bf16 => Bf16, i8 => Int8, u8 => UInt8, i16 => Int16, u16 => UInt16);
elements!(i32 => Int32, u32 => UInt32, i64 => Int64, u64 => UInt64);
