//! Chat templates, of which a model may have several with names.

use packmat_tensor::Store;
use serde_json::{Value, json};

use crate::Error;
use crate::chat::Templates;
use crate::gguf::Metadata;
use crate::gguf::keys::Keys;

/// It holds the main template, and the others are below it.
const TEMPLATE_KEY: &str = "tokenizer.chat_template";

/// One template as a string, or several as a list.
pub(super) fn read(metadata: &Metadata) -> Result<Value, Error> {
    let keys = Keys::new(metadata, "tokenizer");
    let main: Option<String> = keys.optional("chat_template")?;
    let prefix = format!("{TEMPLATE_KEY}.");
    let mut named = Vec::new();
    for name in metadata.keys().filter_map(|key| key.strip_prefix(&prefix)) {
        let template: String = keys.required(&format!("chat_template.{name}"))?;
        named.push(json!({ "name": name, "template": template }));
    }
    if named.is_empty() {
        return Ok(main.into());
    }
    Ok(main
        .map(|main| json!({ "name": Templates::MAIN, "template": main }))
        .into_iter()
        .chain(named)
        .collect())
}

/// Adds the keys for a checkpoint's chat templates, and tells which side files they came from.
pub(super) fn write(
    source: &Store,
    settings: &Value,
    metadata: &mut Metadata,
) -> Result<Vec<String>, Error> {
    let Templates { by_name: mut templates, own_files } = Templates::of(source, settings)?;
    if let Some(main) = templates.remove(Templates::MAIN) {
        metadata.insert(TEMPLATE_KEY, main);
    }
    if !templates.is_empty() {
        metadata.insert("tokenizer.chat_templates", Vec::from_iter(templates.keys().cloned()));
    }
    for (name, template) in templates {
        metadata.insert(&format!("{TEMPLATE_KEY}.{name}"), template);
    }
    Ok(own_files)
}
