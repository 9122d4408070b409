use std::path::PathBuf;
use std::str::FromStr;

use packmat_console::output::{is_same_place, spare_inputs};
use packmat_formats::side_files::SENTENCEPIECE_FILE;
use packmat_formats::{Conversion, checkpoint, gemma, gguf, open_calibration};
use packmat_tensor::{BitsPerWeight, Density, Encoding, PackOptions, Store, WeightFile};

use super::packing::{Consumer, Packing};
use crate::Host;
use crate::arguments::{GivenTensors, wrong_usage};
use crate::names;
use crate::origin::Origin;
use crate::output::is_whole_model;
use crate::report::Report;
use crate::source::{ReadingFlags, is_array, open_with_hints, read_file};

/// Compress weights into an .sbs or a GGUF file
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  packmat pack my-model/ -o model.sbs\n  packmat pack my-model/ -o small.sbs --codec nuq --tensor '*.down_proj.*=i8'\n  packmat pack my-model/ -o smallest.sbs --bits 3.5 --calibration stats.safetensors\n  packmat pack my-model/ -o model.gguf --codec q4_k"
)]
pub(crate) struct Pack {
    /// A .safetensors file, a shard index, a model folder, a GGUF file, an .sbs, an .npy, a folder of Lyra layers or an FC checkpoint
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The tensors, if a program has them in memory.
    #[arg(skip)]
    pub(crate) given: Option<GivenTensors>,
    /// The file to write: a GGUF file if its name ends in .gguf, and otherwise an .sbs file
    #[arg(short, long, value_name = "OUT", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// The codec of the weight matrices: f32, f16, bf16, i8, sfp, nuq, tcq2 to tcq5, keep, fixed16:E for sparse layers,
    /// or ggml's q8_0, q6_k, q5_k, q5_0, q4_k, q4_0, iq4_nl or iq4_xs
    /// [default: i8; q8_0 in a GGUF file; sfp with --gemma; compressed, quantized and sparse tensors are kept]
    #[arg(long, value_name = "C")]
    codec: Option<Encoding>,
    /// Mix tcq2 to tcq5 so that the weight matrices average at most this many bits, embeddings aside
    #[arg(long, value_name = "B", conflicts_with = "codec")]
    bits: Option<BitsPerWeight>,
    /// The codec of the tensors whose names match, with * and ?; the last match wins. Only this
    /// insists on a type that harms a tensor. In a model for gemma.cpp or llama.cpp, the names are that program's
    #[arg(long, value_name = "GLOB=C", value_parser = rule::<Encoding>)]
    tensor: Vec<(String, Encoding)>,
    /// Make the matrices whose names match block-sparse, keeping this share of their 4x4 blocks
    #[arg(long, value_name = "GLOB=DENSITY", value_parser = rule::<Density>, conflicts_with = "gemma")]
    prune: Vec<(String, Density)>,
    /// Store the matrices whose names match transposed, since they are [in, out]; those of GPT-2 are
    /// recognised without this, and unpack turns them back
    #[arg(long, value_name = "GLOB", conflicts_with = "gemma")]
    transpose: Vec<String>,
    /// Input statistics that make nuq, the tcq codecs and ggml's types more accurate: those of
    /// `packmat-llm calibrate`, or an importance matrix of llama.cpp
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
    reading: ReadingFlags,
}

fn rule<T: FromStr<Err = packmat_tensor::Error>>(text: &str) -> anyhow::Result<(String, T)> {
    let (glob, value) = text.rsplit_once('=').ok_or_else(|| anyhow::anyhow!("there is no '='"))?;
    Ok((glob.into(), value.parse()?))
}

impl Pack {
    pub(crate) fn run(self, host: &dyn Host) -> anyhow::Result<Report> {
        let mut store = self.open()?;
        let mut notes = store.notes().to_vec();
        self.spare_inputs(&store)?;
        store = self.without_calibration(store)?;
        if let Some(path) = &self.tokenizer {
            store.insert_file(SENTENCEPIECE_FILE, read_file(path)?);
        }
        let consumer = match Consumer::of(self.output.as_deref()) {
            Consumer::LlamaCpp if self.gemma => {
                return Err(wrong_usage("--gemma writes an .sbs file, not a GGUF file"));
            }
            _ if self.gemma => Consumer::GemmaCpp,
            consumer => consumer,
        };
        let mut converted = self.convert(store, consumer, &mut notes)?;
        notes.append(&mut converted.notes);
        let Conversion { store, options, .. } = &converted;
        self.check_globs(store, consumer)?;
        let store = &self.transposed(store)?;
        let output = self.output.as_deref().filter(|_| !self.dry_run);
        Packing {
            store,
            options,
            output,
            consumer,
            is_calibrated: self.calibration.is_some(),
            notes,
        }
        .run(host)
    }

