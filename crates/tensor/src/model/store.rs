//! The contents of a model.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use wildmatch::WildMatch;

use crate::{Bytes, Entry, Error, ErrorKind, Key, MAX_NAME_BYTES, WeightFile, threads};

/// Bytes with the checksum that they were stored under.
#[derive(Clone, Debug)]
pub(crate) struct Attachment {
    pub(crate) bytes: Bytes,
    pub(crate) checksum: Option<u32>,
}

/// Named tensors in order, with string metadata, side files such as `config.json`, and other
/// programs' blobs. It holds handles: the values stay in the files that they came from.
///
/// ```
/// use packmat_tensor::{Entry, Store, Tensor};
///
/// let mut model = Store::default();
/// model.insert(Entry::new("norm", Tensor::from_values([2], vec![1.0f32, 2.0])?))?;
/// model.metadata_mut().insert("format".into(), "pt".into());
/// assert_eq!(model.get("norm")?.values::<f32>()?, [1.0, 2.0]);
/// assert!(model.get("missing").is_err());
/// # Ok::<(), packmat_tensor::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Store {
    /// Clones share these two until one of them changes.
    entries: Arc<Vec<Entry>>,
    positions: Arc<HashMap<Arc<str>, usize>>,
    metadata: BTreeMap<String, String>,
    pub(crate) files: BTreeMap<String, Attachment>,
    pub(crate) blobs: BTreeMap<Key, Attachment>,
    weight_files: Vec<WeightFile>,
    path: Option<Arc<Path>>,
    sources: Arc<Vec<PathBuf>>,
    notes: Vec<String>,
    pub(crate) has_checksums: bool,
}

impl Store {
    /// The tensors, in order.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The tensor with this name.
    ///
    /// # Errors
    ///
    /// It fails with [`ErrorKind::NotFound`] if there is none.
    pub fn get(&self, name: &str) -> Result<&Entry, Error> {
        Ok(&self.entries[self.position(name)?])
    }

    pub(crate) fn position(&self, name: &str) -> Result<usize, Error> {
        let missing = || self.locate(ErrorKind::NotFound).in_tensor(name);
        self.positions.get(name).copied().ok_or_else(missing)
    }

    /// Adds a tensor whose name is new.
    ///
    /// # Errors
    ///
    /// It fails if the name is taken, or longer than [`MAX_NAME_BYTES`].
    pub fn insert(&mut self, entry: Entry) -> Result<(), Error> {
        check_name(&entry.name)?;
        if self.positions.contains_key(&entry.name) {
            return Err(entry.locate(Error::invalid("two tensors have this name")));
        }
        Arc::make_mut(&mut self.positions).insert(entry.name.clone(), self.entries.len());
        Arc::make_mut(&mut self.entries).push(entry);
        Ok(())
    }

    /// The tensor at `position`, whose name must stay.
    pub(crate) fn entry_mut(&mut self, position: usize) -> &mut Entry {
        &mut Arc::make_mut(&mut self.entries)[position]
    }

    /// The same metadata, side files, weight files and blobs around other tensors.
    ///
    /// # Errors
    ///
    /// It fails as [`insert`](Self::insert) does.
    pub fn with_entries(&self, entries: impl IntoIterator<Item = Entry>) -> Result<Self, Error> {
        let mut store = Self {
            metadata: self.metadata.clone(),
            files: self.files.clone(),
            blobs: self.blobs.clone(),
            weight_files: self.weight_files.clone(),
            path: self.path.clone(),
            sources: self.sources.clone(),
            ..Self::default()
        };
        entries.into_iter().try_for_each(|entry| store.insert(entry))?;
        Ok(store)
    }

    /// The same with only the tensors whose names match one of `globs`. Without any, it is empty.
    /// In a glob, `*` stands for any text and `?` for one character.
    #[must_use]
    pub fn only(&self, globs: &[impl AsRef<str>]) -> Self {
        let globs: Vec<_> = globs.iter().map(|glob| WildMatch::new(glob.as_ref())).collect();
        let wanted = |entry: &&Entry| globs.iter().any(|glob| glob.matches(&entry.name));
        let entries: Vec<Entry> = self.entries.iter().filter(wanted).cloned().collect();
        let positions = entries.iter().map(|entry| entry.name.clone()).zip(0..).collect();
        Self { entries: entries.into(), positions: Arc::new(positions), ..self.clone() }
    }

    /// The number of values in all tensors, which is what a [`Progress`](crate::Progress) counts up to.
    #[doc(hidden)]
    pub fn value_count(&self) -> u64 {
        self.entries.iter().fold(0, |sum, entry| sum.saturating_add(entry.shape.count() as u64))
    }

    /// The string metadata.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The string metadata, to change.
    pub fn metadata_mut(&mut self) -> &mut BTreeMap<String, String> {
        &mut self.metadata
    }

    /// The files that the tensors came from. There are none if that was one `model.safetensors`,
    /// its shards, or no folder at all.
    #[doc(hidden)]
    pub fn weight_files(&self) -> &[WeightFile] {
        &self.weight_files
    }

