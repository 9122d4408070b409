//! Chat templates, of which a model may have several with names.

use std::collections::BTreeMap;

use packmat_tensor::Store;
use serde_json::{Value, json};

use crate::gguf::Metadata;
use crate::gguf::keys::Keys;
use crate::side_files::{JSON_TEMPLATE_FILE, TEMPLATE_FILE};
use crate::{Error, json};

/// Among the settings of a model that sees images, this may have a template.
const PROCESSOR_FILE: &str = "processor_config.json";
const TEMPLATE_KEY: &str = "tokenizer.chat_template";
/// The name of the template under [`TEMPLATE_KEY`] itself.
const MAIN_TEMPLATE: &str = "default";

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
        .map(|main| json!({ "name": MAIN_TEMPLATE, "template": main }))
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
    let mut templates = BTreeMap::new();
    let mut files = Vec::new();
    let mut listed = settings["chat_template"].clone();
    for name in [JSON_TEMPLATE_FILE, PROCESSOR_FILE] {
        if let Some(file) = source.file(name)?.filter(|_| listed.is_null()) {
            listed = json::parse::<Value>(name, &file)?["chat_template"].clone();
            files.extend((name == JSON_TEMPLATE_FILE).then(|| name.to_owned()));
        }
    }
    templates.extend(listed.as_str().map(|template| (MAIN_TEMPLATE, template.to_owned())));
    for one in listed.as_array().into_iter().flatten() {
        templates.extend(one["name"].as_str().zip(one["template"].as_str().map(String::from)));
    }
    for (file, _) in source.files() {
        let further = file
            .strip_prefix("additional_chat_templates/")
            .and_then(|rest| rest.strip_suffix(".jinja"));
        let Some(name) = further.or((file == TEMPLATE_FILE).then_some(MAIN_TEMPLATE)) else {
            continue;
        };
        let Some(bytes) = source.file(file)? else { continue };
        let text = str::from_utf8(&bytes)
            .map_err(|error| Error::invalid(format!("{file} is not text: {error}")))?;
        // Jinja reads all line ends alike.
        templates.insert(name, text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n"));
        files.push(file.to_owned());
    }
    if let Some(main) = templates.remove(MAIN_TEMPLATE) {
        metadata.insert(TEMPLATE_KEY, main);
    }
    if !templates.is_empty() {
        metadata.insert(
            "tokenizer.chat_templates",
            Vec::from_iter(templates.keys().map(|&name| name.to_owned())),
        );
    }
    for (name, template) in templates {
        metadata.insert(&format!("{TEMPLATE_KEY}.{name}"), template);
    }
    Ok(files)
}
