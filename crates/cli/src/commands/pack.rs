use std::path::PathBuf;
use std::str::FromStr;

use packmat_formats::{Conversion, Noted, checkpoint, gemma, open_with_notes};
use packmat_tensor::{BitsPerWeight, Calibration, Density, Encoding, PackOptions, Store};

use super::packing::Packing;
use crate::names;
use crate::report::Report;
use crate::source::{Reading, is_array, read_file};

/// Compress weights into an .sbs file
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  packmat pack my-model/ -o model.sbs\n  packmat pack my-model/ -o small.sbs --codec nuq --tensor '*.down_proj.*=i8'\n  packmat pack my-model/ -o smallest.sbs --bits 3.5 --calibration stats.safetensors"
)]
pub(crate) struct Pack {
    /// A .safetensors file, a shard index, a model folder, an .sbs, an .npy, a folder of Lyra layers or an FC checkpoint
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The file to write
    #[arg(short, long, value_name = "OUT.sbs", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// The codec of the weight matrices: f32, f16, bf16, i8, sfp, nuq, tcq2 to tcq5, keep, or fixed16:E for sparse layers
    /// [default: i8; sfp with --gemma; compressed, quantized and sparse tensors are kept]
    #[arg(long, value_name = "C")]
    codec: Option<Encoding>,
    /// Mix tcq2 to tcq5 so that the weight matrices average at most this many bits, embeddings aside
    #[arg(long, value_name = "B", conflicts_with = "codec")]
    bits: Option<BitsPerWeight>,
    /// The codec of the tensors whose names match, with * and ?; the last match wins. With --gemma,
    /// the names are gemma.cpp's
    #[arg(long, value_name = "GLOB=C", value_parser = rule::<Encoding>)]
    tensor: Vec<(String, Encoding)>,
    /// Make the matrices whose names match block-sparse, keeping this share of their 4x4 blocks
    #[arg(long, value_name = "GLOB=DENSITY", value_parser = rule::<Density>, conflicts_with = "gemma")]
    prune: Vec<(String, Density)>,
    /// Input statistics that make nuq and the tcq codecs more accurate, as `packmat-llm calibrate` writes them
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
        let Noted { mut store, mut notes, .. } = open_with_notes(&self.source, &reading)?;
        if let Some(path) = &self.tokenizer {
            store.insert_file("tokenizer.model", read_file(path)?);
        }
        let is_for_trellis =
            self.bits.is_some() || matches!(self.codec, Some(Encoding::Trellis(_)));
        if is_for_trellis && !self.gemma && gemma::ModelConfig::of(&store)?.is_some() {
            // gemma.cpp cannot read the result anyway, and its stacked matrices could not be split
            // once they are trellis-coded.
            store = gemma::to_hugging_face(&store)?;
            notes.push(
                "gemma.cpp has no trellis codecs, so the tensors get Hugging Face's names".into(),
            );
        }
        let mut converted = checkpoint::for_packing(&store, &self.options()?)?;
        drop(store);
        notes.append(&mut converted.notes);
        if self.gemma {
            converted = gemma::convert(&converted.store, &converted.options)?;
            notes.append(&mut converted.notes);
        }
        let Conversion { store, options, .. } = &converted;
        self.check_globs(store)?;
        let output = self.output.as_deref().filter(|_| !self.dry_run);
        Packing {
            store,
            options,
            output,
            for_gemma: self.gemma,
            is_calibrated: self.calibration.is_some(),
            notes,
        }
        .run()
    }

    fn options(&self) -> anyhow::Result<PackOptions> {
        let mut options = self.codec.into_iter().fold(PackOptions::default(), PackOptions::codec);
        options = self.bits.into_iter().fold(options, PackOptions::bits);
        for (glob, encoding) in &self.tensor {
            options = options.tensor(glob, *encoding);
        }
        for (glob, density) in &self.prune {
            options = options.prune(glob, *density);
        }
        if let Some(path) = &self.calibration {
            options = options.calibration(Calibration::new(self.reading.open_quietly(path)?));
        }
        Ok(if is_array(&self.source) { options.lone_array() } else { options })
    }

    /// Packing would refuse these too, but without a hint.
    fn check_globs(&self, store: &Store) -> anyhow::Result<()> {
        let wanted = |encoding| if encoding == Encoding::Keep { "tensor" } else { "float tensor" };
        let overrides = self.tensor.iter().map(|(glob, encoding)| (glob, wanted(*encoding)));
        let mut globs = overrides.chain(self.prune.iter().map(|(glob, _)| (glob, "float matrix")));
        match globs.find(|(glob, _)| names::matches_nothing(store, glob)) {
            Some((glob, wanted)) => {
                anyhow::bail!(
                    "{}: no {wanted} matches {glob:?}{}",
                    self.source.display(),
                    names::hint(store, glob)
                )
            }
            None => Ok(()),
        }
    }
}
