//! Writing a model's folder, so that a failure leaves the old one whole.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, Write};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use packmat_tensor::{AtomicFile, Bytes, Entry, Progress, Store, SyncedFile};

use super::names::{WeightName, is_plain};
use super::sets::WeightSet;
use super::{shards, write};
use crate::Error;
use crate::conversion::listed;
use crate::recognize::file_names;
use crate::side_files::{
    ADAPTER_FILE, ADDED_TOKENS_FILE, CONFIG_FILE, GENERATION_FILE, GGUF_METADATA_FILE,
    JSON_TEMPLATE_FILE, MODELOPT_FILE, SENTENCEPIECE_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE,
    TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE,
};

/// These say how the weights beside them are stored. An old one goes when a new config comes.
const DESCRIPTIONS: [&str; 2] = [GGUF_METADATA_FILE, MODELOPT_FILE];
/// A loader reads these with the config, so those of another model would change the results.
const SETTINGS: [&str; 9] = [
    ADAPTER_FILE,
    ADDED_TOKENS_FILE,
    GENERATION_FILE,
    JSON_TEMPLATE_FILE,
    SENTENCEPIECE_FILE,
    SPECIAL_TOKENS_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    TOKENIZER_SETTINGS_FILE,
];

/// Writes each file of weights and each side file into `folder`, which is created if need be. No
/// file is replaced before all are on the disk.
///
/// # Errors
///
/// Before it writes anything, it fails for a name that is hidden, leaves the folder or leads
/// through a link, and if an old file would hide the new weights or change what they compute. After that, it fails as
/// [`write`](super::write()) does.
pub fn write_folder(
    store: &Store,
    folder: impl AsRef<Path>,
    progress: &dyn Progress,
) -> Result<(), Error> {
    stage_folder(store, folder, None, progress)?.commit().map(drop)
}

/// The first half of [`write_folder`]: all files are written and synced under temporary names.
///
/// Weights of more than `shard_bytes` become shards and an index.
///
/// # Errors
///
/// It fails as [`write_folder`] does.
#[doc(hidden)]
pub fn stage_folder(
    store: &Store,
    folder: impl AsRef<Path>,
    shard_bytes: Option<NonZeroU64>,
    progress: &dyn Progress,
) -> Result<StagedFolder, Error> {
    let root = folder.as_ref();
    let plan =
        Plan::new(&store.unpacked(None)?, shard_bytes).map_err(|error| store.locate(error))?;
    let mut staged = StagedFolder {
        root: root.into(),
        files: Vec::new(),
        new_folders: Vec::new(),
        outdated: plan.outdated(root),
        notes: Vec::new(),
    };
    staged.notes = plan.check_destination(root).map_err(|error| error.in_file(root))?;
    for (name, content) in plan.files {
        let path = root.join(&name);
        staged.add(name, content, progress).map_err(|error| error.in_file(path))?;
    }
    Ok(staged)
}

enum Content {
    Weights(Box<Store>),
    Bytes(Bytes),
}

#[derive(Default)]
struct Plan {
    files: Vec<(String, Content)>,
    /// Files that a loader would take in place of the new weights.
    rivals: Vec<String>,
}

impl Plan {
    fn new(store: &Store, shard_bytes: Option<NonZeroU64>) -> Result<Self, Error> {
        let mut plan = Self::default();
        for set in WeightSet::all(store) {
            // A file whose tensors were all dropped would only replace a good one.
            if !set.entries.is_empty() || store.entries().is_empty() {
                plan.add_weights(store, &set, shard_bytes)?;
            }
        }
        for (name, _) in store.files() {
            plan.files.extend(store.file(name)?.map(|bytes| (name.into(), Content::Bytes(bytes))));
        }
        plan.check_names()?;
        Ok(plan)
    }