    fn open(&self) -> anyhow::Result<Store> {
        if let Some(GivenTensors::Model(tensors) | GivenTensors::Choice(tensors)) = &self.given {
            return Ok(tensors.clone().with_notes(Vec::new()));
        }
        let mut reading = self.reading.options();
        if let Some(Encoding::Fixed16(format)) = self.codec {
            reading.lyra_fixed16.get_or_insert(format);
        }
        Ok(open_with_hints(&self.source, &reading)?)
    }

    /// A file may be packed onto itself, but no other input may be replaced.
    fn spare_inputs(&self, store: &Store) -> anyhow::Result<()> {
        let Some(output) = self.output.as_deref().filter(|_| !self.dry_run) else { return Ok(()) };
        spare_inputs(output, self.calibration.iter().chain(&self.tokenizer))?;
        if matches!(self.given, Some(GivenTensors::Choice(_))) || !is_whole_model(output, store) {
            spare_inputs(output, store.sources())?;
        }
        Ok(())
    }

    /// Every safetensors file in a folder counts as weights, but the calibration is none.
    fn without_calibration(&self, mut store: Store) -> anyhow::Result<Store> {
        let is_calibration = |file: &WeightFile| {
            let path = self.source.join(&file.path);
            self.calibration.as_ref().is_some_and(|calibration| is_same_place(calibration, &path))
        };
        let Some(position) = store.weight_files().iter().position(is_calibration) else {
            return Ok(store);
        };
        let WeightFile { prefix, .. } = store.weight_files_mut().remove(position);
        let weights = store.entries().iter().filter(|entry| !entry.name().starts_with(&prefix));
        Ok(store.with_entries(weights.cloned())?)
    }

    fn convert(
        &self,
        mut store: Store,
        consumer: Consumer,
        notes: &mut Vec<String>,
    ) -> anyhow::Result<Conversion> {
        let options = self.options()?;
        if consumer == Consumer::LlamaCpp {
            return Ok(gguf::convert(&store, &options)?);
        }
        let is_for_trellis =
            self.bits.is_some() || matches!(self.codec, Some(Encoding::Trellis(_)));
        if is_for_trellis
            && consumer == Consumer::Packmat
            && Origin::of(&store)? == Some(Origin::GemmaCpp)
        {
            // gemma.cpp cannot read the result anyway, and its stacked matrices could not be split
            // once they are trellis-coded.
            store = gemma::to_hugging_face(&store)?;
            notes.push(
                "gemma.cpp has no trellis codecs, so the tensors get Hugging Face's names".into(),
            );
        }
        let mut converted = checkpoint::for_packing(&store, &options)?;
        if consumer == Consumer::GemmaCpp {
            notes.append(&mut converted.notes);
            converted = gemma::convert(&converted.store, &converted.options)?;
        }
        Ok(converted)
    }

    fn transposed(&self, source: &Store) -> anyhow::Result<Store> {
        if self.transpose.is_empty() {
            return Ok(source.clone());
        }
        anyhow::ensure!(
            Origin::of(source)?.is_none(),
            "a model of llama.cpp or gemma.cpp must keep its layout, so --transpose needs `unpack --hf` first"
        );
        Ok(checkpoint::transposed(source, &self.transpose)?)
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
            options = options.calibration(open_calibration(path, &self.reading.options())?);
        }
        let is_lone_array = self.given.is_none() && is_array(&self.source);
        Ok(if is_lone_array { options.lone_array() } else { options })
    }

    /// Packing would refuse these too, but without a hint.
    fn check_globs(&self, store: &Store, consumer: Consumer) -> anyhow::Result<()> {
        let wanted = |encoding| if encoding == Encoding::Keep { "tensor" } else { "float tensor" };
        let overrides = self.tensor.iter().map(|(glob, encoding)| (glob, wanted(*encoding)));
        let of_matrices = self.prune.iter().map(|(glob, _)| glob).chain(&self.transpose);
        let mut globs = overrides.chain(of_matrices.map(|glob| (glob, "float matrix")));
        match globs.find(|(glob, _)| names::matches_nothing(store, glob)) {
            Some((glob, wanted)) if consumer == Consumer::LlamaCpp && gguf::is_model(store) => {
                anyhow::bail!(
                    "no {wanted} matches {glob:?}; the names are llama.cpp's, such as \"blk.0.ffn_down.weight\""
                )
            }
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
