//! What a `config.json` says about the types of its tensors.

use packmat_tensor::{Bytes, DType, Store};
use serde_json::{Value, json};

use crate::json::{self, Edit};
use crate::safetensors::WeightSet;
use crate::side_files::{CONFIG_FILE, MODELOPT_FILE};
use crate::{Error, ErrorKind};

const QUANTIZATION_KEYS: [&str; 3] = ["quantization_config", "compression_config", "quantization"];
/// Transformers has used both.
const DTYPE_KEYS: [&str; 2] = ["dtype", "torch_dtype"];
const DTYPES: [(DType, &str); 4] = [
    (DType::Bf16, "bfloat16"),
    (DType::F16, "float16"),
    (DType::F32, "float32"),
    (DType::F64, "float64"),
];
const CONV1D_MODELS: [&str; 5] =
    ["gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp_decoder"];

/// The config of one set of weights. It is null if there is none, or none that can be understood.
pub(super) struct TypeSettings(Value);

impl TypeSettings {
    pub(super) fn of(store: &Store, set: &WeightSet<'_>) -> Result<Self, Error> {
        match Self::strictly(store, set) {
            Err(error) if matches!(error.kind(), ErrorKind::Invalid(_)) => Ok(Self(Value::Null)),
            settings => settings,
        }
    }

    /// The same, but it fails for a config that cannot be understood.
    pub(super) fn strictly(store: &Store, set: &WeightSet<'_>) -> Result<Self, Error> {
        let parse = |file: Option<(String, Bytes)>| {
            file.map_or(Ok(Value::Null), |(name, bytes)| json::parse(&name, &bytes))
        };
        let find =
            |name| Ok::<_, Error>(file_of(store, set, name)?.or_else(|| beside(store, name)));
        let config = Self(parse(find(CONFIG_FILE)?)?);
        let of_modelopt = parse(find(MODELOPT_FILE)?)?;
        if config.quantization().is_some() || of_modelopt["quantization"]["quant_algo"].is_null() {
            return Ok(config);
        }
        let mut all = config.0.as_object().cloned().unwrap_or_default();
        all.insert(QUANTIZATION_KEYS[0].into(), json!({ "quant_method": "modelopt" }));
        Ok(Self(all.into()))
    }

    fn quantization(&self) -> Option<&Value> {
        let parts = [&self.0, &self.0["text_config"]];
        let mut places = parts.into_iter().flat_map(|part| QUANTIZATION_KEYS.map(|key| &part[key]));
        places.find(|settings| settings.as_object().is_some_and(|settings| !settings.is_empty()))
    }

    /// The name of the scheme, if the config declares one.
    pub(super) fn method(&self) -> Option<&str> {
        Some(self.quantization()?["quant_method"].as_str().unwrap_or("an unnamed method"))
    }

    /// The rows and columns that share a scale, if the config says.
    pub(super) fn block(&self) -> Option<[usize; 2]> {
        let settings = self.quantization()?;
        let groups =
            settings["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let mut places = groups
            .map(|group| &group["weights"]["block_structure"])
            .chain([&settings["weight_block_size"]]);
        places.find_map(|block| serde_json::from_value(block.clone()).ok())
    }

    /// Whether compressed-tensors transforms the inputs or the outputs of some layers as they run.
    pub(super) fn has_online_transforms(&self) -> bool {
        let transforms = [self.quantization(), Some(&self.0)].into_iter().flatten();
        let groups = transforms
            .filter_map(|settings| settings["transform_config"]["config_groups"].as_object());
        let mut uses = groups
            .flat_map(|groups| groups.values())
            .filter_map(|group| group["apply"].as_array())
            .flatten();
        uses.any(|usage| {
            !usage["location"].as_str().is_some_and(|location| location.starts_with("weight_"))
        })
    }

    /// Whether the model's layers are Transformers' `Conv1D`, whose weights are `[in, out]`, if the
    /// config names a model.
    pub(super) fn has_conv1d_layers(&self) -> Option<bool> {
        let parts =
            [&self.0, &self.0["decoder"], &self.0["decoder_config"], &self.0["text_config"]];
        let models = parts.into_iter().filter_map(|part| part["model_type"].as_str());
        models.map(|model| CONV1D_MODELS.contains(&model)).max()
    }

    /// The type that the model computes in.
    pub(super) fn dtype(&self) -> Option<DType> {
        let named =
            |&(_, name): &&(DType, &str)| DTYPE_KEYS.iter().any(|&key| self.0[key] == *name);
        DTYPES.iter().find(named).map(|&(dtype, _)| dtype)
    }
}

fn file_of(
    store: &Store,
    set: &WeightSet<'_>,
    name: &str,
) -> Result<Option<(String, Bytes)>, Error> {
    let Some(name) = set.own_side_file(name) else { return Ok(None) };
    Ok(store.file(&name)?.map(|bytes| (name, bytes)))
}

/// A safetensors file that is read alone still means what the settings beside it say.
fn beside(store: &Store, name: &str) -> Option<(String, Bytes)> {
    let is_lone_file = store.weight_files().is_empty();
    let settings = store.sources().iter().find(|source| is_lone_file && source.ends_with(name))?;
    Some((name.into(), Bytes::map(settings).ok()?))
}

fn edit(
    store: &mut Store,
    set: &WeightSet<'_>,
    decide: impl Fn(&str, &str) -> Edit,
) -> Result<(), Error> {
    if let Some((name, old)) = file_of(store, set, CONFIG_FILE)? {
        let new = json::edit(&name, &old, decide)?;
        // Otherwise even a byte order mark stays.
        if !old.ends_with(new.as_bytes()) {
            store.insert_file(name, Bytes::new(new));
        }
    }
    Ok(())
}

pub(super) fn remove_quantization(store: &mut Store, set: &WeightSet<'_>) -> Result<(), Error> {
    if let Some(name) = set.own_side_file(MODELOPT_FILE) {
        store.remove_file(&name)?;
    }
    edit(
        store,
        set,
        |key, _| if QUANTIZATION_KEYS.contains(&key) { Edit::Remove } else { Edit::Keep },
    )
}

pub(super) fn set_dtype(store: &mut Store, set: &WeightSet<'_>, dtype: DType) -> Result<(), Error> {
    let Some(&(_, name)) = DTYPES.iter().find(|(known, _)| *known == dtype) else { return Ok(()) };
    edit(store, set, |key, value| {
        // Tensors of f64 stay what they are.
        let is_narrow_float =
            value.starts_with('"') && value.contains("float") && !value.contains("64");
        if DTYPE_KEYS.contains(&key) && is_narrow_float { Edit::Set(name) } else { Edit::Keep }
    })
}
