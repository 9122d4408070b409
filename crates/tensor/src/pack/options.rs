//! What a caller can ask of packing.

use std::collections::HashMap;

use wildmatch::WildMatch;

use super::budget::Budget;
use super::harm::bits_per_value;
use super::{BitsPerWeight, Encoding, Sensitive};
use crate::file::most_overhead;
use crate::{Calibration, DType, Density, Ggml, Store, Trellis};

/// The choices of [`pack`](crate::pack). In a glob, `*` stands for any text and `?` for one character.
///
/// ```
/// use packmat_tensor::{Codec, DType, Entry, PackOptions, Store, Tensor, pack};
///
/// let weights = Vec::from_iter((0..16 * 64).map(|i| (i as f32).sin()));
/// let weights = Tensor::from_values([16, 64], weights)?;
/// let model = Store::default().with_entries(["up", "down"].map(|name| Entry::new(name, weights.clone())))?;
///
/// let options = PackOptions::default().codec(Codec::Nuq).tensor("d*", Codec::Bf16);
/// let mut file = Vec::new();
/// let report = pack(&model, &mut file, &options, &())?;
/// assert_eq!([report.tensors[0].dtype, report.tensors[1].dtype], [DType::Nuq, DType::Bf16]);
/// # Ok::<(), packmat_tensor::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct PackOptions {
    pub(super) codec: Option<Encoding>,
    /// With this, `codec` stands for the family that is mixed, and its rules apply.
    pub(super) budget: Option<Budget>,
    /// What the file takes besides its tensors, unless it is an `.sbs` file.
    overhead: Option<u64>,
    pub(super) overrides: Vec<(WildMatch, Encoding)>,
    /// By name, for the tensors that no override matches.
    pub(super) presets: HashMap<String, Encoding>,
    /// By name, the tensors that a conversion keeps besides those that the usual rules do.
    pub(super) spared: HashMap<String, Sensitive>,
    /// By name, the tensor that must have the same type.
    pub(super) partners: HashMap<String, String>,
    /// The types that the file can hold, if that is not all of them.
    pub(super) allowed: Option<fn(DType) -> bool>,
    pub(super) lone_array: bool,
    pub(super) pruning: Vec<(WildMatch, Density)>,
    pub(super) calibration: Option<Calibration>,
}

impl PackOptions {
    /// The encoding of the weight matrices. All other tensors are kept, among them the float ones
    /// that are [`Sensitive`](crate::Sensitive). Under `nuq`, embedding and output matrices get `i8`, and
    /// under a trellis codec they get the next wider one, up to `tcq5`, but tables of positions get
    /// `i8`. A matrix whose shape does not suit a trellis codec gets `nuq` or `i8`, and is reported as
    /// a [`misfit`](crate::Packed::misfit).
    ///
    /// Under one of ggml's types, embedding and output matrices get at least `q6_k`. A matrix whose
    /// rows are not whole blocks gets the nearest type that holds them, and is a misfit too.
    ///
    /// A matrix that has the trellis codec or ggml's type already is copied, whatever its role and shape.
    ///
    /// Without this, plain weight matrices get `i8`, and compressed or sparse ones are kept.
    ///
    /// Either way, a matrix that its type would [harm](crate::Harm) gets the smallest one that holds it.
    #[must_use]
    pub fn codec(self, encoding: impl Into<Encoding>) -> Self {
        Self { codec: Some(encoding.into()), budget: None, ..self }
    }

    /// In place of one [`codec`](Self::codec), mixes the trellis codecs, or in a GGUF file ggml's types, so
    /// that the weight matrices take at most `bits` on average. That counts their scales, and leaves out
    /// embeddings and what [`tensor`](Self::tensor) names. The [`Calibration`]'s sensitivities say where
    /// bits help most. An embedding that has one gets the type at which its bytes help as much as the others'.
    #[must_use]
    pub fn bits(self, bits: BitsPerWeight) -> Self {
        Self { budget: Some(Budget::Bits(bits)), ..self.codec(bits.nearest_codec()) }
    }

