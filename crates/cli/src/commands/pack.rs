use std::path::PathBuf;
use std::str::FromStr;

use packmat_formats::gemma;
use packmat_tensor::{Calibration, Density, Encoding, PackOptions};

use super::packing::pack_to;
use crate::report::Report;
use crate::source::{Reading, read_file};

/// Compress weights into an .sbs file
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  packmat pack my-model/ -o model.sbs\n  packmat pack my-model/ -o small.sbs --codec nuq --tensor '*.down_proj.*=i8'"
)]
pub(crate) struct Pack {
    /// A .safetensors file, a shard index, a model folder, an .sbs, an .npy, a folder of Lyra layers or an FC checkpoint
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The file to write
    #[arg(short, long, value_name = "OUT.sbs", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// The codec of float matrices: f32, f16, bf16, i8, sfp, nuq, keep, or fixed16:E for sparse layers
    /// [default: i8; sfp with --gemma; compressed and sparse tensors are kept]
    #[arg(long, value_name = "C")]
    codec: Option<Encoding>,
    /// The codec of the tensors whose names match, with * and ?; the last match wins. With --gemma,
    /// the names are gemma.cpp's
    #[arg(long, value_name = "GLOB=C", value_parser = rule::<Encoding>)]
    tensor: Vec<(String, Encoding)>,
    /// Make the matrices whose names match block-sparse, keeping this share of their 4x4 blocks
    #[arg(long, value_name = "GLOB=DENSITY", value_parser = rule::<Density>, conflicts_with = "gemma")]
    prune: Vec<(String, Density)>,
    /// Input statistics that make nuq more accurate, as `packmat-llm calibrate` writes them
    #[arg(long, value_name = "STATS")]
    calibration: Option<PathBuf>,
    /// Write a Gemma 2 or 3 model that gemma.cpp loads, from a checkpoint or an older .sbs
    #[arg(long)]
    gemma: bool,
    /// The SentencePiece tokenizer.model to store, with --gemma
    #[arg(long, value_name = "FILE", requires = "gemma")]
    tokenizer: Option<PathBuf>,
    /// Encode and report, but write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    reading: Reading,
}

fn rule<T: FromStr<Err = packmat_tensor::Error>>(text: &str) -> anyhow::Result<(String, T)> {
    let (glob, value) = text.rsplit_once('=').ok_or_else(|| anyhow::anyhow!("there is no '='"))?;
    Ok((glob.into(), value.parse()?))
}

impl Pack {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let mut reading = self.reading.options();
        if let Some(Encoding::Fixed16(format)) = self.codec {
            reading.lyra_fixed16.get_or_insert(format);
        }
        let mut store = packmat_formats::open(&self.source, &reading)?;

        let mut options = self.codec.into_iter().fold(PackOptions::default(), PackOptions::codec);
        options = self
            .tensor
            .iter()
            .fold(options, |options, (glob, encoding)| options.tensor(glob, *encoding));
        options = self
            .prune
            .iter()
            .fold(options, |options, (glob, density)| options.prune(glob, *density));
        if let Some(path) = &self.calibration {
            options = options.calibration(Calibration::new(self.reading.open(path)?));
        }
        let output = self.output.as_deref().filter(|_| !self.dry_run);
        if !self.gemma {
            return pack_to(output, &store, &options, None);
        }
        if let Some(path) = &self.tokenizer {
            store.insert_file("tokenizer.model", read_file(path)?);
        }
        let converted = gemma::convert(&store, &options)?;
        pack_to(output, &converted.store, &converted.options, Some(converted.notes))
    }
}
