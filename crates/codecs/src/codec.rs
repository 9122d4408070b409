//! A codec as a value, and what its row of the table says about it.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::definition::{Definition, Magnitudes};
use crate::vector::{Geometry, StreamFormat, WithFormat};

macro_rules! codec {
    ([$($(#[$doc:meta])+ $variant:ident = $name:literal, $number:literal, $module:ident;)+]) => {
        /// A way to store a run of real numbers.
        ///
        /// ```
        /// use packmat_codecs::{Codec, Stream, Target};
        ///
        /// let values = [0.5; 256];
        /// let mut bytes = vec![0; Codec::I8.stream_bytes(values.len())];
        /// Codec::I8.encode(Target::default(), &values, 1.0, &mut bytes)?;
        /// assert_eq!(bytes.len(), 264);
        /// assert_eq!(Stream::new(Codec::I8, &bytes, 256)?.to_vec(Target::default()), values);
        /// # Ok::<(), packmat_codecs::Error>(())
        /// ```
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

            #[inline]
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
    #[inline]
    pub fn stream_bytes(self, values: usize) -> usize {
        self.geometry().stream_bytes(values)
    }

    /// Whether this is a standard float type, which other file formats have too.
    #[doc(hidden)]
    pub fn is_standard(self) -> bool {
        matches!(self.definition().magnitudes, Magnitudes::Standard)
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
