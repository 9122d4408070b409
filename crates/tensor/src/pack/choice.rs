//! Which tensor gets which type.

use wildmatch::WildMatch;

use super::embedding::{self, holds_positions, is_embedding};
use super::harm::bits_per_value;
use super::{Encoding, PackOptions, Sensitive, ggml, trellis};
use crate::{BlockSparse, Codec, DType, Density, Entry, Error, Store, TensorLayout, Trellis};

/// Why a matrix's shape does not suit the type that was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Misfit {
    /// A trellis codec's padding would have cost more than a tenth.
    Padding,
    /// The rows are too long for a trellis codec.
    LongRows,
    /// The rows are not whole blocks of ggml's type.
    PartialBlocks,
}

impl PackOptions {
    /// The encoding that [`tensor`](Self::tensor) names for `entry`.
    #[doc(hidden)]
    pub fn override_for(&self, entry: &Entry) -> Option<Encoding> {
        last_match(&self.overrides, entry)
    }

    /// Whether these options make `entry` block-sparse.
    #[doc(hidden)]
    pub fn prunes(&self, entry: &Entry) -> bool {
        self.density_for(entry).is_some()
    }

    /// Whether `entry` may be encoded anew in fewer than 8 bits, by an encoder that statistics help.
    ///
    /// # Errors
    ///
    /// It fails as [`dtype_for`](Self::dtype_for) does.
    #[doc(hidden)]
    pub fn needs_calibration(&self, entry: &Entry) -> Result<bool, Error> {
        let dtype = self.dtype_for(entry)?;
        Ok(self.gains_from_calibration(entry, dtype) && bits_per_value(dtype) < 8.0)
    }

    /// `dtype` is what these options give `entry`. A mix may still choose another type.
    fn gains_from_calibration(&self, entry: &Entry, dtype: DType) -> bool {
        dtype.takes_calibration() && (dtype != entry.dtype || self.is_mix() && self.is_mixed(entry))
    }

    /// The type that [`pack`](crate::pack) stores `entry` as, unless that would [harm](crate::Harm) it.
    /// Under [`bits`](Self::bits), it may choose another width.
    ///
    /// # Errors
    ///
    /// It fails if the tensor's type is unknown, if the encoding that is named for it does not suit
    /// its layout, or if that is one of ggml's types that are not written.
    #[doc(hidden)]
    pub fn dtype_for(&self, entry: &Entry) -> Result<DType, Error> {
        match self.wanted_dtype(entry)? {
            DType::Ggml(codec) if DType::Ggml(codec) != entry.dtype => {
                codec.check_written()?;
                Ok(ggml::nearest_that_holds(codec, entry))
            }
            dtype => Ok(dtype),
        }
    }

    /// The same, whether or not the rows are whole blocks of it.
    fn wanted_dtype(&self, entry: &Entry) -> Result<DType, Error> {
        entry.expect_known()?;
        let in_blocks = self.in_blocks(entry);
        let suits = |dtype: &DType| self.suits(entry, *dtype);
        let present = if in_blocks && !suits(&entry.dtype) { DType::F32 } else { entry.dtype };
        if let Some(encoding) = self.by_name(entry).filter(|_| entry.is_real()) {
            return match encoding.dtype() {
                Some(dtype) if !suits(&dtype) => Err(entry.locate(unsuitable(encoding))),
                dtype => Ok(dtype.unwrap_or(present)),
            };
        }
        Ok(match self.codec {
            _ if !self.governs(entry) || self.is_in_codec_already(entry) => present,
            Some(Encoding::Codec(codec)) if self.is_embedding(entry) => {
                codec.for_embeddings().into()
            }
            Some(Encoding::Trellis(_)) if self.holds_positions(entry) => DType::I8,
            Some(Encoding::Trellis(codec)) if self.trellis_misfit(entry).is_some() => {
                self.instead_of(codec, entry).into()
            }
            Some(Encoding::Trellis(codec)) if self.is_embedding(entry) => {
                DType::Trellis(embedding::trellis_codec(codec))
            }
            Some(Encoding::Ggml(codec)) if self.is_embedding(entry) => {
                DType::Ggml(embedding::ggml_type(codec))
            }
            Some(encoding) => encoding.dtype().filter(suits).unwrap_or(present),
            None if in_blocks || present.is_compressed() => present,
            None => DType::I8,
        })
    }

