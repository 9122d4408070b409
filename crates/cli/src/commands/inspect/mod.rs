mod layers;
mod settings;
mod tensors;

use std::path::PathBuf;

use packmat_files::{Error, Interface, read_file, select};
use packmat_formats::side_files::GGUF_METADATA_FILE;
use packmat_formats::{Format, edgetpu};
use packmat_tensor::{Store, WeightFile, counted};
use serde_json::{Value, json};

use self::settings::Settings;
use crate::reading::{Only, ReadingFlags};
use crate::report::{Report, sections, size, table};
use crate::terminal::note_all;

/// List the tensors, metadata and config of a file, or the layers of an Edge TPU model
#[derive(clap::Args)]
#[command(after_help = "Example:\n  packmat inspect model.sbs")]
pub(crate) struct Inspect {
    /// Anything that packmat reads
    file: PathBuf,
    #[command(flatten)]
    only: Only,
    #[command(flatten)]
    reading: ReadingFlags,
}

impl Inspect {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        match Format::of(&self.file)? {
            Format::Tflite if !self.only.globs.is_empty() => {
                Err(Error::wrong_options("--only is for tensors, not for Edge TPU layers").into())
            }
            Format::Tflite => layers::describe(
                &edgetpu::read(&read_file(&self.file)?)
                    .map_err(|error| error.in_file(&self.file))?,
            ),
            format => {
                let store = self.reading.open(&self.file)?;
                note_all(store.notes());
                let [store] = select([store], &self.only.globs, Interface::Command)?;
                describe(format, &store)
            }
        }
    }
}

/// A name as JSON has it.
fn identifier(name: impl ToString) -> String {
    name.to_string().replace([' ', '-'], "_")
}

fn describe(format: Format, store: &Store) -> anyhow::Result<Report> {
    let settings = Settings::of(store)?;
    // In a GGUF file, that side file is only packmat's way to carry the keys.
    let files =
        store.files().filter(|&(name, _)| format != Format::Gguf || name != GGUF_METADATA_FILE);
    let files: Vec<Attachment> =
        files.map(|(name, bytes)| Attachment { name: name.into(), bytes }).collect();
    let blobs: Vec<Attachment> =
        store.blobs().map(|(key, bytes)| Attachment { name: key.to_string(), bytes }).collect();
    let weight_files = store.weight_files();
    let bytes: u64 = store.entries().iter().map(|entry| entry.stored_bytes() as u64).sum();

    let text = sections([
        table(tensors::HEADING, store.entries().iter().map(tensors::row)),
        settings.metadata_table(store),
        settings.gguf_table(),
        table(
            ["weight file", "prefix"],
            weight_files.iter().map(|file| [file.path.clone(), file.prefix.clone()]),
        ),
        table(["side file", "size"], files.iter().map(Attachment::row)),
        table(["blob", "size"], blobs.iter().map(Attachment::row)),
        settings.config_table(),
        format!(
            "{format}: {}, {}, {}\n",
            counted(store.entries().len(), "tensor"),
            counted(store.value_count(), "value"),
            size(bytes)
        ),
    ]);
    let json = json!({
        "format": identifier(format),
        "values": store.value_count(),
        "tensor_bytes": bytes,
        "metadata": store.metadata(),
        "weight_files": weight_files.iter().map(weight_file_json).collect::<Value>(),
        "files": files,
        "blobs": blobs,
        "config": settings.config,
        "gemma_config": settings.gemma_config,
        "gguf_metadata": settings.gguf_json(),
    });
    Report::with_tensors(text, &json, store.entries().iter().map(tensors::to_json))
}

fn weight_file_json(file: &WeightFile) -> Value {
    json!({ "name": file.path, "prefix": file.prefix, "metadata": file.metadata })
}

/// A side file or a blob.
#[derive(serde::Serialize)]
struct Attachment {
    name: String,
    bytes: usize,
}

impl Attachment {
    fn row(&self) -> [String; 2] {
        [self.name.clone(), size(self.bytes as u64)]
    }
}
