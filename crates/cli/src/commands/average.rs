use std::path::PathBuf;

use packmat_console::output::spare_inputs;
use packmat_formats::{Conversion, gguf};
use packmat_tensor::{Codec, Encoding, PackOptions, Store, average, counted};

use super::packing::{Consumer, Packing};
use crate::Host;
use crate::arguments::wrong_usage;
use crate::report::Report;
use crate::source::{ReadingFlags, is_array};

/// Write the weighted mean of several models
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  packmat average tuned-a/ tuned-b.sbs --weights 3,1 --codec i8 -o mean.sbs"
)]
pub(crate) struct Average {
    /// Models with the same tensors, in any format that pack reads
    #[arg(value_name = "MODEL", required = true, num_args = 2..)]
    models: Vec<PathBuf>,
    /// The file to write, as for pack
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// A positive weight for each model [default: all equal]
    #[arg(long, value_name = "W,...", value_delimiter = ',', allow_hyphen_values = true, value_parser = weight)]
    weights: Vec<f64>,
    /// The codec of float matrices, as for pack [default: f32]
    #[arg(long, value_name = "C")]
    codec: Option<Encoding>,
    #[command(flatten)]
    reading: ReadingFlags,
}

fn weight(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|weight: &f64| *weight > 0.0 && weight.is_finite())
        .ok_or("a weight must be a positive number")
}

impl Average {
    pub(crate) fn run(self, host: &dyn Host) -> anyhow::Result<Report> {
        let weights =
            if self.weights.is_empty() { vec![1.0; self.models.len()] } else { self.weights };
        if weights.len() != self.models.len() {
            return Err(wrong_usage(format!(
                "--weights has {} for {} models",
                counted(weights.len(), "weight"),
                self.models.len()
            )));
        }
        let (models, mut notes) = self.reading.open_alike(&self.models)?;
        spare_inputs(&self.output, models.iter().flat_map(Store::sources))?;
        let mut mean = average(&models.iter().zip(weights).collect::<Vec<_>>())?;
        // With very many tensors, the models' lists of them are worth freeing.
        drop(models);
        let mut options = PackOptions::default().codec(self.codec.unwrap_or(Codec::F32.into()));
        if self.codec.is_some() && is_array(&self.models[0]) {
            options = options.lone_array();
        }
        let consumer = Consumer::of(Some(&self.output));
        if consumer == Consumer::LlamaCpp {
            let more;
            Conversion { store: mean, options, notes: more, .. } = gguf::convert(&mean, &options)?;
            notes.extend(more);
        } else {
            gguf::spare_unquantized(&mean, &mut options)?;
        }
        Packing {
            store: &mean,
            options: &options,
            output: Some(&self.output),
            consumer,
            is_calibrated: false,
            notes,
        }
        .run(host)
    }
}
