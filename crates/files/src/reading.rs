//! Opening the inputs.

use std::path::{Path, PathBuf};

use packmat_formats::{Format, OpenOptions, gguf};
use packmat_tensor::{Bytes, Error, Store};

use crate::Interface;

/// Opens a model.
///
/// # Errors
///
/// It fails if the model cannot be read. Where an option would help, the error names it.
pub fn open(path: &Path, options: &OpenOptions, interface: Interface) -> Result<Store, Error> {
    packmat_formats::open(path, options).map_err(|error| {
        match error.missing_option().filter(|_| interface != Interface::C) {
            Some(option) => error.with_advice(format_args!("use {}", interface.option(option))),
            None => error,
        }
    })
}

/// Opens models whose tensors are matched by name. Single arrays all take the first one's, and a
/// GGUF model beside a checkpoint takes the checkpoint's. Each note names its model.
pub(crate) fn open_alike(
    paths: &[PathBuf],
    options: &OpenOptions,
    interface: Interface,
) -> Result<(Vec<Store>, Vec<String>), Error> {
    let mut stores = Vec::new();
    let mut notes = Vec::new();
    for path in paths {
        let opened = open(path, options, interface)?;
        notes.extend(opened.notes().iter().map(|text| format!("{}: {text}", path.display())));
        stores.push(opened);
    }
    if stores.iter().any(|store| store.get("model.embed_tokens.weight").is_ok()) {
        for (store, path) in stores.iter_mut().zip(paths) {
            if gguf::is_model(store) {
                let sources = store.sources().to_vec();
                *store = gguf::to_hugging_face(store)?;
                store.add_sources(sources);
                notes.push(format!(
                    "{}: its tensors are taken under Hugging Face's names",
                    path.display()
                ));
            }
        }
    }
    if paths.iter().all(|path| is_array(path)) {
        let name = stores[0].entries()[0].name().to_owned();
        for store in &mut stores {
            *store = store.with_entries([store.entries()[0].clone().renamed(&name)])?;
        }
    }
    Ok((stores, notes))
}

pub(crate) fn is_array(path: &Path) -> bool {
    matches!(Format::of(path), Ok(Format::Npy))
}

/// A copy of a whole file.
///
/// # Errors
///
/// It fails if that cannot be read, and names it.
pub fn read_file(path: &Path) -> Result<Bytes, Error> {
    Bytes::read(path).map_err(|error| Error::from(error).in_file(path))
}