    fn add_weights(
        &mut self,
        store: &Store,
        set: &WeightSet<'_>,
        shard_bytes: Option<NonZeroU64>,
    ) -> Result<(), Error> {
        let WeightSet { file, entries } = set;
        let folder = set.folder();
        let name =
            WeightName::parse(&file.path[folder.len()..]).ok_or_else(|| unsafe_name(&file.path))?;
        let unprefixed =
            |entry: &&Entry| (*entry).clone().renamed(&entry.name()[file.prefix.len()..]);
        let entries: Vec<Entry> = entries.iter().map(unprefixed).collect();
        let content = |entries: &[Entry]| -> Result<Content, Error> {
            let mut part = Store::default().with_entries(entries.iter().cloned())?;
            part.metadata_mut().clone_from(if file.prefix.is_empty() {
                store.metadata()
            } else {
                &file.metadata
            });
            Ok(Content::Weights(Box::new(part)))
        };

        let index = format!("{folder}{}", name.index());
        let parts = shards::split(&entries, shard_bytes);
        if let [whole] = parts[..] {
            self.files.push((file.path.clone(), content(whole)?));
            self.rivals.push(index);
            return Ok(());
        }
        let named: Vec<_> = (1..)
            .zip(&parts)
            .map(|(number, &part)| (name.shard(number, parts.len()), part))
            .collect();
        for (shard, part) in &named {
            self.files.push((format!("{folder}{shard}"), content(part)?));
        }
        self.files.push((index, Content::Bytes(Bytes::new(shards::index_text(&named)))));
        self.rivals.push(file.path.clone());
        Ok(())
    }

    /// The folders that the files lie in or under, apart from the outermost.
    fn folders(&self) -> BTreeSet<&str> {
        let names = self.files.iter().map(|(name, _)| name);
        names.flat_map(|name| name.match_indices('/').map(|(slash, _)| &name[..slash])).collect()
    }

    fn check_names(&self) -> Result<(), Error> {
        const LONGEST_PATH: usize = 4096;
        let names = || self.files.iter().map(|(name, _)| name);
        if let Some(name) =
            names().find(|name| name.len() > LONGEST_PATH || !name.split('/').all(is_plain))
        {
            return Err(unsafe_name(name));
        }
        // Some file systems ignore case, and there a side file must not replace the weights.
        let is_weights = |(name, content): &(String, Content)| {
            matches!(content, Content::Weights(_)).then(|| name.to_lowercase())
        };
        let weights: HashSet<String> = self.files.iter().filter_map(is_weights).collect();
        let mut taken: HashSet<&str> = self.folders().into_iter().collect();
        for (name, content) in &self.files {
            let poses_as_weights =
                matches!(content, Content::Bytes(_)) && weights.contains(&name.to_lowercase());
            if poses_as_weights || !taken.insert(name) {
                return Err(unsafe_name(name));
            }
        }
        Ok(())
    }

    fn side_file(&self, name: &str) -> Option<&Bytes> {
        self.files.iter().find_map(|(path, content)| match content {
            Content::Bytes(bytes) if path == name => Some(bytes),
            _ => None,
        })
    }

    fn outdated(&self, root: &Path) -> Vec<PathBuf> {
        let is_outdated =
            |name: &&str| self.side_file(CONFIG_FILE).is_some() && self.side_file(name).is_none();
        DESCRIPTIONS
            .into_iter()
            .filter(is_outdated)
            .map(|name| root.join(name))
            .filter(|path| path.is_file())
            .collect()
    }

