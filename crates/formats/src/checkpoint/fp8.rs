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
        let config = TypeSettings::of(&self.store, set)?;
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
            let decoded = scaled::decode(entry, scales, config.block())?;
            self.replace(
                entry.name(),
                Some(decoded.with_source_dtype(config.dtype().unwrap_or(DType::Bf16))?),
            );
        }
        spent.iter().for_each(|name| self.replace(name, None));

        // A scale that is itself FP8 was taken for a matrix above, and is spent by now.
        unscaled.retain(|entry| matches!(self.replacements.get(entry.name()), Some(Some(_))));
        self.refuse_unknown_scales(set, &unscaled)?;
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
    fn refuse_unknown_scales(&self, set: &WeightSet<'_>, unscaled: &[&Entry]) -> Result<(), Error> {
        let by_module: HashMap<&str, &Entry> =
            unscaled.iter().map(|&entry| (module_of(entry), entry)).collect();
        for &other in &set.entries {
            let module = module_of(other);
            if other.name()[module.len()..].contains("scale")
                && !self.replacements.contains_key(other.name())
                && let Some(matrix) = by_module.get(module)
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

fn module_of(entry: &Entry) -> &str {
    entry.name().rsplit_once('.').map_or("", |(module, _)| module)
}
