//! Telling whether a set of weights is quantized already.

use packmat_tensor::{DType, Entry, Store};

use super::config::TypeSettings;
use super::fp8;
use crate::Error;
use crate::safetensors::WeightSet;

#[derive(PartialEq, Eq)]
pub(super) enum Scheme {
    Plain,
    Fp8,
    /// With its name.
    Other(String),
}

/// The tensors in the module of an integer matrix that give it away, and the schemes that have them.
const COMPANIONS: [(&str, &str); 6] = [
    ("scales", "GPTQ, AWQ or MLX"),
    ("weight.absmax", "bitsandbytes"),
    ("SCB", "bitsandbytes"),
    ("weight_scale", "integers with scales"),
    ("weight_scale_inv", "integers with scales"),
    ("scale", "integers with scales"),
];

impl Scheme {
    pub(super) fn of(store: &Store, set: &WeightSet<'_>) -> Result<Self, Error> {
        let config = TypeSettings::of(store, set)?;
        let any = |test: fn(&Entry) -> bool| set.entries.iter().any(|entry| test(entry));
        let by_tensors = set.entries.iter().find_map(|entry| scheme_of(store, entry));
        Ok(match (by_tensors, config.method()) {
            (Some(scheme), method) => Self::Other(method.unwrap_or(scheme).into()),
            (None, _) if any(fp8::holds_weights) => Self::Fp8,
            // A model that was merged or decoded often keeps its old config.
            (None, Some(method)) if any(|entry| !entry.is_real()) => Self::Other(method.into()),
            (None, _) => Self::Plain,
        })
    }
}

/// The scheme of `entry`, if it holds quantized weights other than FP8.
fn scheme_of(store: &Store, entry: &Entry) -> Option<&'static str> {
    let has = |name: String| store.get(&name).is_ok();
    match entry.dtype() {
        DType::F4 | DType::F6E2M3 | DType::F6E3M2 => return Some("floats of 4 or 6 bits"),
        DType::Int8 | DType::UInt8 | DType::Int32 | DType::UInt32 => {}
        _ => return None,
    }
    if entry.name().strip_suffix("blocks").is_some_and(|stem| has(format!("{stem}scales"))) {
        return Some("MXFP4");
    }
    let (module, "weight" | "qweight" | "weight_packed") = entry.name().rsplit_once('.')? else {
        return None;
    };
    let found = COMPANIONS.iter().find(|(companion, _)| has(format!("{module}.{companion}")));
    found.map(|&(_, scheme)| scheme)
}
