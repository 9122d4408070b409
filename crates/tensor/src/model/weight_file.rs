//! Where a model's tensors lay in its folder.

use std::collections::BTreeMap;

/// A file of weights in a model's folder, or several shards that make up one.
///
/// A tensor belongs to the file with the longest prefix that its name starts with.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub struct WeightFile {
    /// Its path in the folder, with `/` between the parts. From an unknown source it may be any text.
    pub path: String,
    /// What stands before the file's own names in those of the store. It is empty or ends in `/`.
    pub prefix: String,
    /// The file's string metadata. The file without a prefix has the store's instead.
    pub metadata: BTreeMap<String, String>,
}

impl WeightFile {
    /// A file without metadata.
    #[doc(hidden)]
    pub fn new(path: impl Into<String>, prefix: impl Into<String>) -> Self {
        Self { path: path.into(), prefix: prefix.into(), metadata: BTreeMap::new() }
    }
}
