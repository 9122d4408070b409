use std::path::PathBuf;

use anyhow::Context;
use packmat_console::output::{StagedFile, spare_inputs};
use packmat_console::text::visible;
use packmat_files::read_file;
use packmat_formats::{edgetpu, npy};
use packmat_tensor::Entry;
use serde_json::json;

use crate::report::Report;

/// Turn an Edge TPU output buffer into a dense, sign-corrected tensor
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  packmat relayout model_edgetpu.tflite --layer 0 --input output.bin -o output.npy --dequantize"
)]
pub(crate) struct Relayout {
    /// A model compiled for the Edge TPU
    #[arg(value_name = "MODEL.tflite")]
    model: PathBuf,
    /// Which of its Edge TPU operators, from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    op: usize,
    /// Which of the operator's output layers, from 0
    #[arg(long, value_name = "N")]
    layer: usize,
    /// The buffer that the device returned
    #[arg(long, value_name = "RAW")]
    input: PathBuf,
    /// The file to write
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,
    /// Write the real values as f32
    #[arg(long)]
    dequantize: bool,
}

impl Relayout {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        spare_inputs(&self.output, [&self.model, &self.input])?;
        let operators =
            edgetpu::read(&read_file(&self.model)?).map_err(|error| error.in_file(&self.model))?;
        let missing = |what, number, count| {
            format!(
                "{}: there is no {what} {number}; it has {count}, numbered from 0",
                self.model.display()
            )
        };
        let outputs = &operators
            .get(self.op)
            .with_context(|| missing("Edge TPU operator", self.op, operators.len()))?
            .outputs;
        let layer = outputs
            .get(self.layer)
            .with_context(|| missing("output layer", self.layer, outputs.len()))?;
        let buffer = read_file(&self.input)?;
        let tensor =
            if self.dequantize { layer.dequantize(&buffer) } else { layer.to_tensor(&buffer) };
        let entry = Entry::new(layer.name(), tensor.map_err(|error| error.in_file(&self.input))?);
        let (file, ()) = StagedFile::write(&self.output, |file| npy::write(&entry, file, &()))?;
        let output = self.output.to_string_lossy();
        let dtype = entry.dtype().to_string();
        let shape = entry.shape();
        let text = format!("{}: {dtype} {shape}\n", visible(&output));
        let json =
            json!({ "output": output, "name": layer.name(), "dtype": dtype, "shape": shape[..] });
        Ok(Report::new(text, &json)?.with_output(file))
    }
}
