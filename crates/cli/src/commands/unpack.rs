use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use packmat_console::output::{StagedFile, is_same_place, spare_inputs};
use packmat_console::signals::Deferral;
use packmat_console::text::visible;
use packmat_formats::{checkpoint, fcp, gemma, gguf, npy, safetensors};
use packmat_tensor::{DType, Store, counted};
use serde_json::json;

use crate::Host;
use crate::arguments::wrong_usage;
use crate::names::Only;
use crate::origin::Origin;
use crate::output::{Output, extension, is_whole_model};
use crate::report::{Report, sections, size, table};
use crate::source::ReadingFlags;

/// Decode a file, with the original names, shapes and types
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  packmat unpack model.sbs -o restored/\n  packmat unpack model.sbs -o model.safetensors --dtype f32\n  packmat unpack model.gguf --hf -o folder/"
)]
pub(crate) struct Unpack {
    /// An .sbs file, or anything else that pack reads
    file: PathBuf,
    /// A folder, ending in /, which gets all the model's files; an .fcv1 checkpoint; an .npy
    /// for a single tensor; or else a safetensors file
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// The type of all float tensors narrower than f64, FP8 included; the config follows
    /// [default: each one's original type]
    #[arg(long)]
    dtype: Option<Float>,
    /// Turn a model of gemma.cpp or llama.cpp back into Hugging Face's names, layout, config and tokenizer
    #[arg(long)]
    hf: bool,
    /// In a folder, cut the weights into shards of about this size, such as 5GB; a tensor is never cut
    #[arg(long, value_name = "BYTES", value_parser = shard_size)]
    shard_size: Option<NonZeroU64>,
    #[command(flatten)]
    only: Only,
    #[command(flatten)]
    reading: ReadingFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Float {
    F32,
    F16,
    Bf16,
}

fn shard_size(text: &str) -> anyhow::Result<NonZeroU64> {
    Ok(parse_size::parse_size(text)?.try_into()?)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Destination {
    Folder,
    Safetensors,
    Checkpoint,
    Array,
}

impl Destination {
    fn of(output: &Path) -> anyhow::Result<Self> {
        if output.is_dir() || output.to_string_lossy().ends_with(std::path::is_separator) {
            return Ok(Self::Folder);
        }
        match extension(output).as_deref() {
            Some(packed @ ("sbs" | "gguf")) => {
                Err(wrong_usage(format!("unpack does not write .{packed} files; use pack")))
            }
            Some(other @ ("npz" | "pt" | "pth" | "onnx" | "h5" | "tflite")) => {
                Err(wrong_usage(format!("unpack does not write .{other} files; use .safetensors")))
            }
            Some("fcv1") => Ok(Self::Checkpoint),
            Some("npy") => Ok(Self::Array),
            _ => Ok(Self::Safetensors),
        }
    }
}

impl Unpack {
    pub(crate) fn run(self, host: &dyn Host) -> anyhow::Result<Report> {
        let destination = Destination::of(&self.output)?;
        if self.shard_size.is_some() && destination != Destination::Folder {
            return Err(wrong_usage("--shard-size needs a folder to write to: -o DIR/"));
        }
        let source = self.reading.open(&self.file, host)?;
        let store = self.decoded(source.clone(), destination, host)?;
        if destination != Destination::Folder && !self.replaces_it_whole(&source, &store) {
            spare_inputs(&self.output, source.sources())?;
        }
        let output = self.write(&store, destination, host)?;

        let side_files: Vec<&str> = store.files().map(|(name, _)| name).collect();
        let written: Vec<(&str, u64)> = match &output {
            Output::Folder(folder, _) => folder.files().collect(),
            Output::File(_) => Vec::new(),
        };
        if self.only.is_given() || !self.writes_into_own_folder() {
            let mut paths = written.iter().map(|(name, _)| self.output.join(name));
            paths.try_for_each(|path| spare_inputs(&path, source.sources()))?;
        }
        if self.only.is_given() && self.writes_into_own_folder() {
            self.spare_larger_weights(&written)?;
        }
        if written.is_empty() && !side_files.is_empty() {
            host.note(&format!(
                "to restore {} too, unpack into a folder: -o DIR/",
                side_files.join(", ")
            ));
        } else if written.is_empty() && store.weight_files().len() > 1 {
            host.note("the tensors came from several files, which a folder would restore: -o DIR/");
        }
        let name = self.output.to_string_lossy();
        let text = sections([
            table(
                ["file", "size"],
                written.iter().map(|&(name, bytes)| [name.into(), size(bytes)]),
            ),
            format!("{}: {}\n", visible(&name), counted(store.entries().len(), "tensor")),
        ]);
        let json = json!({
            "output": name,
            "tensor_count": store.entries().len(),
            "side_files": if written.is_empty() { Vec::new() } else { side_files },
            "files": written.iter().map(|(name, bytes)| json!({ "name": name, "bytes": bytes })).collect::<Vec<_>>(),
        });
        Ok(Report::new(text, &json)?.with_output(output))
    }

    /// Whether the output is the source's one file, and gets all that that held.
    fn replaces_it_whole(&self, source: &Store, decoded: &Store) -> bool {
        let has_only_tensors = decoded.files().next().is_none() && decoded.blobs().next().is_none();
        has_only_tensors && !self.only.is_given() && is_whole_model(&self.output, source)
    }

    /// A packed file often lies beside its original, which a part of it must not replace.
    fn spare_larger_weights(&self, written: &[(&str, u64)]) -> anyhow::Result<()> {
        for &(name, bytes) in written.iter().filter(|(name, _)| name.ends_with(".safetensors")) {
            let path = self.output.join(name);
            anyhow::ensure!(
                !path.metadata().is_ok_and(|old| old.len() > bytes),
                "{}: it would be replaced by only a part of the model; write to another place",
                path.display()
            );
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
        host: &dyn Host,
    ) -> anyhow::Result<Store> {
        let is_gguf = gguf::describes_tensors(&store);
        if self.hf && is_gguf {
            store = host.pass_on(gguf::to_hugging_face(&store)?);
        } else if self.hf {
            store = gemma::to_hugging_face(&store)?;
        } else if Origin::LlamaCpp.is_of(&store) {
            host.note("the tensors keep llama.cpp's names and layout; add --hf for Hugging Face's");
        } else if Origin::GemmaCpp.is_of(&store) {
            host.note("the tensors keep gemma.cpp's names and layout; add --hf for Hugging Face's");
        }
        let dtype = match self.dtype {
            Some(Float::F16) => Some(DType::F16),
            Some(Float::Bf16) => Some(DType::Bf16),
            Some(Float::F32) => Some(DType::F32),
            // Checkpoints have no 16-bit types, and going through one would round for nothing.
            None => (destination == Destination::Checkpoint).then_some(DType::F32),
        };
        if dtype.is_some() {
            // Before the choice of tensors, which might leave the scales behind.
            store = host.pass_on(checkpoint::with_fp8_decoded(&store)?);
        }
        let [store] = self.only.select([store])?;
        Ok(match dtype {
            Some(dtype) => host.pass_on(checkpoint::in_dtype(&store, dtype)?),
            None => store.unpacked(None)?,
        })
    }

    fn write(
        &self,
        store: &Store,
        destination: Destination,
        host: &dyn Host,
    ) -> anyhow::Result<Output> {
        let bar = host.watch(store.value_count());
        let (file, ()) = match (destination, store.entries()) {
            (Destination::Folder, _) => {
                let deferral = Deferral::start()?;
                let folder =
                    safetensors::stage_folder(store, &self.output, self.shard_size, &*bar)?;
                return Ok(Output::Folder(folder, deferral));
            }
            (Destination::Safetensors, _) => {
                StagedFile::write(&self.output, |file| safetensors::write(store, file, &*bar))?
            }
            (Destination::Checkpoint, _) => {
                StagedFile::write(&self.output, |file| fcp::write_checkpoint(store, file, &*bar))?
            }
            (Destination::Array, [only]) => {
                StagedFile::write(&self.output, |file| npy::write(only, file, &*bar))?
            }
            (Destination::Array, all) => {
                anyhow::bail!(
                    "an .npy file holds one tensor, and there are {}; choose one with --only",
                    all.len()
                )
            }
        };
        Ok(Output::File(file))
    }
}
