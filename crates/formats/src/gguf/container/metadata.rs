//! A file's keys, and how they travel with a `Store`.

use std::collections::HashMap;

use packmat_tensor::{Bytes, Store};

use super::cursor::{Cursor, put_string};
use super::value::{self, Value};
use super::{MAGIC, VERSION};
use crate::Error;
use crate::side_files::GGUF_METADATA_FILE;

const MAX_KEYS: usize = 65_536;

/// The keys of a GGUF file in order, with their typed values.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    /// Each value is its type and its bytes as the file has them, and is parsed on demand.
    pairs: Vec<(String, Bytes)>,
    positions: HashMap<String, usize>,
}

impl Metadata {
    /// That of a store which came from a GGUF file, perhaps by way of an `.sbs` file.
    ///
    /// # Errors
    ///
    /// It fails if the side file `gguf.metadata` is damaged.
    pub fn of(store: &Store) -> Result<Option<Self>, Error> {
        let parse = |file: Bytes| Ok(Self::parse(&file, &mut Cursor::new(&file))?.0);
        store
            .file(GGUF_METADATA_FILE)?
            .map(parse)
            .transpose()
            .map_err(|error: Error| store.locate(error))
    }

    /// Makes this the metadata of `store`, which [`pack`](super::pack) writes. Its strings also become
    /// the store's own metadata, apart from the tokenizer's, in place of those that were attached before.
    pub fn attach_to(&self, store: &mut Store) {
        if let Ok(Some(old)) = Self::of(store) {
            store.metadata_mut().retain(|key, _| !old.positions.contains_key(key));
        }
        for (key, bytes) in &self.pairs {
            if value::is_string(bytes) && !key.starts_with("tokenizer.") {
                store
                    .metadata_mut()
                    .extend(self.get(key).map(|text| (key.clone(), text.to_string())));
            }
        }
        store.insert_file(GGUF_METADATA_FILE, Bytes::new(self.header(0)));
    }

    /// The keys, in order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.pairs.iter().map(|(key, _)| key.as_str())
    }

    /// A copy of the value of `key`.
    pub fn get(&self, key: &str) -> Option<Value> {
        let (_, bytes) = &self.pairs[*self.positions.get(key)?];
        Value::read(&mut Cursor::new(bytes)).ok()
    }

    /// Adds a key at the end, or replaces its value.
    pub fn insert(&mut self, key: &str, value: impl Into<Value>) {
        self.insert_bytes(key, Bytes::new(value.into().to_bytes()));
    }

    fn insert_bytes(&mut self, key: &str, bytes: Bytes) {
        let position = *self.positions.entry(key.into()).or_insert(self.pairs.len());
        match self.pairs.get_mut(position) {
            Some((_, old)) => *old = bytes,
            None => self.pairs.push((key.into(), bytes)),
        }
    }

    pub(in crate::gguf) fn without(&self, unwanted: impl Fn(&str) -> bool) -> Self {
        let mut rest = Self::default();
        for (key, bytes) in self.pairs.iter().filter(|(key, _)| !unwanted(key)) {
            rest.insert_bytes(key, bytes.clone());
        }
        rest
    }

    /// The first key that ggml would refuse the file for.
    pub(in crate::gguf) fn first_nested(&self) -> Option<&str> {
        self.pairs.iter().find(|(_, bytes)| value::is_nested(bytes)).map(|(key, _)| key.as_str())
    }

    /// Reads `file` up to its list of tensors, and also gives the length of that.
    pub(super) fn parse(file: &Bytes, cursor: &mut Cursor<'_>) -> Result<(Self, u64), Error> {
        if cursor.take(1, MAGIC.len())? != MAGIC {
            return Err(Error::invalid("it does not start as a GGUF file does"));
        }
        check_version(cursor.number()?)?;
        let tensors = cursor.number()?;
        let keys = cursor.number()?;
        Error::check_limit("the number of keys", keys, MAX_KEYS)?;
        let mut metadata = Self::default();
        for _ in 0..keys {
            let key = cursor.name()?;
            if metadata.positions.contains_key(key) {
                return Err(Error::invalid(format!("it has the key {key:?} twice")));
            }
            let start = cursor.position();
            value::skip(cursor)?;
            let bytes = file.slice(start..cursor.position()).expect("the cursor has passed them");
            metadata.insert_bytes(key, bytes);
        }
        Ok((metadata, tensors))
    }

    /// The start of a file with so many tensors, up to the list of those.
    pub(super) fn header(&self, tensors: usize) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.extend(VERSION.to_le_bytes());
        out.extend((tensors as u64).to_le_bytes());
        out.extend((self.pairs.len() as u64).to_le_bytes());
        for (key, bytes) in &self.pairs {
            put_string(key, &mut out);
            out.extend_from_slice(bytes);
        }
        out
    }
}

fn check_version(version: u32) -> Result<(), Error> {
    let message = match (version, version.swap_bytes()) {
        (2 | 3, _) => return Ok(()),
        (1, _) => "it is a GGUF file of the obsolete version 1; convert the model again".into(),
        (_, 1..=3) => {
            "it is a big-endian GGUF file; packmat reads the usual little-endian ones".into()
        }
        _ => format!("it is a GGUF file of version {version}; packmat reads versions 2 and 3"),
    };
    Err(Error::unsupported(message))
}