    /// As [`bits`](Self::bits), so that the whole file takes at most so many bytes. Embeddings are mixed
    /// with the other matrices, and an `.sbs` file may also give them `i8`.
    #[must_use]
    pub fn size(self, bytes: u64) -> Self {
        Self { budget: Some(Budget::FileBytes(bytes)), ..self.codec(Trellis::Tcq4) }
    }

    /// For a conversion: a mix takes ggml's types.
    #[doc(hidden)]
    pub fn mix_ggml_types(&mut self) {
        self.codec = self.budget.map(|_| Ggml::Q4_K.into()).or(self.codec);
    }

    /// For a conversion: a mix makes all tensors together take at most so many bytes.
    #[doc(hidden)]
    pub fn limit_tensors_to(&mut self, bytes: u64) {
        self.budget = Some(Budget::TensorBytes(bytes));
    }

    /// Whether [`limit_tensors_to`](Self::limit_tensors_to) has been called.
    #[doc(hidden)]
    pub fn limits_tensors(&self) -> bool {
        matches!(self.budget, Some(Budget::TensorBytes(_)))
    }

    /// Whether the types are chosen to fit a size.
    #[doc(hidden)]
    pub fn is_mix(&self) -> bool {
        self.budget.is_some()
    }

    /// About the bits that they give a weight of `store`.
    #[doc(hidden)]
    pub fn nominal_bits(&self, store: &Store) -> f64 {
        let of_codec = || bits_per_value(self.codec.and_then(Encoding::dtype).unwrap_or(DType::I8));
        self.budget.map_or_else(of_codec, |budget| budget.bits_per_weight(store.value_count()))
    }

    /// For another kind of file: the most that it takes besides its tensors.
    #[doc(hidden)]
    pub fn set_overhead(&mut self, bytes: u64) {
        self.overhead = Some(bytes);
    }

    pub(super) fn overhead(&self, store: &Store) -> u64 {
        self.overhead.unwrap_or_else(|| most_overhead(store))
    }

    /// The encoding of the float tensors whose names match, whatever else applies and whatever harm it
    /// does. The last match wins.
    /// Rows that are not whole blocks of one of ggml's types still get the nearest type that holds them.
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
    #[doc(hidden)]
    pub fn lone_array(self) -> Self {
        Self { lone_array: true, ..self }
    }

    /// For a conversion: what the tensor `name` gets in place of the [`codec`](Self::codec).
    #[doc(hidden)]
    pub fn preset(&mut self, name: &str, encoding: Encoding) {
        self.presets.insert(name.into(), encoding);
    }

    /// For a conversion: keeps the tensor `name` as it is, unless [`tensor`](Self::tensor) names it.
    #[doc(hidden)]
    pub fn spare(&mut self, name: &str, kind: Sensitive) {
        self.spared.insert(name.into(), kind);
    }

    /// For a conversion: if one of two tensors needs a wider type, the other gets it too.
    #[doc(hidden)]
    pub fn widen_together(&mut self, first: &str, second: &str) {
        self.partners.extend([(first.into(), second.into()), (second.into(), first.into())]);
    }

    /// For a conversion: a tensor that needs a wider type gets f32, or one that is `allowed`.
    #[doc(hidden)]
    pub fn widen_only_to(&mut self, allowed: fn(DType) -> bool) {
        self.allowed = Some(allowed);
    }

    pub(super) fn allows(&self, dtype: DType) -> bool {
        self.allowed.is_none_or(|allowed| allowed(dtype))
    }

    /// The encoding that was given to [`codec`](Self::codec).
    #[doc(hidden)]
    pub fn named_codec(&self) -> Option<Encoding> {
        self.codec
    }

    /// Whether the calibration has sensitivities.
    #[doc(hidden)]
    pub fn has_sensitivities(&self) -> bool {
        self.calibration.as_ref().is_some_and(Calibration::has_sensitivities)
    }

    /// For a conversion that renames tensors: `name` takes the statistics of `described_as`.
    #[must_use]
    #[doc(hidden)]
    pub fn calibrated_as(mut self, name: &str, described_as: &str) -> Self {
        self.calibration.iter_mut().for_each(|calibration| calibration.alias(name, described_as));
        self
    }
}
