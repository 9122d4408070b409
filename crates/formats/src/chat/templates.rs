//! Finding a checkpoint's chat templates, which Transformers has kept in several places.

use std::collections::BTreeMap;

use packmat_tensor::Store;
use serde_json::Value;

use crate::side_files::{JSON_TEMPLATE_FILE, TEMPLATE_FILE};
use crate::{Error, json};

/// Among the settings of a model that sees images, this may have a template.
const PROCESSOR_FILE: &str = "processor_config.json";

#[derive(Default)]
pub(crate) struct Templates {
    pub(crate) by_name: BTreeMap<String, String>,
    /// The side files that hold nothing but these.
    pub(crate) own_files: Vec<String>,
}

impl Templates {
    /// The name of the template that is used unless another is asked for.
    pub(crate) const MAIN: &str = "default";

    /// `settings` is `tokenizer_config.json`.
    pub(crate) fn of(store: &Store, settings: &Value) -> Result<Self, Error> {
        let mut templates = Self::default();
        templates.add_listed(store, settings)?;
        templates.add_jinja_files(store)?;
        Ok(templates)
    }

    fn add_listed(&mut self, store: &Store, settings: &Value) -> Result<(), Error> {
        let mut listed = settings["chat_template"].clone();
        for name in [JSON_TEMPLATE_FILE, PROCESSOR_FILE] {
            if let Some(file) = store.file(name)?.filter(|_| listed.is_null()) {
                listed = json::parse::<Value>(name, &file)?["chat_template"].clone();
                self.own_files.extend((name == JSON_TEMPLATE_FILE).then(|| name.to_owned()));
            }
        }
        let list = listed.as_array().into_iter().flatten();
        let named = list.filter_map(|one| one["name"].as_str().zip(one["template"].as_str()));
        let all = listed.as_str().map(|main| (Self::MAIN, main)).into_iter().chain(named);
        self.by_name.extend(all.map(|(name, template)| (name.into(), template.into())));
        Ok(())
    }

    fn add_jinja_files(&mut self, store: &Store) -> Result<(), Error> {
        for (file, _) in store.files() {
            let further = file
                .strip_prefix("additional_chat_templates/")
                .and_then(|rest| rest.strip_suffix(".jinja"));
            let Some(name) = further.or((file == TEMPLATE_FILE).then_some(Self::MAIN)) else {
                continue;
            };
            let Some(bytes) = store.file(file)? else { continue };
            let text = str::from_utf8(&bytes)
                .map_err(|error| Error::invalid(format!("{file} is not text: {error}")))?;
            // Jinja reads all line ends alike.
            let template = text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n");
            self.by_name.insert(name.into(), template);
            self.own_files.push(file.to_owned());
        }
        Ok(())
    }
}
