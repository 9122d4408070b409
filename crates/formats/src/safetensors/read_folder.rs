//! Reading a model's folder: its sets of weights, and the files that travel with them.

use std::path::Path;

use packmat_tensor::{Store, WeightFile};

use super::choice::Weights;
use super::names::{Form, WeightName};
use super::sets::{WeightSet, usual_weight_file};
use super::shards::read_file;
use super::survey::Survey;
use crate::conversion::listed;
use crate::recognize::{file_names, is_lfs_pointer};
use crate::side_files::{CONFIG_FILE, MODELOPT_FILE};
use crate::{Error, OpenOptions};

pub(crate) fn read_folder(folder: &Path, options: &OpenOptions) -> Result<Store, Error> {
    read_surveyed(folder, &Survey::of_folder(folder, options)?, options)
}

pub(crate) fn read_index(path: &Path, options: &OpenOptions) -> Result<Store, Error> {
    let folder = folder_of(path);
    read_surveyed(folder, &Survey::of_index(folder, &file_name(path), options)?, options)
}

/// One `.safetensors` file, with a note if it is only a part of its folder's model.
pub(crate) fn read_lone_file(path: &Path, options: &OpenOptions) -> Result<Store, Error> {
    let mut store = read_file(path, options)?;
    // These say what its tensors mean.
    let settings = [CONFIG_FILE, MODELOPT_FILE].map(|name| path.with_file_name(name));
    if path.extension().is_some_and(|extension| extension == "safetensors") {
        store.add_sources(settings.into_iter().filter(|file| file.is_file()));
    }
    let own = file_name(path);
    let name = WeightName::parse(&own);
    let is_its_kin = |other: &str| {
        name.iter().zip(WeightName::parse(other)).any(|(name, other)| name.base == other.base)
    };
    // The folder may be closed to the user, and only the note depends on it.
    let mut related = file_names(folder_of(path)).unwrap_or_default();
    related.retain(|other| *other != own && (other.ends_with("config.json") || is_its_kin(other)));

    let mut notes = Vec::new();
    if name.is_some_and(|name| name.form == Form::Shard) {
        notes.push(format!(
            "{own} is one shard; the others are not included unless you give their folder"
        ));
    } else if !related.is_empty() {
        notes.push(format!(
            "only {own} is read; give its folder for the whole model. Not included are the files beside it, such as {}",
            listed(&related)
        ));
    }
    Ok(store.with_notes(notes))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn read_surveyed(root: &Path, survey: &Survey<'_>, options: &OpenOptions) -> Result<Store, Error> {
    let mut store = Store::default();
    let mut counts = Vec::new();
    for weights in &survey.weights {
        let folder = root.join(&weights.folder);
        let path = folder.join(&weights.file);
        let shards = weights.index.iter().flat_map(|index| index.shards());
        store.add_sources(shards.map(|shard| folder.join(shard)).chain([path.clone()]));
        let part = match &weights.index {
            Some(index) => index.read(&folder, options).map_err(|error| error.in_file(path))?,
            None => read_file(&path, options)?,
        };
        add_weights(&mut store, weights, &part)?;
        counts.push(part.entries().len());
    }
    if !WeightSet::all(&store).iter().map(|set| set.entries.len()).eq(counts) {
        return Err(Error::unsupported(
            "the name of a tensor starts with the path of other weights in the folder",
        ));
    }
    if store.weight_files() == [usual_weight_file()] {
        store.weight_files_mut().clear();
    }

    store.add_sources(survey.side_files.iter().map(|name| root.join(name)));
    let mut notes = survey.notes();
    let mut pointers = Vec::new();
    for name in &survey.side_files {
        let bytes = options.load(&root.join(name))?;
        pointers.extend(is_lfs_pointer(&bytes).then_some(name));
        store.insert_file(name, bytes);
    }
    if !pointers.is_empty() {
        notes.push(format!(
            "only a Git LFS pointer, not the data (run `git lfs pull`): {}",
            listed(&pointers)
        ));
    }
    Ok(store.with_notes(notes))
}

fn add_weights(store: &mut Store, weights: &Weights, part: &Store) -> Result<(), Error> {
    let path = format!("{}{}", weights.folder, weights.name.whole());
    // No folder can have the name of a file beside it.
    let prefix = if weights.is_main { weights.folder.clone() } else { format!("{path}/") };
    for entry in part.entries() {
        store.insert(entry.clone().renamed(format!("{prefix}{}", entry.name())))?;
    }
    let mut file = WeightFile::new(path, prefix);
    let metadata = if file.prefix.is_empty() { store.metadata_mut() } else { &mut file.metadata };
    metadata.clone_from(part.metadata());
    store.weight_files_mut().push(file);
    Ok(())
}