    /// The same, to change.
    #[doc(hidden)]
    pub fn weight_files_mut(&mut self) -> &mut Vec<WeightFile> {
        &mut self.weight_files
    }

    /// The name and size of each side file. A name from an unknown source may be any text.
    pub fn files(&self) -> impl Iterator<Item = (&str, usize)> {
        self.files.iter().map(|(name, file)| (name.as_str(), file.bytes.len()))
    }

    /// A side file, after checking its checksum.
    ///
    /// # Errors
    ///
    /// It fails if the checksum does not match. A file that is not there gives `None`.
    pub fn file(&self, name: &str) -> Result<Option<Bytes>, Error> {
        self.files.get(name).map(|file| self.checked(name, file)).transpose()
    }

    /// Adds or replaces a side file.
    pub fn insert_file(&mut self, name: impl Into<String>, bytes: Bytes) {
        self.files.insert(name.into(), Attachment { bytes, checksum: None });
    }

    /// Removes a side file and gives it, after checking its checksum.
    ///
    /// # Errors
    ///
    /// It fails if the checksum does not match. The file is removed even then.
    pub fn remove_file(&mut self, name: &str) -> Result<Option<Bytes>, Error> {
        self.files.remove(name).map(|file| self.checked(name, &file)).transpose()
    }

    /// The key and size of each blob that belongs to another program, such as gemma.cpp's `config`.
    pub fn blobs(&self) -> impl Iterator<Item = (Key, usize)> {
        self.blobs.iter().map(|(key, blob)| (*key, blob.bytes.len()))
    }

    /// Another program's blob, after checking its checksum.
    ///
    /// # Errors
    ///
    /// It fails if the checksum does not match. A blob that is not there gives `None`.
    pub fn blob(&self, key: impl AsRef<[u8]>) -> Result<Option<Bytes>, Error> {
        let found = Key::new(key).ok().and_then(|key| self.blobs.get_key_value(&key));
        found.map(|(key, blob)| self.checked(&key.to_string(), blob)).transpose()
    }

    /// Adds or replaces another program's blob.
    pub fn insert_blob(&mut self, key: Key, bytes: Bytes) {
        self.blobs.insert(key, Attachment { bytes, checksum: None });
    }

    /// Removes another program's blob.
    pub fn remove_blob(&mut self, key: impl AsRef<[u8]>) {
        if let Ok(key) = Key::new(key) {
            self.blobs.remove(&key);
        }
    }

    /// Names the file that the tensors came from, for error messages.
    #[must_use]
    #[doc(hidden)]
    pub fn located(mut self, path: impl AsRef<Path>) -> Self {
        let path: Arc<Path> = path.as_ref().into();
        for entry in Arc::make_mut(&mut self.entries) {
            entry.file.get_or_insert_with(|| Arc::clone(&path));
        }
        Self { path: Some(path), ..self }
    }

    /// The files that it was read from, which an output must not replace.
    #[doc(hidden)]
    pub fn sources(&self) -> &[PathBuf] {
        &self.sources
    }

    /// Adds to those.
    #[doc(hidden)]
    pub fn add_sources(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        // A program may change its working directory before it writes.
        let absolute = |path: PathBuf| std::path::absolute(&path).unwrap_or(path);
        Arc::make_mut(&mut self.sources).extend(paths.into_iter().map(absolute));
    }

    /// Sentences about what was left out or ignored when this store was opened, or converted from
    /// another. They may quote any text from the files.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The same with other [`notes`](Self::notes).
    #[must_use]
    #[doc(hidden)]
    pub fn with_notes(self, notes: Vec<String>) -> Self {
        Self { notes, ..self }
    }

    /// Whether it came from a file with checksums, which only packmat writes.
    #[doc(hidden)]
    pub fn has_checksums(&self) -> bool {
        self.has_checksums
    }

    /// Checks only the checksums of the tensors, in parallel. That is as fast as reading them, so
    /// an engine can afford it at every start.
    ///
    /// # Errors
    ///
    /// It fails at the first tensor whose checksum does not match.
    pub fn verify_checksums(&self) -> Result<(), Error> {
        threads::for_each(self.entries(), Entry::verify_checksum)
    }

    fn checked(&self, name: &str, attachment: &Attachment) -> Result<Bytes, Error> {
        if attachment
            .checksum
            .is_some_and(|expected| expected != crc32fast::hash(&attachment.bytes))
        {
            return Err(self.locate(ErrorKind::Checksum(format!("{name:?}"))));
        }
        Ok(attachment.bytes.clone())
    }

    /// Adds the store's file to an error.
    #[doc(hidden)]
    pub fn locate(&self, error: impl Into<Error>) -> Error {
        if let Some(path) = &self.path { error.into().in_file(path) } else { error.into() }
    }
}

pub(crate) fn check_name(name: &str) -> Result<(), Error> {
    Error::check_limit("the length of a name", name.len() as u64, MAX_NAME_BYTES)
}
