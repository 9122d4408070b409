//! Weights in several files, and the index that lists them.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;
use std::path::Path;

use packmat_tensor::{Entry, Store};
use serde_json::json;

use super::names::is_plain;
use super::read;
use crate::{Error, OpenOptions, json};

#[derive(serde::Deserialize)]
pub(super) struct Index {
    /// For each tensor, its shard.
    weight_map: BTreeMap<String, String>,
}

impl Index {
    pub(super) fn open(path: &Path, options: &OpenOptions) -> Result<Self, Error> {
        json::parse("as a shard index, it", &options.load(path)?)
            .map_err(|error| error.in_file(path))
    }

    pub(super) fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(|shard| shard.trim_start_matches("./")).collect()
    }

    /// Joins the shards, which lie in `folder`.
    pub(super) fn read(&self, folder: &Path, options: &OpenOptions) -> Result<Store, Error> {
        let mut store = Store::default();
        for shard in self.shards() {
            let fault = |fault: &str| {
                Error::invalid(format!("it lists the shard {shard:?}, which is {fault}"))
            };
            if !is_plain(shard) {
                return Err(fault("not in its folder"));
            }
            if !folder.join(shard).exists() {
                return Err(fault("missing; download it"));
            }
            let part = read_file(&folder.join(shard), options)?;
            part.entries().iter().try_for_each(|entry| store.insert(entry.clone()))?;
            store.metadata_mut().extend(part.metadata().clone());
        }
        if let Some((name, shard)) =
            self.weight_map.iter().find(|(name, _)| store.get(name).is_err())
        {
            let message = format!("it is listed, but the shard {shard:?} does not hold it");
            return Err(Error::invalid(message).in_tensor(name));
        }
        Ok(store)
    }
}

pub(super) fn read_file(path: &Path, options: &OpenOptions) -> Result<Store, Error> {
    Ok(read(options.load(path)?).map_err(|error| error.in_file(path))?.located(path))
}

/// Cuts `entries` into at least one run. Only a single tensor makes a run exceed `most_bytes`.
pub(super) fn split(entries: &[Entry], most_bytes: Option<NonZeroU64>) -> Vec<&[Entry]> {
    let most_bytes = most_bytes.map_or(u64::MAX, NonZeroU64::get);
    let mut shards = Vec::new();
    let mut first = 0;
    let mut bytes = 0u64;
    for (position, entry) in entries.iter().enumerate() {
        bytes = bytes.saturating_add(entry.stored_bytes() as u64);
        if bytes > most_bytes && position > first {
            shards.push(&entries[first..position]);
            first = position;
            bytes = entry.stored_bytes() as u64;
        }
    }
    shards.push(&entries[first..]);
    shards
}

/// The text of the index for some shards and their names.
pub(super) fn index_text(shards: &[(String, &[Entry])]) -> String {
    let tensors = || {
        shards.iter().flat_map(|(shard, entries)| entries.iter().map(move |entry| (entry, shard)))
    };
    let weight_map: BTreeMap<_, _> =
        tensors().map(|(entry, shard)| (entry.name(), shard)).collect();
    let total_size =
        tensors().fold(0u64, |sum, (entry, _)| sum.saturating_add(entry.stored_bytes() as u64));
    format!("{:#}\n", json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map }))
}
