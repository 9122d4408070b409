//! What sums a packed file up.

use std::collections::BTreeMap;
use std::path::PathBuf;

use packmat_tensor::{DType, Distortion, PackReport, Packed, Sensitive, mean_snr_db};
use serde::Serialize;

use crate::serializing;

/// What has been packed, and how well.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PackSummary {
    /// A dry run has none.
    #[serde(serialize_with = "serializing::optional_path")]
    pub output: Option<PathBuf>,
    /// The size of the file.
    pub file_bytes: u64,
    /// The size of its tensors.
    pub tensor_bytes: u64,
    /// Their size in the source.
    pub source_tensor_bytes: u64,
    /// `source_tensor_bytes / tensor_bytes`.
    pub ratio: f64,
    /// Over all tensors.
    pub bits_per_weight: f64,
    /// Over the tensors that lost anything, if any did.
    #[serde(serialize_with = "serializing::if_finite")]
    pub mean_snr_db: Option<f64>,
    /// How far the model now is from its source, if it has calibrated itself.
    pub divergence: Option<Divergence>,
    /// In the order of their names.
    pub codecs: Vec<CodecTotals>,
    /// Those of reading and packing, whether or not they have been taken from the stages.
    pub notes: Vec<String>,
    /// In the file's order.
    pub tensors: Vec<PackedTensor>,
}

/// A packed model against its source, on samples of its own that it was not fitted to. It runs as `int8`.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Divergence {
    /// The mean KL divergence of its predictions.
    pub kl: f64,
    /// The share of them in which both favour the same token.
    pub top1: f64,
    /// How many they are.
    pub predictions: usize,
}

/// The tensors that have one codec.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CodecTotals {
    /// That codec.
    #[serde(serialize_with = "serializing::text")]
    pub codec: DType,
    /// How many they are.
    pub tensor_count: usize,
    /// Their size.
    pub bytes: u64,
    /// Over all of them.
    #[serde(skip)]
    pub bits_per_weight: f64,
    /// Over those that lost anything, if any did.
    #[serde(serialize_with = "serializing::if_finite")]
    pub mean_snr_db: Option<f64>,
}

/// How one tensor has been stored.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PackedTensor {
    /// Its name.
    pub name: String,
    /// Its type in the file.
    #[serde(serialize_with = "serializing::text")]
    pub codec: DType,
    /// Its size there.
    pub bytes: usize,
    /// There is none if its bytes were copied.
    #[serde(serialize_with = "serializing::distortion")]
    pub distortion: Option<Distortion>,
    /// The type that was asked for, if that would have harmed it.
    #[serde(serialize_with = "serializing::optional_text")]
    pub widened_from: Option<DType>,
    /// Why it was not taken for a weight matrix.
    #[serde(serialize_with = "serializing::optional_text")]
    pub kept_as: Option<Sensitive>,
}

fn bytes(tensors: &[&Packed]) -> u64 {
    tensors.iter().map(|tensor| tensor.bytes as u64).sum()
}

fn bits_per_weight(tensors: &[&Packed]) -> f64 {
    let counts = tensors.iter().map(|tensor| tensor.source.shape().count() as u64);
    8.0 * bytes(tensors) as f64 / counts.fold(0, u64::saturating_add).max(1) as f64
}

fn mean_snr(tensors: &[&Packed]) -> Option<f64> {
    mean_snr_db(tensors.iter().filter_map(|tensor| Some((&tensor.source, tensor.distortion?))))
}

impl PackSummary {
    pub(super) fn new(
        packed: &PackReport,
        output: Option<PathBuf>,
        divergence: Option<Divergence>,
        notes: Vec<String>,
    ) -> Self {
        let all = Vec::from_iter(&packed.tensors);
        let mut by_codec = BTreeMap::<String, Vec<&Packed>>::new();
        for &tensor in &all {
            by_codec.entry(tensor.dtype.to_string()).or_default().push(tensor);
        }
        let codecs = by_codec.values().map(|tensors| CodecTotals {
            codec: tensors[0].dtype,
            tensor_count: tensors.len(),
            bytes: bytes(tensors),
            bits_per_weight: bits_per_weight(tensors),
            mean_snr_db: mean_snr(tensors),
        });
        let tensors = all.iter().map(|tensor| PackedTensor {
            name: tensor.source.name().into(),
            codec: tensor.dtype,
            bytes: tensor.bytes,
            distortion: tensor.distortion,
            widened_from: tensor.widened.map(|widened| widened.from),
            kept_as: tensor.spared,
        });
        let tensor_bytes = bytes(&all);
        let source_tensor_bytes =
            all.iter().map(|tensor| tensor.source.stored_bytes() as u64).sum();
        Self {
            output,
            file_bytes: packed.file_bytes,
            tensor_bytes,
            source_tensor_bytes,
            ratio: if tensor_bytes == 0 {
                1.0
            } else {
                source_tensor_bytes as f64 / tensor_bytes as f64
            },
            bits_per_weight: bits_per_weight(&all),
            mean_snr_db: mean_snr(&all),
            divergence,
            codecs: codecs.collect(),
            notes,
            tensors: tensors.collect(),
        }
    }
}
