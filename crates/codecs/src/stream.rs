//! A checked view of encoded values.

use std::ops::Range;

use packmat_simd::{Extras, KernelFor, Simd, Target};

use crate::vector::{Order, StreamFormat, WithFormat, decode_range};
use crate::{Codec, Error};

/// A range of encoded values, borrowed. The real values are the decoded ones times a scale.
///
/// ```
/// use packmat_codecs::{Stream, Target};
///
/// let stream = Stream::from(&[1.0f32, 2.0, 3.0][..]).with_scale(10.0);
/// assert_eq!(stream.slice(1..3)?.to_vec(Target::default()), [20.0, 30.0]);
/// # Ok::<(), packmat_codecs::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Stream<'a> {
    codec: Codec,
    bytes: &'a [u8],
    start: usize,
    len: usize,
    scale: f32,
}

impl<'a> Stream<'a> {
    /// Views `bytes`, at any alignment, as exactly `len` values with a scale of 1.
    ///
    /// # Errors
    ///
    /// It fails unless so many values take exactly these bytes.
    pub fn new(codec: Codec, bytes: &'a [u8], len: usize) -> Result<Self, Error> {
        if codec.stream_bytes(len) != bytes.len() {
            return Err(Error::StreamSize { codec, values: len, bytes: bytes.len() });
        }
        Ok(Self::whole(codec, bytes, len))
    }

    pub(crate) fn whole(codec: Codec, bytes: &'a [u8], len: usize) -> Self {
        Self { codec, bytes, start: 0, len, scale: 1.0 }
    }

    /// The same values with another scale.
    #[must_use]
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// A part of these values. It may start and end anywhere, inside a group too.
    ///
    /// # Errors
    ///
    /// It fails if the range is not inside the stream.
    pub fn slice(self, range: Range<usize>) -> Result<Self, Error> {
        if range.start > range.end || range.end > self.len {
            return Err(Error::Range { range, len: self.len });
        }
        Ok(Self { start: self.start + range.start, len: range.len(), ..self })
    }

    /// Writes the real values to `out`, which must be as long as the stream.
    ///
    /// # Errors
    ///
    /// It fails if `out` has another length.
    pub fn decode(self, target: Target, out: &mut [f32]) -> Result<(), Error> {
        self.decode_in(Order::Kept, target, out).map(drop)
    }

    /// The same in `order`. The values are times the power of two that is returned.
    #[doc(hidden)]
    pub fn decode_in(self, order: Order, target: Target, out: &mut [f32]) -> Result<f32, Error> {
        Error::check_length(self.len, out.len())?;
        Ok(self.codec.with_format(Decode { target, stream: self, order, out }))
    }

    /// The real values.
    pub fn to_vec(self, target: Target) -> Vec<f32> {
        let mut values = vec![0.0; self.len];
        self.codec.with_format(Decode {
            target,
            stream: self,
            order: Order::Kept,
            out: &mut values,
        });
        values
    }

    /// The codec.
    pub fn codec(self) -> Codec {
        self.codec
    }

    /// The number of values.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no values.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// What the decoded values are multiplied by.
    pub fn scale(self) -> f32 {
        self.scale
    }

    /// The bytes of the values, if they have no scale and are in `codec`, which has no groups.
    #[doc(hidden)]
    // Inlined, the sizes of a known codec need no division, which short sums would feel.
    #[inline(always)]
    pub fn plain_bytes(self, codec: Codec) -> Option<&'a [u8]> {
        if self.codec != codec || self.scale != 1.0 {
            return None;
        }
        Some(&self.bytes[codec.stream_bytes(self.start)..][..codec.stream_bytes(self.len)])
    }

    /// The bytes of the whole stream that this is a slice of, and the position of this slice's
    /// first value in it. Kernels pass them to [`vector`](crate::vector).
    #[doc(hidden)]
    pub fn origin(self) -> (&'a [u8], usize) {
        (self.bytes, self.start)
    }
}

macro_rules! from_slice {
    ($($type:ty => $codec:ident),+) => {$(
        impl<'a> From<&'a [$type]> for Stream<'a> {
            fn from(values: &'a [$type]) -> Self {
                Self::whole(Codec::$codec, bytemuck::cast_slice(values), values.len())
            }
        }

        impl<'a> From<&'a Vec<$type>> for Stream<'a> {
            fn from(values: &'a Vec<$type>) -> Self {
                values.as_slice().into()
            }
        }
    )+};
}

from_slice!(f32 => F32, half::f16 => F16, half::bf16 => Bf16);

impl std::fmt::Debug for Stream<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Stream({} values of {}, scale {})", self.len, self.codec, self.scale)
    }
}

struct Decode<'a> {
    target: Target,
    stream: Stream<'a>,
    order: Order,
    out: &'a mut [f32],
}

impl WithFormat for Decode<'_> {
    type Output = f32;

    fn call<F: StreamFormat>(self) -> f32 {
        // The system's copy knows which width of store suits the CPU.
        if let Some(bytes) = self.stream.plain_bytes(Codec::F32) {
            bytemuck::cast_slice_mut(self.out).copy_from_slice(bytes);
            return 1.0;
        }
        self.target.run_for::<F, _>(self)
    }
}

impl<F: StreamFormat> KernelFor<F> for Decode<'_> {
    /// The gain in the values.
    type Output = f32;
    const EXTRAS: Extras = F::EXTRAS;

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) -> f32 {
        let Decode { stream: Stream { bytes, start, scale, .. }, order, out, .. } = self;
        // Two calls, so that each is compiled for its own order.
        match order {
            Order::Kept => {
                decode_range::<S, F>(s, bytes, start, scale, Order::Kept, out);
                1.0
            }
            Order::Any => {
                decode_range::<S, F>(s, bytes, start, scale, Order::Any, out);
                F::gain::<S>()
            }
        }
    }
}
