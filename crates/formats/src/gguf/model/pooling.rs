//! How a model that embeds texts makes one vector of its tokens': sentence-transformers has that in
//! files of its own, and GGUF in a key.

use packmat_tensor::{Bytes, Store};
use serde_json::{Value, json};

use super::name_of;
use crate::gguf::Metadata;
use crate::gguf::keys::Keys;
use crate::transformer::Architecture;
use crate::{Error, json};

const MODULES_FILE: &str = "modules.json";
const KEY: &str = "pooling_type";
const FLAG_PREFIX: &str = "pooling_mode_";

/// One of the ways that both programs have.
#[derive(Clone, Copy)]
pub(super) struct Pooling {
    /// The value of llama.cpp's key.
    number: u32,
    /// The value of `pooling_mode`.
    mode: &'static str,
    /// What follows [`FLAG_PREFIX`] in the name of its flag, in a config without `pooling_mode`.
    flag: &'static str,
}

const POOLINGS: [Pooling; 3] = [
    Pooling { number: 1, mode: "mean", flag: "mean_tokens" },
    Pooling { number: 2, mode: "cls", flag: "cls_token" },
    Pooling { number: 3, mode: "lasttoken", flag: "lasttoken" },
];

fn refusal(what: std::fmt::Arguments<'_>) -> Error {
    Error::unsupported(format!("llama.cpp would give other embeddings, since it lacks {what}"))
}

impl Pooling {
    /// That of a sentence-transformers model, with the side files that say so.
    pub(super) fn of_checkpoint(source: &Store) -> Result<Option<(Self, Vec<String>)>, Error> {
        let Some(file) = source.file(MODULES_FILE)? else { return Ok(None) };
        let mut found = None;
        for module in json::parse::<Vec<Value>>(MODULES_FILE, &file)? {
            let class = module["type"].as_str().and_then(|class| class.rsplit('.').next());
            match class {
                // llama.cpp normalizes its embeddings unless it is told otherwise.
                Some("Transformer" | "Normalize") => {}
                Some("Pooling") => {
                    let name =
                        format!("{}/config.json", module["path"].as_str().unwrap_or_default());
                    let file = source.file(&name)?.ok_or_else(|| {
                        Error::invalid(format!("it lacks {name}, which {MODULES_FILE} names"))
                    })?;
                    let pooling = Self::of_config(&name, &json::parse(&name, &file)?)?;
                    found = Some((pooling, vec![MODULES_FILE.into(), name]));
                }
                _ => {
                    return Err(refusal(format_args!(
                        "the module {} of {MODULES_FILE}",
                        module["type"]
                    )));
                }
            }
        }
        Ok(found)
    }

    fn of_config(name: &str, config: &Value) -> Result<Self, Error> {
        let modes: Vec<&str> = match &config["pooling_mode"] {
            Value::String(mode) => vec![mode],
            Value::Array(modes) => modes.iter().filter_map(Value::as_str).collect(),
            _ => {
                let set =
                    config.as_object().into_iter().flatten().filter(|(_, flag)| **flag == true);
                set.filter_map(|(key, _)| key.strip_prefix(FLAG_PREFIX)).collect()
            }
        };
        let is_meant = |pooling: &Self| modes == [pooling.mode] || modes == [pooling.flag];
        let pooling = POOLINGS.into_iter().find(is_meant);
        pooling.ok_or_else(|| refusal(format_args!("the pooling {modes:?} of {name}")))
    }

    pub(super) fn write(self, architecture: &Architecture, metadata: &mut Metadata) {
        metadata.insert(&format!("{}.{KEY}", name_of(architecture)), self.number);
    }

    /// Adds the files of sentence-transformers to `store`, if `metadata` has a pooling.
    pub(super) fn restore(
        metadata: &Metadata,
        model_dim: usize,
        store: &mut Store,
    ) -> Result<(), Error> {
        let architecture: String = Keys::new(metadata, "general").required("architecture")?;
        let number = Keys::new(metadata, &architecture).optional::<u32>(KEY)?;
        let Some(chosen) = POOLINGS.into_iter().find(|pooling| Some(pooling.number) == number)
        else {
            return Ok(());
        };
        let mut config = json!({ "word_embedding_dimension": model_dim });
        for Self { number, flag, .. } in POOLINGS {
            config[format!("{FLAG_PREFIX}{flag}")] = (number == chosen.number).into();
        }
        let modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")];
        let module = |(index, (path, class)): (usize, (&str, &str))| {
            let class = format!("sentence_transformers.models.{class}");
            json!({ "idx": index, "name": index.to_string(), "path": path, "type": class })
        };
        let modules = Value::from_iter(modules.into_iter().enumerate().map(module));
        store.insert_file(MODULES_FILE, Bytes::new(format!("{modules:#}\n")));
        store.insert_file("1_Pooling/config.json", Bytes::new(format!("{config:#}\n")));
        Ok(())
    }
}
