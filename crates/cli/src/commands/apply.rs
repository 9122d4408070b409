use std::path::PathBuf;

use packmat_console::output::{StagedFile, spare_inputs, without_side_arrays};
use packmat_console::text::visible;
use packmat_files::{Interface, Weights, find_tensor, read_file};
use packmat_formats::{checkpoint, npy};
use packmat_kernels::{Activation, Target};
use packmat_tensor::{Buffer, DType, Entry, Shape, Tensor};
use serde_json::json;

use crate::precision::PrecisionFlag;
use crate::reading::ReadingFlags;
use crate::report::Report;
use crate::terminal::note_all;

/// Multiply an input with one matrix of a file: Y = X·Wᵀ, plus the bias of a sparse layer
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  packmat apply model.sbs model.layers.0.mlp.up_proj.weight --input x.npy -o y.npy"
)]
pub(crate) struct Apply {
    /// An .sbs file, or anything else that pack reads
    file: PathBuf,
    /// The name of the matrix, which is [rows, cols]. A stack [n, rows, cols] gives the results of
    /// all its matrices, and a convolution [out, in, k...] takes inputs of in * k... values
    tensor: String,
    /// X, as [batch, cols] or a single vector
    #[arg(long, value_name = "X.npy")]
    input: PathBuf,
    /// Y, as f32 [batch, rows]
    #[arg(short, long, value_name = "Y.npy")]
    output: PathBuf,
    /// Y = X·W, for a matrix that its model has as [in, out]; those of GPT-2 are recognised without this
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    untransposed: Option<bool>,
    /// Replace negative results with 0
    #[arg(long)]
    relu: bool,
    #[command(flatten)]
    precision: PrecisionFlag,
    #[command(flatten)]
    reading: ReadingFlags,
}

impl Apply {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let mut store = self.reading.open(&self.file)?;
        spare_inputs(&self.output, without_side_arrays(&store).chain([&self.input]))?;
        if !find_tensor(&store, &self.tensor, Interface::Command)?.is_real() {
            store = checkpoint::with_fp8_decoded(&store)?;
            note_all(store.notes());
        }
        let weights = Weights::new(store.get(&self.tensor)?)?;
        let x = npy::read("input", read_file(&self.input)?)
            .map_err(|error| error.in_file(&self.input))?;
        let layer = weights.layer(
            &self.input.to_string_lossy(),
            x.shape(),
            self.untransposed,
            Interface::Command,
        )?;
        let product = layer
            .product()
            .activation(self.relu.then_some(Activation::Relu))
            .precision(self.precision.chosen);

        let [batch, _] = x.shape().rows_and_cols();
        let [rows, _] = product.shape();
        let shape = Shape::new([batch, rows])?;
        let mut y = Buffer::zeroed(DType::F32.size_of(shape.count()))?;
        product.apply(
            &x.to_f32().map_err(|error| error.in_file(&self.input))?,
            bytemuck::cast_slice_mut(&mut y),
        )?;
        let y = Entry::new("output", Tensor::new(DType::F32, &shape, y)?);
        let (file, ()) = StagedFile::write(&self.output, |file| npy::write(&y, file, &()))?;
        let output = self.output.to_string_lossy();
        let text = format!("{}: f32 {shape}\n", visible(&output));
        let json =
            json!({ "output": output, "shape": shape[..], "target": Target::default().name() });
        Ok(Report::new(text, &json)?.with_output(file))
    }
}
