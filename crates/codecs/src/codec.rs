//! A codec as a value, and what its row of the table says about it.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::definition::{Definition, Range};
use crate::vector::{Format, Geometry, WithFormat};

macro_rules! codec {
    ([$($(#[$doc:meta])+ $variant:ident = $name:literal, $number:literal, $module:ident;)+]) => {
        /// A way to store a run of real numbers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Codec {
            $($(#[$doc])+ $variant,)+
        }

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

            fn geometry(self) -> Geometry {
                match self {
                    $(Self::$variant => crate::$module::$variant::GEOMETRY,)+
                }
            }

            pub(crate) fn definition(self) -> &'static Definition {
                match self {
                    $(Self::$variant => &crate::$module::$variant::DEFINITION,)+
                }
            }
        }
    };
}

with_codec_table!(codec);

impl Codec {
    /// How many values share a header; 1 if there are no headers. Streams can be cut and joined
    /// at multiples of this.
    pub fn group_len(self) -> usize {
        self.geometry().group_len()
    }

    /// The size of a stream of `values` values, or `usize::MAX` if that overflows.
    pub fn stream_bytes(self, values: usize) -> usize {
        self.geometry().stream_bytes(values)
    }

    /// Whether this is a standard float type, which other file formats have too.
    #[doc(hidden)]
    pub fn is_standard(self) -> bool {
        matches!(self.definition().range, Range::Standard)
    }

    /// The codec that embedding and output matrices get in a model of this one.
    #[doc(hidden)]
    pub fn for_embeddings(self) -> Self {
        self.definition().for_embeddings.unwrap_or(self)
    }

    /// The index of the first of some decoded, unscaled values that no encoder can have written.
    #[doc(hidden)]
    pub fn first_invalid(self, values: &[f32]) -> Option<usize> {
        self.definition().validation.first_invalid(values)
    }

    /// All the names, as in a sentence.
    pub(crate) fn names() -> String {
        let names: Vec<&str> = Self::ALL.iter().map(|codec| codec.name()).collect();
        let (last, others) = names.split_last().expect("the table has rows");
        format!("{} and {last}", others.join(", "))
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
