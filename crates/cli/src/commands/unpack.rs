use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use packmat_console::text::visible;
use packmat_files::{FloatType, Interface};
use packmat_tensor::counted;

use crate::reading::{Only, ReadingFlags};
use crate::report::{Report, sections, size, table};
use crate::terminal::follow;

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
    #[arg(long, value_parser = PossibleValuesParser::new(["f32", "f16", "bf16"]).try_map(|name| name.parse::<FloatType>()))]
    dtype: Option<FloatType>,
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

fn shard_size(text: &str) -> anyhow::Result<NonZeroU64> {
    Ok(parse_size::parse_size(text)?.try_into()?)
}

impl Unpack {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let mut unpack = packmat_files::Unpack::new(self.file, self.output);
        unpack.dtype = self.dtype;
        unpack.hf = self.hf;
        unpack.shard_size = self.shard_size;
        unpack.only = self.only.globs;
        unpack.reading = self.reading.options();
        unpack.interface = Interface::Command;
        let report = follow(unpack.prepare()?)?;

        let files = report.files.iter().map(|file| [file.name.clone(), size(file.bytes)]);
        let output = visible(&report.output.to_string_lossy());
        let last_line = format!("{output}: {}\n", counted(report.tensor_count, "tensor"));
        Report::new(sections([table(["file", "size"], files), last_line]), &report)
    }
}
