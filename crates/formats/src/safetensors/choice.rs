//! Choosing, among the safetensors files of one folder, those that a loader would take.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::names::{Form, USUAL_BASES, WeightName};
use super::shards::Index;
use crate::{Error, ErrorKind, OpenOptions};

/// One set of weights. Paths are relative, with `/` between their parts and after a folder.
pub(super) struct Weights {
    pub(super) folder: String,
    pub(super) file: String,
    pub(super) name: WeightName,
    /// What `file` holds, unless it holds the weights themselves.
    pub(super) index: Option<Index>,
    /// Whether a loader takes these for the weights of their folder.
    pub(super) is_main: bool,
}

struct Candidate<'a> {
    file: &'a str,
    name: WeightName,
}

/// The sets of weights among the `files` of one `folder` in `root`. The main one is the first.
pub(super) fn choose(
    root: &Path,
    folder: &str,
    files: &[String],
    options: &OpenOptions,
) -> Result<Vec<Weights>, Error> {
    let by_base = by_base(files);
    let choices: Vec<_> = by_base
        .iter()
        .map(|(base, candidates)| (base, choose_variant(candidates, options)))
        .collect();
    let is_index =
        |choice: &Choice<'_>| matches!(choice, Ok(Some(chosen)) if chosen.name.form == Form::Index);
    let has_index = choices.iter().any(|(_, choice)| is_index(choice));

    let mut sets = Vec::new();
    let mut without_index = Vec::new();
    for (base, choice) in choices {
        // Beside an index, other files are its shards or strays, unless a loader looks for them.
        if has_index && !is_index(&choice) && !USUAL_BASES.contains(&base.as_str()) {
            continue;
        }
        let Some(Candidate { file, name }) = choice? else {
            without_index.extend(&by_base[base]);
            continue;
        };
        let path = root.join(folder).join(file);
        let index = (name.form == Form::Index).then(|| Index::open(&path, options)).transpose()?;
        sets.push(Weights {
            folder: folder.into(),
            file: (*file).into(),
            name: name.clone(),
            index,
            is_main: false,
        });
    }
    let shards = shards_of(&sets);
    sets.retain(|set| !shards.contains(&set.file));

    // Shards that no index lists are mere strays only beside other weights, and under another name.
    let is_needed = |shard: &&Candidate<'_>| {
        !shards.contains(shard.file)
            && (sets.is_empty() || USUAL_BASES.contains(&shard.name.base.as_str()))
    };
    without_index.retain(is_needed);
    if let Some(first) = without_index.first() {
        let shards: Vec<&str> = without_index.iter().map(|shard| shard.file).collect();
        let message = format!(
            "it holds {shards:?} but no {}; add that, or name one file",
            first.name.index()
        );
        return Err(ErrorKind::Ambiguous(message).into());
    }
    put_the_main_one_first(&mut sets);
    Ok(sets)
}

fn by_base(files: &[String]) -> BTreeMap<String, Vec<Candidate<'_>>> {
    let mut by_base = BTreeMap::<String, Vec<Candidate<'_>>>::new();
    for file in files {
        if let Some(name) = WeightName::parse(file) {
            by_base.entry(name.base.clone()).or_default().push(Candidate { file, name });
        }
    }
    // Mistral's folders hold the weights once more under this name.
    if by_base.contains_key(USUAL_BASES[0]) {
        by_base.remove("consolidated");
    }
    by_base
}

fn put_the_main_one_first(sets: &mut [Weights]) {
    let rank = |set: &Weights| USUAL_BASES.iter().position(|&base| base == set.name.base);
    sets.sort_by_key(|set| rank(set).unwrap_or(usize::MAX));
    let is_alone = sets.len() == 1;
    if let Some(first) = sets.first_mut() {
        first.is_main = is_alone || rank(first).is_some();
    }
}

type Choice<'a> = Result<Option<&'a Candidate<'a>>, Error>;

/// Of the files with one base name: the variant that is asked for, or else the plain weights, or
/// else the only variant. As in Transformers, a whole file wins over an index.
fn choose_variant<'a>(candidates: &'a [Candidate<'a>], options: &OpenOptions) -> Choice<'a> {
    let openable = || candidates.iter().filter(|candidate| candidate.name.form != Form::Shard);
    let of_variant = |variant: &Option<String>| {
        openable()
            .filter(|candidate| candidate.name.variant == *variant)
            .min_by_key(|candidate| candidate.name.form)
    };
    if let Some(chosen) = of_variant(&options.variant).or_else(|| of_variant(&None)) {
        return Ok(Some(chosen));
    }
    let variants: BTreeSet<&String> =
        openable().filter_map(|candidate| candidate.name.variant.as_ref()).collect();
    if variants.len() > 1 {
        let message = format!("its weights have the variants {variants:?}, so one must be chosen");
        return Err(Error::for_want_of("variant", message));
    }
    Ok(of_variant(&variants.first().copied().cloned()))
}

pub(super) fn shards_of(sets: &[Weights]) -> BTreeSet<String> {
    sets.iter().flat_map(|set| &set.index).flat_map(Index::shards).map(String::from).collect()
}
