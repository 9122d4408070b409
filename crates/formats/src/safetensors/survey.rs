//! Sorting the files of a model's folder into weights, side files and what is left out.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::choice::{self, Weights, shards_of};
use super::names::{self, Form, OtherFile, USUAL_BASES, WeightName};
use super::shards::Index;
use crate::conversion::listed;
use crate::{Error, OpenOptions};

/// A larger file beside the weights does not travel with them, unless it holds further weights.
pub const MAX_SIDE_FILE_BYTES: u64 = 100_000_000;
/// A subfolder with more entries holds data, and no part of the model.
const MAX_SUBFOLDER_ENTRIES: usize = 4096;
/// Each file takes a map, and Linux allows a process twice as many.
const MAX_ENTRIES: usize = 32_768;
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Omission {
    Hidden,
    AnotherCopy,
    AnotherVariant,
    TrainingCheckpoint,
    Unlisted,
    TooLarge,
    Crowded,
    OddName,
    NoFile,
    Unreadable,
    NotAskedFor,
}

impl Omission {
    fn reason(self) -> String {
        match self {
            Self::Hidden => "hidden".into(),
            Self::AnotherCopy => "other copies of the weights".into(),
            Self::AnotherVariant => "other variants of the weights".into(),
            Self::Unlisted => "weights that no shard index in use lists".into(),
            Self::TrainingCheckpoint => "checkpoints of the model's training".into(),
            Self::Unreadable => "broken links, or closed to this user".into(),
            Self::TooLarge => format!("larger than {} MB", MAX_SIDE_FILE_BYTES / 1_000_000),
            Self::Crowded => format!("folders of more than {MAX_SUBFOLDER_ENTRIES} files"),
            Self::OddName => "names that not every system can hold".into(),
            Self::NoFile => "pipes, devices or links that form a loop".into(),
            Self::NotAskedFor => "not covered by the index that was named".into(),
        }
    }
}

pub(super) struct Survey<'a> {
    root: &'a Path,
    options: &'a OpenOptions,
    pub(super) weights: Vec<Weights>,
    pub(super) side_files: Vec<String>,
    left_out: BTreeMap<Omission, Vec<String>>,
    notes: Vec<String>,
    entries: usize,
    /// The real paths of the folders that are being looked through.
    ancestors: Vec<PathBuf>,
}

/// The names in a folder that can travel, in order.
#[derive(Default)]
struct Listing {
    files: Vec<String>,
    folders: Vec<String>,
}

impl<'a> Survey<'a> {
    fn new(root: &'a Path, options: &'a OpenOptions) -> Self {
        Self {
            root,
            options,
            weights: Vec::new(),
            side_files: Vec::new(),
            left_out: BTreeMap::new(),
            notes: Vec::new(),
            entries: 0,
            ancestors: Vec::new(),
        }
    }

    /// All of `root` and its subfolders.
    pub(super) fn of_folder(root: &'a Path, options: &'a OpenOptions) -> Result<Self, Error> {
        let mut survey = Self::new(root, options);
        survey.visit("")?;
        match &options.variant {
            Some(variant)
                if !survey
                    .weights
                    .iter()
                    .any(|weights| weights.name.variant == options.variant) =>
            {
                Err(Error::invalid(format!("it holds no weights of the variant {variant:?}")))
            }
            _ => Ok(survey),
        }
    }

    /// One index in `root`, and the side files beside it.
    pub(super) fn of_index(
        root: &'a Path,
        file: &str,
        options: &'a OpenOptions,
    ) -> Result<Self, Error> {
        let mut survey = Self::new(root, options);
        let index = Index::open(&root.join(file), options)?;
        let usual = WeightName { base: USUAL_BASES[0].into(), variant: None, form: Form::Index };
        let name = WeightName::parse(file).unwrap_or(usual);
        let weights = vec![Weights {
            folder: String::new(),
            file: file.into(),
            name,
            index: Some(index),
            is_main: true,
        }];
        let Listing { files, folders } = survey.list("")?;
        folders.iter().for_each(|name| survey.leave_out(Omission::NotAskedFor, format!("{name}/")));
        survey.sort("", &files, weights);
        Ok(survey)
    }

    pub(super) fn notes(&self) -> Vec<String> {
        let left_out = |(omission, paths): (&Omission, &Vec<String>)| {
            format!("left out ({}): {}", omission.reason(), listed(paths))
        };
        self.notes.iter().cloned().chain(self.left_out.iter().map(left_out)).collect()
    }

    fn leave_out(&mut self, omission: Omission, path: String) {
        self.left_out.entry(omission).or_default().push(path);
    }

