//! Which tensor gets which codec.

use std::collections::HashMap;

use wildmatch::WildMatch;

use super::embedding::{holds_positions, is_embedding};
use super::{BitsPerWeight, Encoding, Sensitive, ggml, trellis};
use crate::{
    BlockSparse, Calibration, Codec, DType, Density, Entry, Error, Layout, Store, Trellis,
};

/// The choices of [`pack`](crate::pack). In a glob, `*` stands for any text and `?` for one character.
#[derive(Clone, Debug, Default)]
pub struct PackOptions {
    codec: Option<Encoding>,
    /// With this, `codec` is the trellis codec whose rules apply.
    pub(super) bits: Option<BitsPerWeight>,
    overrides: Vec<(WildMatch, Encoding)>,
    /// By name, for the tensors that no override matches.
    presets: HashMap<String, Encoding>,
    lone_array: bool,
    pruning: Vec<(WildMatch, Density)>,
    pub(super) calibration: Option<Calibration>,
}

impl PackOptions {
    /// The encoding of the weight matrices. All other tensors are kept, among them the float ones
    /// that are [`Sensitive`]. Under `nuq`, embedding and output matrices get `i8`, and
    /// under a trellis codec they get the next wider one, up to `tcq5`, but tables of positions get
    /// `i8`. A matrix whose shape does not suit a trellis codec gets `nuq` or `i8`, and is reported as
    /// a [`misfit`](crate::Packed::misfit).
    ///
    /// Under one of ggml's types, embedding and output matrices get at least `q6_k`. A matrix whose
    /// rows are not whole blocks gets the nearest type that holds them, and is a misfit too.
    ///
    /// Without this, plain weight matrices get `i8`, and compressed or sparse ones are kept.
    #[must_use]
    pub fn codec(self, encoding: impl Into<Encoding>) -> Self {
        Self { codec: Some(encoding.into()), bits: None, ..self }
    }

    /// In place of one [`codec`](Self::codec), mixes the trellis codecs so that the weight matrices
    /// take at most `bits` on average. That counts their scales, and leaves out embeddings and what
    /// [`tensor`](Self::tensor) names. The [`Calibration`]'s sensitivities say where bits help most.
    #[must_use]
    pub fn bits(self, bits: BitsPerWeight) -> Self {
        Self { bits: Some(bits), ..self.codec(bits.nearest_codec()) }
    }

    /// The encoding of the float tensors whose names match, whatever else applies. The last match wins.
    #[must_use]
    pub fn tensor(mut self, glob: &str, encoding: impl Into<Encoding>) -> Self {
        self.overrides.push((WildMatch::new(glob), encoding.into()));
        self
    }

    /// Makes the float matrices whose names match block-sparse, keeping their largest 4×4 blocks.
    #[must_use]
    pub fn prune(mut self, glob: &str, density: Density) -> Self {
        self.pruning.push((WildMatch::new(glob), density));
        self
    }

    /// Statistics for the matrices that get `nuq`, a trellis codec or one of ggml's types. They change
    /// only which values the encoder chooses.
    #[must_use]
    pub fn calibration(self, calibration: Calibration) -> Self {
        Self { calibration: Some(calibration), ..self }
    }

    /// For an array that is no part of a model: its name and values say nothing about its role, and
    /// a [`codec`](Self::codec) that is given applies to it whatever its shape and float type.
    #[must_use]
    pub fn lone_array(self) -> Self {
        Self { lone_array: true, ..self }
    }

    /// For a conversion: what the tensor `name` gets in place of the [`codec`](Self::codec).
    #[doc(hidden)]
    pub fn preset(&mut self, name: &str, encoding: Encoding) {
        self.presets.insert(name.into(), encoding);
    }

    /// The encoding that was given to [`codec`](Self::codec).
    #[doc(hidden)]
    pub fn named_codec(&self) -> Option<Encoding> {
        self.codec
    }

    /// The encoding that [`tensor`](Self::tensor) names for `entry`.
    #[doc(hidden)]
    pub fn override_for(&self, entry: &Entry) -> Option<Encoding> {
        last_match(&self.overrides, entry)
    }

    /// For a conversion that renames tensors: `name` takes the statistics of `described_as`.
    #[must_use]
    #[doc(hidden)]
    pub fn calibrated_as(mut self, name: &str, described_as: &str) -> Self {
        self.calibration.iter_mut().for_each(|calibration| calibration.alias(name, described_as));
        self
    }

    /// Whether these options make `entry` block-sparse.
    #[doc(hidden)]
    pub fn prunes(&self, entry: &Entry) -> bool {
        self.density_for(entry).is_some()
    }

