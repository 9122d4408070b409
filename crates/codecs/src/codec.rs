//! The list of codecs.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::vector::{Format, WithFormat};

/// A way to store a run of real numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Codec {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
    /// 8.25 bits: a byte per value, with a step and a zero point for each 128.
    I8,
    /// 8 bits: a small float, more precise for large magnitudes than for small ones.
    Sfp,
    /// 4.5 bits: an index per value, into a table of 16 for each 256.
    Nuq,
}

macro_rules! codecs {
    ($($variant:ident = $name:literal in $module:ident,)+) => {
        impl Codec {
            /// Every codec, widest first.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The name that [`FromStr`] accepts.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            /// Calls `work` with this codec as a type. This is the one place where a run-time
            /// codec becomes a compile-time one.
            #[inline(always)]
            #[doc(hidden)]
            pub fn with_format<W: WithFormat>(self, work: W) -> W::Output {
                match self {
                    $(Self::$variant => work.call::<crate::$module::$variant>(),)+
                }
            }

            /// The values in a group, the bytes of its header, and the bits of each value.
            fn geometry(self) -> (usize, usize, usize) {
                match self {
                    $(Self::$variant => {
                        use crate::$module::$variant as F;
                        (F::GROUP, F::HEADER_BYTES, F::BITS)
                    })+
                }
            }
        }
    };
}

codecs! {
    F32 = "f32" in floats,
    F16 = "f16" in floats,
    Bf16 = "bf16" in floats,
    I8 = "i8" in int8,
    Sfp = "sfp" in sfp,
    Nuq = "nuq" in nuq,
}

impl Codec {
    /// How many values share a header; 1 if there are no headers. Streams can be cut and joined
    /// at multiples of this.
    pub fn group_len(self) -> usize {
        self.geometry().0
    }

    /// The size of a stream of `values` values, or `usize::MAX` if that overflows.
    pub fn stream_bytes(self, values: usize) -> usize {
        let (group, header, bits) = self.geometry();
        let bytes =
            (values.div_ceil(group) * header) as u128 + (values as u128 * bits as u128).div_ceil(8);
        bytes.try_into().unwrap_or(usize::MAX)
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL
            .iter()
            .copied()
            .find(|codec| codec.name() == name)
            .ok_or_else(|| Error::UnknownCodec(name.into()))
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
