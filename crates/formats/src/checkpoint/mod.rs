//! Checkpoints whose config must follow their tensors, and those that are quantized already.
//!
//! FP8 weights are decoded with their scales where the caller names a type or a codec. Weights of
//! any other scheme, such as GPTQ, AWQ or bitsandbytes, mean something only together with their
//! scales and their config, so all of them are copied exactly.

mod config;
mod fp8;
mod scaled;
mod scheme;

use std::collections::HashMap;

use packmat_tensor::{Codec, DType, Encoding, Entry, PackOptions, Store};

use self::scheme::Scheme;
use crate::safetensors::WeightSet;
use crate::{Conversion, Error};

/// Prepares `source` for [`pack`](packmat_tensor::pack) with `options`.
///
/// FP8 weights are decoded if `options` names a codec for any of them. Weights of another scheme are
/// kept, with all the tensors of their file that `options` does not pick out by name. So is what
/// llama.cpp never quantizes, in one of its models.
///
/// # Errors
///
/// It fails as [`with_fp8_decoded`] does.
pub fn for_packing(source: &Store, options: &PackOptions) -> Result<Conversion, Error> {
    let names_a_codec = |entry: &&Entry| {
        let encoding = options.override_for(entry).or(options.named_codec());
        fp8::holds_weights(entry) && encoding.is_some_and(|encoding| encoding != Encoding::Keep)
    };
    let mut chosen = options.clone();
    #[cfg(feature = "gguf")]
    crate::gguf::spare_unquantized(source, &mut chosen)?;
    let mut changes = Changes::new(source);
    for set in WeightSet::all(source) {
        match Scheme::of(source, &set)? {
            Scheme::Plain => {}
            Scheme::Fp8 if set.entries.iter().any(names_a_codec) => changes.decode_fp8(&set)?,
            Scheme::Fp8 => changes.notes.push(format!(
                "the FP8 tensors of {} are copied exactly; name a codec to have them decoded",
                set.file.path
            )),
            Scheme::Other(method) => {
                changes.notes.push(copied_exactly(&set, &method, "codec"));
                set.entries.iter().for_each(|entry| chosen.preset(entry.name(), Encoding::Keep));
            }
        }
    }
    let store = changes.finish()?;
    let mut notes = store.notes().to_vec();
    let was_fp8 = |entry: &&Entry| source.get(entry.name()).is_ok_and(fp8::holds_weights);
    let stored =
        || store.entries().iter().filter(was_fp8).flat_map(|entry| chosen.dtype_for(entry));
    if stored().any(DType::is_compressed) {
        notes.push(
            "the FP8 weights are requantized; the errors add up and the SNR shows only the second"
                .into(),
        );
    }
    if options.named_codec() != Some(Codec::F32.into()) && stored().any(|dtype| dtype == DType::F32)
    {
        notes.push(
            "FP8 weights are decoded together, so those that are kept exactly become f32".into(),
        );
    }
    Ok(Conversion { store, options: chosen, notes })
}

/// `source` with its FP8 weights decoded on demand, and without their scales or their mention in
/// the config.
///
/// # Errors
///
/// It fails if a scale is missing or does not fit, or if a checksum does not match.
pub fn with_fp8_decoded(source: &Store) -> Result<Store, Error> {
    let mut changes = Changes::new(source);
    for set in WeightSet::all(source) {
        if Scheme::of(source, &set)? == Scheme::Fp8 {
            changes.decode_fp8(&set)?;
        }
    }
    changes.finish()
}

/// `source` as [`Store::unpacked`] gives it in `dtype`, with FP8 decoded and each config naming the
/// new type. Weights of other schemes stay as they are.
///
/// # Errors
///
/// It fails as [`with_fp8_decoded`] and [`Store::unpacked`] do.
#[doc(hidden)]
pub fn in_dtype(source: &Store, dtype: DType) -> Result<Store, Error> {
    let decoded = with_fp8_decoded(source)?;
    let mut notes = decoded.notes().to_vec();
    let mut converted = Changes::new(&decoded.unpacked(Some(dtype))?);
    for set in WeightSet::all(&decoded).into_iter().filter(|set| !set.entries.is_empty()) {
        if let Scheme::Other(method) = Scheme::of(&decoded, &set)? {
            notes.push(copied_exactly(&set, &method, "type"));
            for &entry in &set.entries {
                converted.replace(entry.name(), Some(entry.clone()));
            }
        } else if let Err(error) = config::set_dtype(&mut converted.store, &set, dtype) {
            notes.push(format!("the config keeps its old type: {error}"));
        }
    }
    Ok(converted.finish()?.with_notes(notes))
}

/// [`Store::transposed`], for a checkpoint that may be quantized.
///
/// # Errors
///
/// It also fails if a glob matches weights that are still quantized, or a tensor beside them, since
/// their scales would no longer fit them.
#[doc(hidden)]
pub fn transposed(source: &Store, globs: &[impl AsRef<str>]) -> Result<Store, Error> {
    let named = source.only(globs);
    for set in WeightSet::all(source) {
        let Some(entry) = set.entries.iter().find(|entry| named.get(entry.name()).is_ok()) else {
            continue;
        };
        let cause = match Scheme::of(source, &set)? {
            Scheme::Plain => continue,
            Scheme::Fp8 => {
                "FP8 weights can be transposed only if a codec is named, which decodes them".into()
            }
            Scheme::Other(method) => {
                format!("weights that are quantized already ({method}) cannot be transposed")
            }
        };
        return Err(entry.locate(Error::unsupported(cause)));
    }
    source.transposed(globs)
}

/// `store`, with the weights of `[in, out]` known as such, as far as its tensors and its configs tell.
pub(crate) fn with_inputs_first_marked(store: Store) -> Store {
    let may_be_conv1d = |entry: &&Entry| entry.name().contains(".c_");
    let mut by_config = HashMap::new();
    for set in WeightSet::all(&store).iter().filter(|set| set.entries.iter().any(may_be_conv1d)) {
        // A damaged config is reported by whatever needs it.
        let config = config::TypeSettings::of(&store, set).ok();
        if let Some(is_conv1d) = config.and_then(|config| config.has_conv1d_layers()) {
            by_config.extend(set.entries.iter().map(|entry| (entry.name().to_owned(), is_conv1d)));
        }
    }
    store.with_inputs_first_marked(|entry| by_config.get(entry.name()).copied())
}

fn copied_exactly(set: &WeightSet<'_>, method: &str, choice: &str) -> String {
    format!(
        "{} is quantized already ({method}), so it is copied exactly, whatever the {choice}",
        set.file.path
    )
}

/// A store on its way to another.
struct Changes {
    /// With the new side files, but the old tensors.
    store: Store,
    /// By name, what takes a tensor's place.
    replacements: HashMap<String, Option<Entry>>,
    notes: Vec<String>,
}

impl Changes {
    fn new(source: &Store) -> Self {
        Self { store: source.clone(), replacements: HashMap::new(), notes: Vec::new() }
    }

    fn replace(&mut self, name: &str, new: Option<Entry>) {
        self.replacements.insert(name.into(), new);
    }

    fn finish(self) -> Result<Store, Error> {
        let Self { store, mut replacements, notes } = self;
        if replacements.is_empty() {
            return Ok(store.with_notes(notes));
        }
        let new =
            |old: &Entry| replacements.remove(old.name()).unwrap_or_else(|| Some(old.clone()));
        Ok(store.with_entries(store.entries().iter().filter_map(new))?.with_notes(notes))
    }
}
