//! Decoding a model into the formats of other programs.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use packmat_console::output::{StagedFile, is_same_place, spare_inputs};
use packmat_console::signals::Deferral;
use packmat_formats::{OpenOptions, checkpoint, fcp, gemma, gguf, npy, safetensors};
use packmat_tensor::{DType, Error, Progress, Store};
use serde::Serialize;

use crate::names::{select, with_notes};
use crate::origin::Origin;
use crate::output::{Output, extension, is_whole_model};
use crate::reading::open;
use crate::{Interface, Job, Staged, serializing};

/// Decodes a file, with the original names, shapes and types.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unpack {
    /// Anything that [`Pack`](crate::Pack) reads.
    pub file: PathBuf,
    /// A folder, which exists or ends in `/`, and gets all the model's files; an `.fcv1` checkpoint; an `.npy` for a
    /// single tensor; or else a safetensors file.
    pub output: PathBuf,
    /// The type of all float tensors narrower than f64. Without one, each gets its original type.
    pub dtype: Option<FloatType>,
    /// Whether a model of gemma.cpp or llama.cpp gets Hugging Face's names, layout, config and tokenizer.
    pub hf: bool,
    /// In a folder, about the bytes of each shard.
    pub shard_size: Option<NonZeroU64>,
    /// Globs of the tensors to take. Without any, all are taken.
    pub only: Vec<String>,
    /// How the file is read.
    pub reading: OpenOptions,
    #[doc(hidden)]
    pub interface: Interface,
}

/// A type that tensors can be decoded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FloatType {
    /// Single precision.
    F32,
    /// Half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
}

impl FromStr for FloatType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "f32" => Ok(Self::F32),
            "f16" => Ok(Self::F16),
            "bf16" => Ok(Self::Bf16),
            _ => Err(Error::invalid(format!("the types are f32, f16 and bf16, not {name:?}"))),
        }
    }
}

/// What has been unpacked.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct UnpackReport {
    /// The file or the folder.
    #[serde(serialize_with = "serializing::path")]
    pub output: PathBuf,
    /// The number of tensors.
    pub tensor_count: usize,
    /// In a folder, the names of the files that hold no weights.
    pub side_files: Vec<String>,
    /// The files that have been written, if the output is a folder.
    pub files: Vec<WrittenFile>,
}

/// A file in a folder.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WrittenFile {
    /// Its path within the folder.
    pub name: String,
    /// Its size.
    pub bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Destination {
    Folder,
    Safetensors,
    Checkpoint,
    Array,
}

impl Destination {
    fn of(output: &Path) -> Result<Self, Error> {
        if output.is_dir() || output.to_string_lossy().ends_with(std::path::is_separator) {
            return Ok(Self::Folder);
        }
        match extension(output).as_deref() {
            Some(packed @ ("sbs" | "gguf")) => Err(Error::wrong_options(format!(
                "unpack does not write .{packed} files; use pack"
            ))),
            Some(other @ ("npz" | "pt" | "pth" | "onnx" | "h5" | "tflite")) => {
                Err(Error::wrong_options(format!(
                    "unpack does not write .{other} files; use .safetensors"
                )))
            }
            Some("fcv1") => Ok(Self::Checkpoint),
            Some("npy") => Ok(Self::Array),
            _ => Ok(Self::Safetensors),
        }
    }
}

impl Unpack {
    /// With the default options.
    pub fn new(file: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self {
            file: file.into(),
            output: output.into(),
            dtype: None,
            hf: false,
            shard_size: None,
            only: Vec::new(),
            reading: OpenOptions::default(),
            interface: Interface::Rust,
        }
    }

    /// Opens the file.
    ///
    /// # Errors
    ///
    /// It fails if the options do not go together, if the file cannot be read or converted, if a glob matches nothing, and
    /// if the output would replace an input that it does not hold whole.
    pub fn prepare(self) -> Result<Job<UnpackReport>, Error> {
        let destination = Destination::of(&self.output)?;
        if self.shard_size.is_some() && destination != Destination::Folder {
            let (option, folder) =
                (self.interface.option("shard_size"), self.interface.folder_as_output());
            return Err(Error::wrong_options(format!(
                "{option} needs a folder to write to: {folder}"
            )));
        }
        let source = open(&self.file, &self.reading, self.interface)?;
        let mut notes = source.notes().to_vec();
        let store = self.decoded(source.clone(), destination, &mut notes)?;
        if destination != Destination::Folder && !self.replaces_it_whole(&source, &store) {
            spare_inputs(&self.output, source.sources())?;
        }
        Ok(Job::new(notes, store.value_count(), move |progress| {
            let output = self.write(&store, destination, progress)?;
            self.conclude(output, &source, &store)
        }))
    }

