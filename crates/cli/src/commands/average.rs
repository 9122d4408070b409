use std::path::PathBuf;

use packmat_files::{CalibrationChoice, Interface};
use packmat_tensor::Encoding;

use super::summary::describe;
use crate::reading::ReadingFlags;
use crate::report::Report;
use crate::terminal::follow;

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
    /// Statistics for a codec below 8 bits, or `none`, as for pack [default: a language model calibrates itself]
    #[arg(long, value_name = "STATS|none")]
    calibration: Option<PathBuf>,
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
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let mut average = packmat_files::Average::new(self.models, self.output);
        average.weights = self.weights;
        average.codec = self.codec;
        average.calibration =
            self.calibration.map(CalibrationChoice::of_argument).unwrap_or_default();
        average.reading = self.reading.options();
        average.interface = Interface::Command;
        describe(&follow(average.prepare()?)?)
    }
}
