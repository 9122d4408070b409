//! Choosing tensors by name, with a hint where a name is nearly right.

use packmat_tensor::{Entry, Error, Store};

use crate::Interface;

/// The tensors of each store that match one of the globs, or all if there is none.
///
/// # Errors
///
/// It fails if a glob matches in no store.
pub fn select<const N: usize>(
    stores: [Store; N],
    only: &[String],
    interface: Interface,
) -> Result<[Store; N], Error> {
    if let Some(glob) =
        only.iter().find(|glob| stores.iter().all(|store| matches_nothing(store, glob)))
    {
        let error = Error::invalid(format!("no tensor matches {glob:?}"));
        return Err(error.with_advice(hint(&stores[0], glob, interface)));
    }
    Ok(if only.is_empty() { stores } else { stores.map(|store| store.only(only)) })
}

/// For a request that fails before its notes reach the user. They often say why a name is not there.
pub(crate) fn with_notes(error: Error, notes: &[String]) -> Error {
    notes.iter().fold(error, Error::with_advice)
}

pub(crate) fn matches_nothing(store: &Store, glob: &str) -> bool {
    store.only(&[glob]).entries().is_empty()
}

/// The tensor `name`.
///
/// # Errors
///
/// If there is none, the error names the most similar.
pub fn find_tensor<'a>(
    store: &'a Store,
    name: &str,
    interface: Interface,
) -> Result<&'a Entry, Error> {
    store.get(name).map_err(|error| error.with_advice(hint(store, name, interface)))
}

/// What to say if `wanted`, a name or a glob, is not there.
pub(crate) fn hint(store: &Store, wanted: &str, interface: Interface) -> String {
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
        Some((name, likeness)) if likeness >= LEAST_LIKENESS => format!("did you mean {name:?}?"),
        _ => format!("{} lists the names", interface.list_of_names()),
    }
}