    /// An old file that a loader would take for a part of the new model.
    fn strangers_settings(&self, root: &Path) -> Option<&'static str> {
        let old_config = std::fs::read(root.join(CONFIG_FILE)).ok()?;
        match self.side_file(CONFIG_FILE) {
            Some(config) if **config != old_config => SETTINGS
                .into_iter()
                .find(|name| self.side_file(name).is_none() && root.join(name).is_file()),
            Some(_) => None,
            None => self.side_file(GGUF_METADATA_FILE).map(|_| CONFIG_FILE),
        }
    }

    /// Gives notes on what is in the folder already.
    fn check_destination(&self, root: &Path) -> Result<Vec<String>, Error> {
        let folders = self.folders();
        if let Some(link) = folders.iter().find(|folder| root.join(folder).is_symlink()) {
            return Err(Error::invalid(format!(
                "its {link} is a link, through which a side file or weights would leave the folder"
            )));
        }
        if let Some(rival) = self.rivals.iter().find(|rival| root.join(rival).exists()) {
            return Err(Error::invalid(format!(
                "its {rival} would hide the new weights; choose another folder"
            )));
        }
        if let Some(name) = self.strangers_settings(root) {
            return Err(Error::invalid(format!(
                "its {name} belongs to another model, and would be loaded with this one; choose another folder"
            )));
        }
        let ours: HashSet<&str> = self.files.iter().map(|(name, _)| name.as_str()).collect();
        let outdated = self.outdated(root);
        let stays = |path: PathBuf| path.is_file() && !outdated.contains(&path);
        let mut others = Vec::new();
        for folder in
            [String::new()].into_iter().chain(folders.iter().map(|folder| format!("{folder}/")))
        {
            let present = file_names(&root.join(&folder)).unwrap_or_default();
            let paths = present.into_iter().map(|name| format!("{folder}{name}"));
            others.extend(
                paths.filter(|path| !ours.contains(path.as_str()) && stays(root.join(path))),
            );
        }
        let verb = if others.len() == 1 { "was" } else { "were" };
        let note = format!(
            "{} {verb} in the folder already, and may belong to another model",
            listed(&others)
        );
        Ok(Vec::from_iter((!others.is_empty()).then_some(note)))
    }
}

fn unsafe_name(name: &str) -> Error {
    Error::invalid(format!(
        "its side file or weight file {name:?} cannot be written safely into a folder"
    ))
}

#[derive(Debug)]
struct StagedFile {
    name: String,
    bytes: u64,
    file: SyncedFile,
}

/// The files of a folder, whole on the disk under temporary names. Dropping it removes them, and
/// the folders that were made for them.
#[derive(Debug)]
#[must_use = "the files are discarded unless they are committed"]
#[doc(hidden)]
pub struct StagedFolder {
    root: PathBuf,
    files: Vec<StagedFile>,
    /// The outermost first.
    new_folders: Vec<PathBuf>,
    /// The old files that describe the weights which are replaced.
    outdated: Vec<PathBuf>,
    notes: Vec<String>,
}

impl StagedFolder {
    /// The path in the folder and the size of each file.
    pub fn files(&self) -> impl Iterator<Item = (&str, u64)> {
        self.files.iter().map(|file| (file.name.as_str(), file.bytes))
    }

    /// Gives the files their names, and tells what the user should know about the folder.
    ///
    /// # Errors
    ///
    /// It fails if a file cannot be renamed.
    pub fn commit(mut self) -> Result<Vec<String>, Error> {
        let mut notes = std::mem::take(&mut self.notes);
        for StagedFile { name, file, .. } in std::mem::take(&mut self.files) {
            let path = self.root.join(name);
            let caveats = file.commit().map_err(|error| Error::from(error).in_file(&path))?;
            notes.extend(caveats.iter().map(|caveat| format!("{}: {caveat}", path.display())));
        }
        for path in &self.outdated {
            std::fs::remove_file(path).map_err(|error| Error::from(error).in_file(path))?;
        }
        Ok(notes)
    }

    fn add(
        &mut self,
        name: String,
        content: Content,
        progress: &dyn Progress,
    ) -> Result<(), Error> {
        let path = self.root.join(&name);
        self.create_folders(path.parent().unwrap_or(&path))?;
        let mut file = AtomicFile::replacing_links(&path)?;
        match content {
            Content::Weights(store) => write(&store, &mut file, progress)?,
            Content::Bytes(bytes) => file.write_all(&bytes)?,
        }
        let file = file.sync()?;
        self.files.push(StagedFile { name, bytes: file.size(), file });
        Ok(())
    }

    fn create_folders(&mut self, folder: &Path) -> io::Result<()> {
        let missing: Vec<&Path> =
            folder.ancestors().take_while(|folder| !folder.exists()).collect();
        self.new_folders.extend(missing.into_iter().rev().map(PathBuf::from));
        std::fs::create_dir_all(folder)
    }
}

impl Drop for StagedFolder {
    fn drop(&mut self) {
        self.files.clear();
        for folder in self.new_folders.iter().rev() {
            // This fails for a folder that holds anything, as all do after a commit.
            let _ = std::fs::remove_dir(folder);
        }
    }
}
