//! A model folder: weights in one file or in shards, beside their config and tokenizer.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Component, Path};

use packmat_tensor::{AtomicFile, Progress, Store};

use super::{read, write};
use crate::recognize::file_names;
use crate::{Error, ErrorKind, OpenOptions, json};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The files that travel with the weights.
const SIDE_FILES: [&str; 16] = [
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
];

pub(crate) fn read_folder(folder: &Path, options: &OpenOptions) -> Result<Store, Error> {
    let names = file_names(folder)?;
    let choose = |usual: &str, ending: &str| {
        let found: Vec<&str> =
            names.iter().map(String::as_str).filter(|name| name.ends_with(ending)).collect();
        match found[..] {
            [] => Ok(None),
            _ if found.contains(&usual) => Ok(Some(folder.join(usual))),
            [only] if !only.contains("-of-") => Ok(Some(folder.join(only))),
            _ => Err(ErrorKind::Ambiguous(format!(
                "it holds {found:?} but no {INDEX}; add that, or name one file"
            ))),
        }
    };
    if let Some(index) = choose(INDEX, ".safetensors.index.json")? {
        return read_index(&index, options).map_err(|error| error.in_file(&index));
    }
    let weights = choose(WEIGHTS, ".safetensors")?.unwrap_or_else(|| folder.join(WEIGHTS));
    with_side_files(read_file(&weights, options)?, folder, options)
}

pub(crate) fn read_index(path: &Path, options: &OpenOptions) -> Result<Store, Error> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Index { weight_map } = json::parse("as a shard index, it", &options.load(path)?)?;
    let folder = path.parent().unwrap_or(path);
    let mut store = Store::default();
    for shard in weight_map.values().collect::<BTreeSet<_>>() {
        if !is_plain_name(shard) {
            return Err(Error::invalid(format!(
                "it lists the shard {shard:?}, which is not in its folder"
            )));
        }
        if !folder.join(shard).exists() {
            return Err(Error::invalid(format!(
                "it lists the shard {shard:?}, which is missing; download it"
            )));
        }
        let part = read_file(&folder.join(shard), options)?;
        part.entries().iter().try_for_each(|entry| store.insert(entry.clone()))?;
        store.metadata_mut().extend(part.metadata().clone());
    }
    if let Some((name, shard)) = weight_map.iter().find(|(name, _)| store.get(name).is_err()) {
        return Err(Error::invalid(format!(
            "it is listed, but the shard {shard:?} does not hold it"
        ))
        .in_tensor(name));
    }
    with_side_files(store, folder, options)
}

fn read_file(path: &Path, options: &OpenOptions) -> Result<Store, Error> {
    Ok(read(options.load(path)?).map_err(|error| error.in_file(path))?.located(path))
}

fn with_side_files(mut store: Store, folder: &Path, options: &OpenOptions) -> Result<Store, Error> {
    // A broken link is reported, not skipped.
    for name in SIDE_FILES.into_iter().filter(|name| folder.join(name).symlink_metadata().is_ok()) {
        store.insert_file(name, options.load(&folder.join(name))?);
    }
    Ok(store)
}

/// Whether `name` stays inside a folder that it is joined to, on any system.
fn is_plain_name(name: &str) -> bool {
    !name.contains(['/', '\\', ':', '\0'])
        && matches!(Path::new(name).components().next(), Some(Component::Normal(_)))
}

/// Writes `model.safetensors` and the side files into `folder`, which is created if need be. No
/// file is replaced before all have been written.
pub fn write_folder(
    store: &Store,
    folder: impl AsRef<Path>,
    progress: &dyn Progress,
) -> Result<(), Error> {
    let folder = folder.as_ref();
    if let Some((name, _)) =
        store.files().find(|(name, _)| !is_plain_name(name) || name.eq_ignore_ascii_case(WEIGHTS))
    {
        return Err(store.locate(Error::invalid(format!(
            "its side file {name:?} cannot be written safely into a folder"
        ))));
    }
    let write_all = || -> Result<(), Error> {
        if folder.join(INDEX).exists() {
            return Err(Error::invalid(format!(
                "its {INDEX} would hide the new weights; choose another folder"
            )));
        }
        std::fs::create_dir_all(folder)?;
        let mut files = vec![AtomicFile::replacing_links(folder.join(WEIGHTS))?];
        write(store, &mut files[0], progress)?;
        for (name, _) in store.files() {
            let mut file = AtomicFile::replacing_links(folder.join(name))?;
            file.write_all(store.file(name)?.as_deref().unwrap_or_default())?;
            files.push(file);
        }
        Ok(files.into_iter().try_for_each(AtomicFile::commit)?)
    };
    write_all().map_err(|error| error.in_file(folder))
}
