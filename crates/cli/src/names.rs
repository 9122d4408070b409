//! Choosing tensors by name, with a hint where a name is nearly right.

use anyhow::{Result, anyhow};
use packmat_tensor::{Entry, Store};

#[derive(clap::Args)]
pub(crate) struct Only {
    /// Take only the tensors whose names match, with * and ?; it can be given several times
    #[arg(long, value_name = "GLOB")]
    only: Vec<String>,
}

impl Only {
    pub(crate) fn is_given(&self) -> bool {
        !self.only.is_empty()
    }

    /// The chosen tensors of each store. Each glob must match in one of them.
    pub(crate) fn select<const N: usize>(&self, mut stores: [Store; N]) -> Result<[Store; N]> {
        if let Some(glob) =
            self.only.iter().find(|glob| stores.iter().all(|store| matches_nothing(store, glob)))
        {
            return Err(anyhow!("no tensor matches {glob:?}{}", hint(&stores[0], glob)));
        }
        if self.is_given() {
            for store in &mut stores {
                *store = store.only(&self.only);
            }
        }
        Ok(stores)
    }
}

pub(crate) fn matches_nothing(store: &Store, glob: &str) -> bool {
    store.only(&[glob]).entries().is_empty()
}

/// The tensor `name`.
///
/// # Errors
///
/// If there is none, the error names the most similar.
pub fn get<'a>(store: &'a Store, name: &str) -> Result<&'a Entry> {
    store.get(name).map_err(|error| anyhow!("{error}{}", hint(store, name)))
}

/// The end of a message that `wanted`, a name or a glob, is not there.
pub(crate) fn hint(store: &Store, wanted: &str) -> String {
    /// Comparing takes the product of the lengths.
    const LONGEST: usize = 256;
    const LEAST_LIKENESS: f64 = 0.6;
    let wanted = wanted.trim_matches('*');
    let likeness = |name: &str| {
        // A name is often given without its first parts, or its last.
        let parts =
            name.match_indices(['.', '/']).flat_map(|(at, _)| [&name[at + 1..], &name[..at]]);
        let like = |part: &str| strsim::normalized_damerau_levenshtein(part, wanted);
        let comparable = parts.filter(|part| part.len().abs_diff(wanted.len()) <= 2);
        (0.99 * comparable.map(like).fold(0.0, f64::max)).max(like(name))
    };
    let names = store
        .entries()
        .iter()
        .rev()
        .map(Entry::name)
        .filter(|name| name.len().max(wanted.len()) <= LONGEST);
    match names.map(|name| (name, likeness(name))).max_by(|a, b| a.1.total_cmp(&b.1)) {
        Some((name, likeness)) if likeness >= LEAST_LIKENESS => format!("; did you mean {name:?}?"),
        _ => "; `packmat inspect` lists the names".into(),
    }
}