    fn visit(&mut self, folder: &str) -> Result<(), Error> {
        let path = self.root.join(folder);
        let real = fs::canonicalize(&path).map_err(|error| Error::from(error).in_file(&path))?;
        if self.ancestors.iter().any(|ancestor| ancestor.starts_with(&real)) {
            self.leave_out(Omission::NoFile, folder.into());
            return Ok(());
        }
        Error::check_limit("the depth of its folders", self.ancestors.len() as u64, MAX_DEPTH)?;
        let Listing { files, folders } = self.list(folder)?;
        // Some publishers add the weights in the form that their own code reads.
        let weights = if folder == "original/" && !self.weights.is_empty() {
            Vec::new()
        } else {
            choice::choose(self.root, folder, &files, self.options)
                .map_err(|error| error.in_file(&path))?
        };
        let has_weights = !weights.is_empty();
        self.sort(folder, &files, weights);
        self.ancestors.push(real);
        for name in folders {
            let subfolder = format!("{folder}{name}/");
            if has_weights && names::is_training_checkpoint(&name) {
                self.leave_out(Omission::TrainingCheckpoint, subfolder);
            } else if path.join(name).read_dir().is_err() {
                self.leave_out(Omission::Unreadable, subfolder);
            } else {
                self.visit(&subfolder)?;
            }
        }
        self.ancestors.pop();
        Ok(())
    }

    fn list(&mut self, folder: &str) -> Result<Listing, Error> {
        let path = self.root.join(folder);
        let read = || -> io::Result<Vec<_>> {
            path.read_dir()?.take(MAX_ENTRIES + 1).map(|entry| Ok(entry?.file_name())).collect()
        };
        let mut entries = read().map_err(|error| Error::from(error).in_file(&path))?;
        let mut listing = Listing::default();
        if !folder.is_empty() && entries.len() > MAX_SUBFOLDER_ENTRIES {
            self.leave_out(Omission::Crowded, folder.into());
            return Ok(listing);
        }
        self.entries += entries.len();
        Error::check_limit("the number of files in the folder", self.entries as u64, MAX_ENTRIES)?;
        entries.sort();
        for entry in entries {
            let name = entry.to_string_lossy().into_owned();
            match path.join(&entry).metadata() {
                _ if name.starts_with('.') => {
                    self.leave_out(Omission::Hidden, format!("{folder}{name}"))
                }
                _ if entry.to_str().is_none() || !names::is_plain(&name) => {
                    self.leave_out(Omission::OddName, format!("{folder}{name}"));
                }
                Ok(kind) if kind.is_dir() => listing.folders.push(name),
                Ok(kind) if !kind.is_file() => {
                    self.leave_out(Omission::NoFile, format!("{folder}{name}"))
                }
                // A broken link is an error only if it stands for weights.
                _ => listing.files.push(name),
            }
        }
        Ok(listing)
    }

    /// Takes `weights`, and decides about the other files of their folder.
    fn sort(&mut self, folder: &str, files: &[String], weights: Vec<Weights>) {
        let mut used = shards_of(&weights);
        used.extend(weights.iter().map(|set| set.file.clone()));
        let bases: Vec<&str> = weights.iter().map(|set| set.name.base.as_str()).collect();
        for file in files.iter().filter(|&file| !used.contains(file)) {
            let path = format!("{folder}{file}");
            if let Some(name) = WeightName::parse(file) {
                match weights.iter().find(|set| set.name.base == name.base) {
                    Some(set) if set.name.variant != name.variant => {
                        self.leave_out(Omission::AnotherVariant, path)
                    }
                    Some(set) if name.form == Form::Index => self.notes.push(format!(
                        "the index {path} is ignored and left out, because {} lies beside it",
                        set.file
                    )),
                    None if weights.is_empty() => self.leave_out(Omission::AnotherCopy, path),
                    _ => self.leave_out(Omission::Unlisted, path),
                }
            } else {
                self.sort_other(path, OtherFile::of(file, &bases));
            }
        }
        self.weights.extend(weights);
    }

    fn sort_other(&mut self, path: String, kind: OtherFile) {
        let size = self.root.join(&path).metadata().map(|metadata| metadata.len());
        match (kind, size) {
            (OtherFile::AnotherCopy, _) => self.leave_out(Omission::AnotherCopy, path),
            (_, Err(_)) => self.leave_out(Omission::Unreadable, path),
            (OtherFile::OnlyCopy, _) | (_, Ok(..=MAX_SIDE_FILE_BYTES)) => {
                self.side_files.push(path)
            }
            (OtherFile::SideFile, _) => self.leave_out(Omission::TooLarge, path),
        }
    }
}