    fn suits(&self, entry: &Entry, dtype: DType) -> bool {
        if self.in_blocks(entry) {
            BlockSparse::holds(dtype)
        } else {
            dtype.codec().is_some() || matches!(dtype, DType::Trellis(_) | DType::Ggml(_))
        }
    }

    pub(super) fn is_embedding(&self, entry: &Entry) -> bool {
        !self.in_blocks(entry) && !self.lone_array && is_embedding(&entry.name)
    }

    /// Such a table is small, and its values can be far larger than the signal that they are added
    /// to. In `tcq5`, Whisper's caused three tenths of the divergence of a `tcq4` file.
    fn holds_positions(&self, entry: &Entry) -> bool {
        self.is_embedding(entry) && holds_positions(&entry.name)
    }

    /// A wider type would only make such a matrix larger, and add its own error.
    fn is_in_codec_already(&self, entry: &Entry) -> bool {
        matches!(entry.dtype, DType::Trellis(_) | DType::Ggml(_))
            && self.codec.and_then(Encoding::dtype) == Some(entry.dtype)
            && !self.in_blocks(entry)
    }

    /// Why `entry` would get another type, but for its shape.
    pub(super) fn misfit(&self, entry: &Entry) -> Result<Option<Misfit>, Error> {
        if self.wanted_dtype(entry)? != self.dtype_for(entry)? {
            return Ok(Some(Misfit::PartialBlocks));
        }
        Ok(self.trellis_misfit(entry))
    }

    fn trellis_misfit(&self, entry: &Entry) -> Option<Misfit> {
        let misfit = trellis::misfit(&entry.shape)?;
        let would_be_coded = matches!(self.codec, Some(Encoding::Trellis(_)))
            && !(self.lone_array || self.in_blocks(entry) || self.holds_positions(entry))
            && !self.is_in_codec_already(entry)
            && self.governs(entry);
        would_be_coded.then_some(misfit)
    }

    /// The narrowest flat codec that has as many bits. A mix starts from the narrowest of all.
    fn instead_of(&self, codec: Trellis, entry: &Entry) -> Codec {
        let is_wide = codec > Trellis::Tcq4 && self.budget.is_none();
        if is_wide || self.is_embedding(entry) { Codec::I8 } else { Codec::Nuq }
    }

    /// Whether a mix chooses the type of `entry`.
    pub(super) fn is_mixed(&self, entry: &Entry) -> bool {
        !self.in_blocks(entry) && !self.holds_positions(entry) && self.governs(entry)
    }

    fn by_name(&self, entry: &Entry) -> Option<Encoding> {
        self.override_for(entry).or_else(|| self.presets.get(entry.name()).copied())
    }

    pub(super) fn in_blocks(&self, entry: &Entry) -> bool {
        entry.layout() == TensorLayout::BlockSparse || self.density_for(entry).is_some()
    }

    /// Whether the codec, named or default, decides for `entry`.
    #[doc(hidden)]
    pub fn governs(&self, entry: &Entry) -> bool {
        let asked_for = self.lone_array && self.codec.is_some() && entry.is_real();
        (asked_for || is_float_matrix(entry))
            && self.by_name(entry).is_none()
            && self.spares(entry).is_none()
    }

    /// Why `entry` is kept, if it is a float matrix that the codec would otherwise round.
    pub(super) fn spared_from_rounding(&self, entry: &Entry) -> Option<Sensitive> {
        let would_change = match self.codec {
            Some(encoding) => encoding.dtype() != Some(entry.dtype),
            None => !entry.dtype.is_compressed(),
        };
        would_change.then(|| self.spares(entry)).flatten()
    }

