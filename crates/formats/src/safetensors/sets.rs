//! A store's tensors, by the file that they came from.

use std::collections::HashMap;

use packmat_tensor::{Entry, Store, WeightFile};

/// Where tensors go if a store says nothing else.
pub(super) fn usual_weight_file() -> WeightFile {
    WeightFile::new("model.safetensors", "")
}

pub(crate) struct WeightSet<'a> {
    pub(crate) file: WeightFile,
    pub(crate) entries: Vec<&'a Entry>,
}

impl<'a> WeightSet<'a> {
    /// One for each weight file, and then the usual one if it is needed.
    pub(crate) fn all(store: &'a Store) -> Vec<Self> {
        let files = store.weight_files();
        let by_prefix: HashMap<&str, usize> =
            files.iter().map(|file| file.prefix.as_str()).zip(0..).collect();
        let longest = by_prefix.keys().map(|prefix| prefix.len()).max().unwrap_or(0);
        let empty = |file| Self { file, entries: Vec::new() };
        let mut sets: Vec<Self> =
            files.iter().cloned().chain([usual_weight_file()]).map(empty).collect();
        for entry in store.entries() {
            let ends = entry.name().rmatch_indices('/').map(|(slash, _)| slash + 1).chain([0]);
            let found = ends
                .filter(|&end| end <= longest)
                .find_map(|end| by_prefix.get(&entry.name()[..end]));
            sets[found.copied().unwrap_or(files.len())].entries.push(entry);
        }
        sets.pop_if(|usual| usual.entries.is_empty() && !files.is_empty());
        sets
    }

    /// The path of its folder, which is empty or ends in `/`.
    pub(crate) fn folder(&self) -> &str {
        &self.file.path[..self.file.path.rfind('/').map_or(0, |slash| slash + 1)]
    }

    /// The path of the side file `name` beside these weights, unless it describes others beside them.
    pub(crate) fn own_side_file(&self, name: &str) -> Option<String> {
        (self.file.prefix == self.folder()).then(|| format!("{}{name}", self.folder()))
    }
}
