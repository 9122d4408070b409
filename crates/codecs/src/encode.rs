//! Encoding, and the per-tensor scale.

use packmat_simd::{Kernel, Simd, Target};

use crate::definition::Magnitudes;
use crate::floats::power_of_two_below;
use crate::{Codec, Error, InputStatistics, Stream};

impl Codec {
    /// Whether [`scale_for`](Self::scale_for) can be anything but 1.
    pub fn is_scaled(self) -> bool {
        matches!(self.definition().magnitudes, Magnitudes::ScaledByTensor { .. })
    }

    /// The scale for a tensor whose [`largest_magnitude`] is `largest`.
    ///
    /// `sfp` and `nuq` end at 1.875, so larger tensors are scaled down to that. A tensor that
    /// lies wholly below 2^-7, where SFP is coarse, is scaled up by a power of two.
    pub fn scale_for(self, largest: f32) -> f32 {
        let Magnitudes::ScaledByTensor { fine_from, largest: limit } = self.definition().magnitudes
        else {
            return 1.0;
        };
        if largest == 0.0 || (fine_from..=limit).contains(&largest) {
            return 1.0;
        }
        if largest < fine_from {
            return 2.0 * power_of_two_below(largest).max(f32::MIN_POSITIVE);
        }
        let scale = largest / limit;
        if (scale * limit).is_finite() { scale } else { scale.next_down() }
    }

    /// Encodes `values / scale` into `out`, which must have [`stream_bytes`](Self::stream_bytes)
    /// bytes. `scale` comes from [`scale_for`](Self::scale_for).
    ///
    /// A long stream can be encoded in pieces that are multiples of [`group_len`](Self::group_len).
    ///
    /// # Errors
    ///
    /// It fails if `out` has another size, if the codec cannot use `scale`, or if it cannot hold a
    /// value. Nothing is ever clipped.
    pub fn encode(
        self,
        target: Target,
        values: &[f32],
        scale: f32,
        out: &mut [u8],
    ) -> Result<(), Error> {
        Stream::new(self, out, values.len())?;
        (self.definition().encode)(target, values, self.factor(scale)?, out)
    }

    /// Whether [`encode_calibrated`](Self::encode_calibrated) has a use for statistics.
    #[doc(hidden)]
    pub fn takes_calibration(self) -> bool {
        self.definition().encode_calibrated.is_some()
    }

    /// As [`encode`](Self::encode), for whole rows of a matrix whose inputs may be known.
    #[doc(hidden)]
    pub fn encode_calibrated(
        self,
        target: Target,
        statistics: Option<&InputStatistics>,
        rows: &[f32],
        scale: f32,
        out: &mut [u8],
    ) -> Result<(), Error> {
        match self.definition().encode_calibrated.zip(statistics) {
            Some((encode, statistics)) => encode(statistics, target, rows, scale, out),
            None => self.encode(target, rows, scale, out),
        }
    }

    pub(crate) fn factor(self, scale: f32) -> Result<f32, Error> {
        let usable = scale == 1.0 || self.is_scaled() && scale.is_normal();
        if usable { Ok(scale.recip()) } else { Err(Error::Scale(scale)) }
    }
}

/// The largest absolute value.
///
/// # Errors
///
/// It fails at the first NaN or infinity, and names it.
pub fn largest_magnitude(target: Target, values: &[f32]) -> Result<f32, Error> {
    struct Largest<'a>(&'a [f32]);
    impl Kernel for Largest<'_> {
        type Output = u32;
        #[inline(always)]
        fn run<S: Simd>(self, _: S) -> u32 {
            // As integers, magnitudes keep their order and NaN is the greatest.
            let mut largest = 0;
            for value in self.0 {
                largest = largest.max(value.abs().to_bits());
            }
            largest
        }
    }
    let largest = f32::from_bits(target.run(Largest(values)));
    if !largest.is_finite() {
        Error::check_each(values, f32::is_finite)?;
    }
    Ok(largest)
}

/// Encoded values that own their bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Encoded {
    pub(crate) codec: Codec,
    pub(crate) bytes: Vec<u8>,
    pub(crate) len: usize,
    pub(crate) scale: f32,
}

impl Encoded {
    /// Chooses the scale and encodes `values`.
    ///
    /// # Errors
    ///
    /// It fails if the codec cannot hold a value.
    pub fn new(target: Target, codec: Codec, values: &[f32]) -> Result<Self, Error> {
        let scale = if codec.is_scaled() {
            codec.scale_for(largest_magnitude(target, values)?)
        } else {
            1.0
        };
        let mut bytes = vec![0; codec.stream_bytes(values.len())];
        codec.encode(target, values, scale, &mut bytes)?;
        Ok(Self { codec, bytes, len: values.len(), scale })
    }

    /// A view of the values.
    pub fn stream(&self) -> Stream<'_> {
        Stream::whole(self.codec, &self.bytes, self.len).with_scale(self.scale)
    }

    /// The stream's bytes. They do not hold the length or the scale.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}
