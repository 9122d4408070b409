//! Finding the scales of FP8 weights.

use std::collections::HashMap;

use packmat_tensor::{DType, Entry, Store, counted};

use super::config::{self, TypeSettings};
use super::{Changes, scaled};
use crate::Error;
use crate::safetensors::WeightSet;

/// What follows a tensor's name in that of its scales. Despite its name, the first multiplies too.
const SCALE_SUFFIXES: [&str; 2] = ["_scale_inv", "_scale"];
/// What stands beside `weight` in its module, in other checkpoints.
const SCALE_SIBLINGS: [&str; 2] = ["scale_weight", "scale"];
/// These only serve an engine that rounds its activations to FP8.
const ACTIVATION_SCALES: [&str; 4] =
    ["input_scale", "input_scale_ub", "scale_input", "activation_scale"];
const ZERO_POINTS: &str = "weight_zero_point";
/// Beside a matrix, a tensor with one of these in its name takes part in the quantization.
const SCHEME_WORDS: [&str; 3] = ["scale", "zero_point", "g_idx"];
/// These only serve an engine that rounds its activations or its cache to FP8.
const RUN_TIME_PREFIXES: [&str; 5] = ["input_", "output_", "q_", "k_", "v_"];
/// A tensor by which ComfyUI marks a file that has scales.
const MARKER: &str = "scaled_fp8";

pub(super) fn holds_weights(entry: &Entry) -> bool {
    matches!(entry.dtype(), DType::F8E4M3 | DType::F8E5M2 | DType::F8E4M3Fnuz | DType::F8E5M2Fnuz)
}

/// The tensor `leaf` in the module of `entry`, if that is the module's weight matrix.
fn sibling<'a>(store: &'a Store, entry: &Entry, leaf: &str) -> Option<&'a Entry> {
    let module = entry.name().strip_suffix("weight").filter(|_| entry.shape().len() >= 2)?;
    store.get(&format!("{module}{leaf}")).ok()
}

fn scales_of<'a>(store: &'a Store, entry: &Entry) -> Option<&'a Entry> {
    let suffixed = |suffix| store.get(&format!("{}{suffix}", entry.name())).ok();
    SCALE_SUFFIXES
        .into_iter()
        .find_map(suffixed)
        .or_else(|| SCALE_SIBLINGS.iter().find_map(|leaf| sibling(store, entry, leaf)))
}

impl Changes {
    pub(super) fn decode_fp8(&mut self, set: &WeightSet<'_>) -> Result<(), Error> {
        let config =
            TypeSettings::strictly(&self.store, set).map_err(|error| self.store.locate(error))?;
        if config.has_online_transforms() {
            return Err(self.store.locate(Error::unsupported(
                "its transform_config rotates the activations of some layers, so their FP8 weights would be wrong as plain ones",
            )));
        }
        let mut unscaled = Vec::new();
        let mut spent = Vec::new();
        for &entry in set.entries.iter().filter(|entry| holds_weights(entry)) {
            if entry.name().ends_with(MARKER) {
                spent.push(entry.name().to_owned());
                continue;
            }
            let scales = scales_of(&self.store, entry);
            if scales.is_none() && entry.shape().len() >= 2 {
                unscaled.push(entry);
            }
            let activation_scales =
                ACTIVATION_SCALES.iter().filter_map(|leaf| sibling(&self.store, entry, leaf));
            spent.extend(activation_scales.chain(scales).map(|entry| entry.name().to_owned()));
            if let Some(zeros) = sibling(&self.store, entry, ZERO_POINTS)
                && zeros.to_f32()?.iter().all(|&zero| zero == 0.0)
            {
                spent.push(zeros.name().to_owned());
            }
            let scales =
                scales.map(|scales| along_the_outputs(entry, scales, &config)).transpose()?;
            let decoded =
                scaled::decode(entry, scales.as_ref(), config.block())?.oriented_like(entry);
            self.replace(
                entry.name(),
                Some(decoded.with_source_dtype(config.dtype().unwrap_or(DType::Bf16))?),
            );
        }
        spent.iter().for_each(|name| self.replace(name, None));

        // A scale that is itself FP8 was taken for a matrix above, and is spent by now.
        unscaled.retain(|entry| matches!(self.replacements.get(entry.name()), Some(Some(_))));
        self.refuse_unknown_scales(set)?;
        match (unscaled.first(), config.method()) {
            (Some(entry), Some(method)) => {
                let message = format!(
                    "the config declares a quantization ({method}), but its scales are not there"
                );
                return Err(entry.locate(Error::invalid(message)));
            }
            (Some(entry), None) => self.notes.push(format!(
                "FP8 values without scales were taken as they are, in {}, such as {:?}",
                counted(unscaled.len(), "matrix"),
                entry.name()
            )),
            (None, _) => {}
        }
        if config.method().is_some() {
            config::remove_quantization(&mut self.store, set)?;
        }
        Ok(())
    }

    /// Without its scale a matrix is wrong by orders of magnitude, so a doubt is reason to stop.
    fn refuse_unknown_scales(&self, set: &WeightSet<'_>) -> Result<(), Error> {
        let is_decoded =
            |entry: &&Entry| matches!(self.replacements.get(entry.name()), Some(Some(_)));
        let matrices =
            set.entries.iter().copied().filter(is_decoded).filter(|entry| entry.shape().len() >= 2);
        let by_module: HashMap<&str, &Entry> =
            matrices.map(|entry| (module_of(entry), entry)).collect();
        for &other in &set.entries {
            let module = module_of(other);
            let leaf = other.name()[module.len()..].trim_start_matches('.');
            if let Some(matrix) = by_module.get(module)
                && !self.replacements.contains_key(other.name())
                && SCHEME_WORDS.iter().any(|word| leaf.contains(word))
                && !(scales_of(&self.store, matrix).is_some() && is_for_run_time(leaf))
            {
                let message = format!(
                    "{:?} may hold its scales, in a scheme that packmat does not know",
                    other.name()
                );
                return Err(matrix.locate(Error::unsupported(message)));
            }
        }
        Ok(())
    }
}

fn is_for_run_time(leaf: &str) -> bool {
    RUN_TIME_PREFIXES.iter().any(|prefix| leaf.starts_with(prefix))
        || ACTIVATION_SCALES.iter().any(|ending| leaf.ends_with(ending))
}

/// `scales` in a shape that lies along the sides of `weights`. For a stack `[experts, in, out]`, fbgemm
/// gives the down projection's scales the shape `[experts, out, 1]`.
fn along_the_outputs(
    weights: &Entry,
    scales: &Entry,
    config: &TypeSettings,
) -> Result<Entry, Error> {
    let (&[experts, rows, cols], &[_, scaled, 1]) = (&weights.shape()[..], &scales.shape()[..])
    else {
        return Ok(scales.clone());
    };
    let has_inputs_first = weights.has_inputs_first() || config.method() == Some("fbgemm_fp8");
    if scaled == cols && (rows != cols || has_inputs_first) && config.block().is_none() {
        return scales.clone().reshaped([experts, 1, cols]);
    }
    Ok(scales.clone())
}

fn module_of(entry: &Entry) -> &str {
    entry.name().rsplit_once('.').map_or("", |(module, _)| module)
}