    /// The type that [`pack`](crate::pack) stores `entry` as. Under [`bits`](Self::bits), it may
    /// choose another width.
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
            _ if !self.governs(entry) => present,
            Some(Encoding::Codec(codec)) if self.is_embedding(entry) => {
                codec.for_embeddings().into()
            }
            Some(Encoding::Trellis(_)) if self.holds_positions(entry) => DType::I8,
            Some(Encoding::Trellis(codec)) if self.is_trellis_misfit(entry) => {
                self.instead_of(codec, entry).into()
            }
            Some(Encoding::Trellis(codec)) if self.is_embedding(entry) => {
                DType::Trellis(for_embeddings(codec))
            }
            Some(Encoding::Ggml(codec)) if self.is_embedding(entry) => {
                DType::Ggml(ggml::for_embeddings(codec))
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

    fn is_embedding(&self, entry: &Entry) -> bool {
        !self.in_blocks(entry) && !self.lone_array && is_embedding(&entry.name)
    }

    /// Such a table is small, and its values can be far larger than the signal that they are added
    /// to. In `tcq5`, Whisper's caused three tenths of the divergence of a `tcq4` file.
    fn holds_positions(&self, entry: &Entry) -> bool {
        self.is_embedding(entry) && holds_positions(&entry.name)
    }

    /// Whether `entry` would get another type, but for its shape.
    pub(super) fn is_misfit(&self, entry: &Entry) -> bool {
        self.is_trellis_misfit(entry) || self.wanted_dtype(entry).ok() != self.dtype_for(entry).ok()
    }

    fn is_trellis_misfit(&self, entry: &Entry) -> bool {
        matches!(self.codec, Some(Encoding::Trellis(_)))
            && !(self.lone_array || self.in_blocks(entry) || trellis::suits(&entry.shape))
            && !self.holds_positions(entry)
            && self.governs(entry)
    }

    /// The narrowest flat codec that has as many bits. A mix starts from the narrowest of all.
    fn instead_of(&self, codec: Trellis, entry: &Entry) -> Codec {
        let is_wide = codec > Trellis::Tcq4 && self.bits.is_none();
        if is_wide || self.is_embedding(entry) { Codec::I8 } else { Codec::Nuq }
    }

    /// Whether `entry` counts towards the average of [`bits`](Self::bits).
    pub(super) fn shares_bits(&self, entry: &Entry) -> bool {
        !self.in_blocks(entry) && !self.is_embedding(entry) && self.governs(entry)
    }

    fn by_name(&self, entry: &Entry) -> Option<Encoding> {
        self.override_for(entry).or_else(|| self.presets.get(entry.name()).copied())
    }

    fn in_blocks(&self, entry: &Entry) -> bool {
        entry.layout() == Layout::BlockSparse || self.density_for(entry).is_some()
    }

    /// Whether the codec, named or default, decides for `entry`.
    fn governs(&self, entry: &Entry) -> bool {
        let asked_for = self.lone_array && self.codec.is_some() && entry.is_real();
        (asked_for || is_float_matrix(entry))
            && self.by_name(entry).is_none()
            && self.spares(entry).is_none()
    }

    /// Why `entry` is kept, if it is a float matrix that the codec would otherwise round.
    pub(super) fn spares(&self, entry: &Entry) -> Option<Sensitive> {
        let rounds = !matches!(self.codec, Some(Encoding::Keep | Encoding::Codec(Codec::F32)));
        let by_default =
            !self.lone_array && self.by_name(entry).is_none() && !self.in_blocks(entry);
        (rounds && by_default && is_float_matrix(entry)).then(|| Sensitive::of(entry)).flatten()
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
            .filter(|&(entry, &dtype)| dtype.takes_calibration() && entry.dtype != dtype);
        let (known, unknown): (Vec<_>, Vec<_>) =
            encoded.partition(|(entry, _)| calibration.find(&entry.name).is_some());
        if known.is_empty() {
            return Err(Error::invalid(
                "the calibration describes no tensor that is being encoded as nuq or with a trellis codec, or in one of ggml's block types",
            ));
        }
        // llama.cpp's importance matrices, which are diagonal, usually leave embeddings out.
        let is_diagonal = known
            .iter()
            .flat_map(|(entry, _)| calibration.find(&entry.name))
            .all(|moments| moments.shape.len() == 1);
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

/// What embedding and output matrices get in a model of `codec`. With one more bit than the layers
/// they add about a tenth to the divergence, and with as many bits about a fifth.
fn for_embeddings(codec: Trellis) -> Trellis {
    Trellis::ALL.iter().copied().find(|&wider| wider > codec).unwrap_or(codec)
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
        && entry.layout() != Layout::Sparse
}
