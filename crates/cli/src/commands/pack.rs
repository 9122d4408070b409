use std::path::PathBuf;
use std::str::FromStr;

use packmat_files::{CalibrationChoice, CodecChoice, Interface, Source};
use packmat_tensor::{BitsPerWeight, Density, Encoding};

use super::summary::describe;
use crate::reading::ReadingFlags;
use crate::report::Report;
use crate::terminal::follow;

/// Compress weights into an .sbs or a GGUF file
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  packmat pack my-model/ -o model.sbs\n  packmat pack my-model/ -o small.sbs --codec tcq4 --tensor '*embed*=i8'\n  packmat pack my-model/ -o smaller.sbs --size 900MB\n  packmat pack my-model/ -o model.gguf --codec q4_k_m"
)]
pub(crate) struct Pack {
    /// A .safetensors file, a shard index, a model folder, a GGUF file, an .sbs, an .npy, a folder of Lyra layers or an FC checkpoint
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The file to write: a GGUF file if its name ends in .gguf, and otherwise an .sbs file
    #[arg(short, long, value_name = "OUT", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// The codec of the weight matrices: f32, f16, bf16, i8, sfp, nuq, tcq2 to tcq5, keep, fixed16:E for sparse layers,
    /// one of ggml's types such as q8_0, q4_k or iq3_s, or a mix no larger than llama.cpp's, such as q4_k_m
    /// [default: i8; q8_0 in a GGUF file; sfp with --gemma; compressed, quantized and sparse tensors are kept]
    #[arg(long, value_name = "C")]
    codec: Option<CodecChoice>,
    /// Mix tcq2 to tcq5, or in a GGUF file ggml's types, so that the weight matrices average at most this many bits, embeddings aside
    #[arg(long, value_name = "B")]
    bits: Option<BitsPerWeight>,
    /// Mix them so that the file has at most this size, such as 900MB or 4GiB
    #[arg(long, value_name = "BYTES", value_parser = |text: &str| parse_size::parse_size(text))]
    size: Option<u64>,
    /// The codec of the tensors whose names match, with * and ?; the last match wins. Only this
    /// insists on a type that harms a tensor. In a model for gemma.cpp or llama.cpp, the names are that program's
    #[arg(long, value_name = "GLOB=C", value_parser = rule::<Encoding>)]
    tensor: Vec<(String, Encoding)>,
    /// Make the matrices whose names match block-sparse, keeping this share of their 4x4 blocks
    #[arg(long, value_name = "GLOB=DENSITY", value_parser = rule::<Density>)]
    prune: Vec<(String, Density)>,
    /// Store the matrices whose names match transposed, since they are [in, out]; those of GPT-2 are
    /// recognised without this, and unpack turns them back
    #[arg(long, value_name = "GLOB")]
    transpose: Vec<String>,
    /// Below 8 bits, a language model calibrates itself, which takes minutes. This gives statistics instead: those of
    /// `packmat-llm calibrate` or of Python, or an importance matrix of llama.cpp. `none` packs without any
    #[arg(long, value_name = "STATS|none")]
    calibration: Option<PathBuf>,
    /// A text to calibrate on besides the model's own samples, up to 8,192 tokens; it can be given several times
    #[arg(long, value_name = "FILE")]
    calibration_text: Vec<PathBuf>,
    /// Write a Gemma 2 or 3 model that gemma.cpp loads, from a checkpoint or an older .sbs
    #[arg(long)]
    gemma: bool,
    /// The SentencePiece tokenizer.model to store, with --gemma
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// Encode and report, but keep no file
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    reading: ReadingFlags,
}

fn rule<T: FromStr<Err = packmat_tensor::Error>>(text: &str) -> anyhow::Result<(String, T)> {
    let (glob, value) = text.rsplit_once('=').ok_or_else(|| anyhow::anyhow!("there is no '='"))?;
    Ok((glob.into(), value.parse()?))
}

impl Pack {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let mut pack = packmat_files::Pack::of(Source::Path(self.source));
        pack.output = self.output;
        pack.codec = self.codec;
        pack.bits = self.bits;
        pack.size = self.size;
        pack.tensor = self.tensor;
        pack.prune = self.prune;
        pack.transpose = self.transpose;
        pack.calibration = self.calibration.map(CalibrationChoice::of_argument).unwrap_or_default();
        pack.calibration_text = self.calibration_text;
        pack.gemma = self.gemma;
        pack.tokenizer = self.tokenizer;
        pack.dry_run = self.dry_run;
        pack.reading = self.reading.options();
        pack.interface = Interface::Command;
        describe(&follow(pack.prepare()?)?)
    }
}