    /// Which files a folder gets is known only once they are written.
    fn conclude(
        self,
        output: Output,
        source: &Store,
        store: &Store,
    ) -> Result<Staged<UnpackReport>, Error> {
        let files = match &output {
            Output::Folder(folder, _) => folder
                .files()
                .map(|(name, bytes)| WrittenFile { name: name.into(), bytes })
                .collect(),
            Output::File(_) => Vec::new(),
        };
        if !self.only.is_empty() || !self.writes_into_own_folder() {
            let mut paths = files.iter().map(|file| self.output.join(&file.name));
            paths.try_for_each(|path| spare_inputs(&path, source.sources()))?;
        }
        if !self.only.is_empty() && self.writes_into_own_folder() {
            self.spare_larger_weights(&files)?;
        }
        let mut side_files = Vec::from_iter(store.files().map(|(name, _)| name.to_owned()));
        let mut notes = Vec::new();
        let folder = self.interface.folder_as_output();
        if files.is_empty() && !side_files.is_empty() {
            notes.push(format!(
                "to restore {} too, unpack into a folder: {folder}",
                side_files.join(", ")
            ));
            side_files.clear();
        } else if files.is_empty() && store.weight_files().len() > 1 {
            notes.push(format!(
                "the tensors came from several files, which a folder would restore: {folder}"
            ));
        }
        let report = UnpackReport {
            output: self.output,
            tensor_count: store.entries().len(),
            side_files,
            files,
        };
        Ok(Staged { report, notes, output: Some(output) })
    }

    /// Whether the output is the source's one file, and gets all that that held.
    fn replaces_it_whole(&self, source: &Store, decoded: &Store) -> bool {
        let has_only_tensors = decoded.files().next().is_none() && decoded.blobs().next().is_none();
        has_only_tensors && self.only.is_empty() && is_whole_model(&self.output, source)
    }

    /// A packed file often lies beside its original, which a part of it must not replace.
    fn spare_larger_weights(&self, files: &[WrittenFile]) -> Result<(), Error> {
        for WrittenFile { name, bytes } in
            files.iter().filter(|file| file.name.ends_with(".safetensors"))
        {
            let path = self.output.join(name);
            if path.metadata().is_ok_and(|old| old.len() > *bytes) {
                let message =
                    "it would be replaced by only a part of the model; write to another place";
                return Err(Error::invalid(message).in_file(path));
            }
        }
        Ok(())
    }

    /// Whether each file that is read comes back in its own place.
    fn writes_into_own_folder(&self) -> bool {
        let file = std::path::absolute(&self.file).unwrap_or_default();
        let folder = if file.is_dir() { Some(&*file) } else { file.parent() };
        folder.is_some_and(|folder| is_same_place(folder, &self.output))
    }

    /// The tensors and side files as they are to be written.
    fn decoded(
        &self,
        mut store: Store,
        destination: Destination,
        notes: &mut Vec<String>,
    ) -> Result<Store, Error> {
        if !self.hf {
            let hf = self.interface.switch("hf", true);
            let origin = Origin::of(&store).ok().flatten();
            notes.extend(origin.map(|origin| {
                format!("the tensors keep {origin}'s names and layout; add {hf} for Hugging Face's")
            }));
        }
        if self.hf && gguf::describes_tensors(&store) {
            store = noting(gguf::to_hugging_face(&store)?, notes);
        } else if self.hf {
            store = gemma::to_hugging_face(&store)?;
        }
        let dtype = match self.dtype {
            Some(FloatType::F16) => Some(DType::F16),
            Some(FloatType::Bf16) => Some(DType::Bf16),
            Some(FloatType::F32) => Some(DType::F32),
            // Checkpoints have no 16-bit types, and going through one would round for nothing.
            None => (destination == Destination::Checkpoint).then_some(DType::F32),
        };
        if dtype.is_some() {
            // Before the choice of tensors, which might leave the scales behind.
            store = noting(checkpoint::with_fp8_decoded(&store)?, notes);
        }
        let [store] = select([store], &self.only, self.interface)
            .map_err(|error| with_notes(error, notes))?;
        Ok(match dtype {
            Some(dtype) => noting(checkpoint::in_dtype(&store, dtype)?, notes),
            None => store.unpacked(None)?,
        })
    }

    fn write(
        &self,
        store: &Store,
        destination: Destination,
        progress: &dyn Progress,
    ) -> Result<Output, Error> {
        let (file, ()) = match (destination, store.entries()) {
            (Destination::Folder, _) => {
                let deferral = Deferral::start()?;
                let folder =
                    safetensors::stage_folder(store, &self.output, self.shard_size, progress)?;
                return Ok(Output::Folder(folder, deferral));
            }
            (Destination::Safetensors, _) => {
                StagedFile::write(&self.output, |file| safetensors::write(store, file, progress))?
            }
            (Destination::Checkpoint, _) => StagedFile::write(&self.output, |file| {
                fcp::write_checkpoint(store, file, progress)
            })?,
            (Destination::Array, [only]) => {
                StagedFile::write(&self.output, |file| npy::write(only, file, progress))?
            }
            (Destination::Array, all) => {
                let (count, only) = (all.len(), self.interface.option("only"));
                return Err(Error::invalid(format!(
                    "an .npy file holds one tensor, and there are {count}; choose one with {only}"
                )));
            }
        };
        Ok(Output::File(file))
    }
}

fn noting(converted: Store, notes: &mut Vec<String>) -> Store {
    notes.extend_from_slice(converted.notes());
    converted
}