    /// Why the codec does not decide for `entry`, although it is a float matrix.
    fn spares(&self, entry: &Entry) -> Option<Sensitive> {
        let rounds = !matches!(self.codec, Some(Encoding::Keep | Encoding::Codec(Codec::F32)));
        let by_default =
            !self.lone_array && self.by_name(entry).is_none() && !self.in_blocks(entry);
        let kind = || Sensitive::of(entry).or_else(|| self.spared.get(entry.name()).copied());
        (rounds && by_default && is_float_matrix(entry)).then(kind).flatten()
    }

    pub(super) fn density_for(&self, entry: &Entry) -> Option<Density> {
        last_match(&self.pruning, entry).filter(|_| is_float_matrix(entry))
    }

    /// The tensors that the calibration lacks and would help. It is an error if it describes none.
    pub(super) fn uncalibrated(
        &self,
        store: &Store,
        dtypes: &[DType],
    ) -> Result<Vec<String>, Error> {
        let Some(calibration) = &self.calibration else { return Ok(Vec::new()) };
        let encoded = store
            .entries()
            .iter()
            .zip(dtypes)
            .filter(|&(entry, &dtype)| self.gains_from_calibration(entry, dtype));
        let (known, unknown): (Vec<_>, Vec<_>) =
            encoded.partition(|(entry, _)| calibration.find(entry).is_some());
        if known.is_empty() {
            return Err(Error::invalid(
                "the calibration describes no tensor that is being encoded as nuq or with a trellis codec, or in one of ggml's block types",
            ));
        }
        // llama.cpp's importance matrices, which are diagonal, usually leave embeddings out.
        let is_diagonal = known
            .iter()
            .flat_map(|(entry, _)| calibration.find(entry))
            .all(|(moments, _)| moments.shape.len() == 1);
        let is_missed = |&(entry, dtype): &(&Entry, &DType)| {
            !(is_diagonal && matches!(dtype, DType::Ggml(_)) && self.is_embedding(entry))
        };
        Ok(unknown.into_iter().filter(is_missed).map(|(entry, _)| entry.name.to_string()).collect())
    }

    /// Refuses choices that would silently do nothing.
    pub(super) fn check(&self, store: &Store) -> Result<(), Error> {
        let unmatched = |glob: &WildMatch, what: &str, eligible: fn(&Entry) -> bool| {
            let matched =
                store.entries().iter().any(|entry| eligible(entry) && glob.matches(&entry.name));
            if matched {
                Ok(())
            } else {
                Err(store.locate(Error::invalid(format!("no {what} matches \"{glob}\""))))
            }
        };
        self.overrides.iter().try_for_each(|(glob, encoding)| match encoding {
            Encoding::Keep => unmatched(glob, "tensor", |_| true),
            _ => unmatched(glob, "float tensor", Entry::is_real),
        })?;
        self.pruning
            .iter()
            .try_for_each(|(glob, _)| unmatched(glob, "float matrix", is_float_matrix))?;

        let Some((encoding, wanted)) =
            self.codec.and_then(|encoding| Some((encoding, encoding.dtype()?)))
        else {
            return Ok(());
        };
        let mut governed = store.entries().iter().filter(|entry| self.governs(entry)).peekable();
        if governed.peek().is_some() && !governed.any(|entry| self.suits(entry, wanted)) {
            return Err(store.locate(unsuitable(encoding)));
        }
        Ok(())
    }
}

fn last_match<T: Copy>(rules: &[(WildMatch, T)], entry: &Entry) -> Option<T> {
    rules.iter().rev().find(|(glob, _)| glob.matches(&entry.name)).map(|rule| rule.1)
}

fn unsuitable(encoding: Encoding) -> Error {
    Error::unsupported(match encoding {
        Encoding::Fixed16(_) => format!("{encoding} is only for block-sparse layers"),
        _ => format!("block-sparse layers take f32, bf16 or fixed16:E, not {encoding}"),
    })
}

fn is_float_matrix(entry: &Entry) -> bool {
    entry.shape.len() >= 2
        && entry.is_real()
        && entry.dtype != DType::F64
        && entry.layout() != TensorLayout::Sparse
}
