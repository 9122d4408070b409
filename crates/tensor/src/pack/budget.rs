//! The size that a mix of types must fit.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Trellis};

#[derive(Clone, Copy, Debug)]
pub(super) enum Budget {
    /// For the weight matrices, embeddings aside.
    Bits(BitsPerWeight),
    FileBytes(u64),
    TensorBytes(u64),
}

impl Budget {
    /// In a model with so many `weights`.
    pub(super) fn bits_per_weight(self, weights: u64) -> f64 {
        match self {
            Self::Bits(BitsPerWeight(bits)) => bits,
            Self::FileBytes(bytes) | Self::TensorBytes(bytes) => {
                8.0 * bytes as f64 / weights as f64
            }
        }
    }

    /// What is left if the tensors that it is for have so many `weights`, and take `least_bytes` in their
    /// smallest types. The rest of the file takes up to `overhead`. The error is the reason for a refusal.
    pub(super) fn spare_bytes(
        self,
        weights: u64,
        least_bytes: u64,
        overhead: u64,
    ) -> Result<u64, String> {
        let too_small = |what: &str, least: u64, bytes: u64| {
            bytes.checked_sub(least).ok_or(format!("{what} at least {least} bytes, not {bytes}"))
        };
        match self {
            Self::Bits(BitsPerWeight(bits)) => {
                let least = (800.0 * least_bytes as f64 / weights as f64).ceil() / 100.0;
                let refusal =
                    format!("its matrices take at least {least} bits per weight, not {bits}");
                ((bits * weights as f64 / 8.0) as u64).checked_sub(least_bytes).ok_or(refusal)
            }
            Self::FileBytes(bytes) => too_small("its file needs", least_bytes + overhead, bytes),
            Self::TensorBytes(bytes) => too_small("its tensors take", least_bytes, bytes),
        }
    }
}

/// An average size for [`PackOptions::bits`](crate::PackOptions::bits).
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct BitsPerWeight(f64);

impl BitsPerWeight {
    /// So many bits for each weight.
    ///
    /// # Errors
    ///
    /// It fails unless `bits` is finite and above 2. With its scales, even `tcq2` takes more than
    /// 2.
    pub fn new(bits: f64) -> Result<Self, Error> {
        if bits > 2.0 && bits.is_finite() { Ok(Self(bits)) } else { Err(refusal(bits)) }
    }

    pub(super) fn nearest_codec(self) -> Trellis {
        let is_near = |codec: &Trellis| self.0 < codec.bits() as f64 + 0.5;
        Trellis::ALL.iter().copied().find(is_near).unwrap_or(Trellis::Tcq5)
    }
}

impl FromStr for BitsPerWeight {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::new(text.parse().map_err(|_| refusal(text))?)
    }
}

fn refusal(bits: impl fmt::Debug) -> Error {
    Error::invalid(format!("the bits per weight must be a number above 2, not {bits:?}"))
}
