use std::path::PathBuf;
use std::str::FromStr;

use packmat_files::{Interface, Source};
use packmat_tensor::{BitsPerWeight, Density, Encoding};

use super::summary::describe;
use crate::reading::ReadingFlags;
use crate::report::Report;
use crate::terminal::follow;

/// Compress weights into an .sbs or a GGUF file
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  packmat pack my-model/ -o model.sbs\n  packmat pack my-model/ -o small.sbs --codec nuq --tensor '*.down_proj.*=i8'\n  packmat pack my-model/ -o smallest.sbs --bits 3.5 --calibration stats.safetensors\n  packmat pack my-model/ -o model.gguf --codec q4_k"
)]
pub(crate) struct Pack {
    /// A .safetensors file, a shard index, a model folder, a GGUF file, an .sbs, an .npy, a folder of Lyra layers or an FC checkpoint
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The file to write: a GGUF file if its name ends in .gguf, and otherwise an .sbs file
    #[arg(short, long, value_name = "OUT", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// The codec of the weight matrices: f32, f16, bf16, i8, sfp, nuq, tcq2 to tcq5, keep, fixed16:E for sparse layers,
    /// or ggml's q8_0, q6_k, q5_k, q5_0, q4_k, q4_0, iq4_nl or iq4_xs
    /// [default: i8; q8_0 in a GGUF file; sfp with --gemma; compressed, quantized and sparse tensors are kept]
    #[arg(long, value_name = "C")]
    codec: Option<Encoding>,
    /// Mix tcq2 to tcq5 so that the weight matrices average at most this many bits, embeddings aside
    #[arg(long, value_name = "B")]
    bits: Option<BitsPerWeight>,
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
    /// Input statistics that make nuq, the tcq codecs and ggml's types more accurate: those of
    /// `packmat-llm calibrate`, or an importance matrix of llama.cpp
    #[arg(long, value_name = "STATS")]
    calibration: Option<PathBuf>,
    /// Write a Gemma 2 or 3 model that gemma.cpp loads, from a checkpoint or an older .sbs
    #[arg(long)]
    gemma: bool,
    /// The SentencePiece tokenizer.model to store, with --gemma
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// Encode and report, but write nothing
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
        pack.tensor = self.tensor;
        pack.prune = self.prune;
        pack.transpose = self.transpose;
        pack.calibration = self.calibration;
        pack.gemma = self.gemma;
        pack.tokenizer = self.tokenizer;
        pack.dry_run = self.dry_run;
        pack.reading = self.reading.options();
        pack.interface = Interface::Command;
        describe(&follow(pack.prepare()?)?)
    }
}
