//! A model's metadata and config.

use std::collections::HashSet;

use packmat_console::text::note;
use packmat_formats::gemma::ModelConfig;
use packmat_formats::side_files::CONFIG_FILE;
use packmat_formats::{gguf, json};
use packmat_tensor::{Error, Store};
use serde_json::{Value, json};

use crate::report::table;

/// The configs are null where there is none.
pub(super) struct Settings {
    pub(super) config: Value,
    pub(super) gemma_config: Value,
    gguf_keys: Vec<(String, gguf::Value)>,
}

impl Settings {
    pub(super) fn of(store: &Store) -> anyhow::Result<Self> {
        let gemma_config = or_note(ModelConfig::of(store));
        let config = match store.file(CONFIG_FILE)? {
            Some(file) => or_note(json::parse(CONFIG_FILE, &file)),
            None => Value::Null,
        };
        let metadata = gguf::Metadata::of(store)?.unwrap_or_default();
        let with_value = |key: &str| Some((key.to_owned(), metadata.get(key)?));
        let gguf_keys = metadata.keys().filter_map(with_value).collect();
        Ok(Self { config, gemma_config: serde_json::to_value(gemma_config)?, gguf_keys })
    }

    /// The store's strings, apart from those that are among the GGUF keys.
    pub(super) fn metadata_table(&self, store: &Store) -> String {
        let typed: HashSet<&String> = self.gguf_keys.iter().map(|(key, _)| key).collect();
        let others = store.metadata().iter().filter(|(key, _)| !typed.contains(key));
        table(["metadata", ""], others.map(|(key, value)| [key.clone(), value.clone()]))
    }

    pub(super) fn gguf_table(&self) -> String {
        let row = |(key, value): &(String, _)| [key.clone(), gguf_type(value), shortened(value)];
        table(["key", "type", ""], self.gguf_keys.iter().map(row))
    }

    pub(super) fn gguf_json(&self) -> Value {
        let typed =
            |(key, value): &(_, _)| json!({ "key": key, "type": gguf_type(value), "value": value });
        self.gguf_keys.iter().map(typed).collect()
    }

    pub(super) fn config_table(&self) -> String {
        let config = self.gemma_config.as_object().or(self.config.as_object());
        let rows = config.into_iter().flatten().map(|(key, value)| [key.clone(), brief(value)]);
        table(["config", ""], rows)
    }
}

/// Configs are only shown, so one that does not parse is no reason to fail.
fn or_note<T: Default>(config: Result<T, Error>) -> T {
    config.inspect_err(|error| note(&error.to_string())).unwrap_or_default()
}

fn gguf_type(value: &gguf::Value) -> String {
    match value {
        gguf::Value::Array(array) => format!("[{}]", array.item_type_name()),
        _ => value.type_name().into(),
    }
}

/// A chat template would fill the screen.
fn shortened(value: &gguf::Value) -> String {
    const SHOWN: usize = 160;
    let text = value.to_string();
    match text.char_indices().nth(SHOWN) {
        Some((end, _)) => format!("{}… ({} bytes in all)", &text[..end], text.len()),
        None => text,
    }
}

/// A list of equal things, such as a model's layers, is shown once.
fn brief(value: &Value) -> String {
    match value.as_array() {
        Some(items) if items.len() > 1 && items.iter().all(|item| *item == items[0]) => {
            format!("{} times {}", items.len(), items[0])
        }
        _ => value.to_string(),
    }
}
