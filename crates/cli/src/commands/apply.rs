use std::path::PathBuf;

use anyhow::ensure;
use packmat_console::output::StagedFile;
use packmat_console::text::visible;
use packmat_formats::{checkpoint, npy};
use packmat_kernels::{Product, Target};
use packmat_tensor::{Buffer, DType, Entry, Layout, Shape, Tensor};
use serde_json::json;

use crate::names;
use crate::output::Output;
use crate::precision::PrecisionFlags;
use crate::report::Report;
use crate::source::{Reading, read_file, tell};

/// Multiply an input with one matrix of a file: Y = X·Wᵀ, plus the bias of a sparse layer
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  packmat apply model.sbs model.layers.0.mlp.up_proj.weight --input x.npy -o y.npy"
)]
pub(crate) struct Apply {
    /// An .sbs file, or anything else that pack reads
    file: PathBuf,
    /// The name of the matrix, which is [rows, cols]
    tensor: String,
    /// X, as [batch, cols] or a single vector
    #[arg(long, value_name = "X.npy")]
    input: PathBuf,
    /// Y, as f32 [batch, rows]
    #[arg(short, long, value_name = "Y.npy")]
    output: PathBuf,
    /// Replace negative results with 0
    #[arg(long)]
    relu: bool,
    #[command(flatten)]
    precision: PrecisionFlags,
    #[command(flatten)]
    reading: Reading,
}

impl Apply {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let mut store = self.reading.open_quietly(&self.file)?;
        if !names::get(&store, &self.tensor)?.is_real() {
            store = tell(checkpoint::with_fp8_decoded(&store)?);
        }
        let mut weights = store.get(&self.tensor)?.clone();
        weights.verify_checksum()?;
        if weights.layout() == Layout::Sparse || weights.dtype() == DType::F64 {
            weights = weights.decoded(DType::F32)?;
        }
        let product = Product::of(&weights)?.relu(self.relu).precision(self.precision.chosen());
        let x = npy::read("input", read_file(&self.input)?)
            .map_err(|error| error.in_file(&self.input))?;
        let ([rows, cols], [batch, width]) = (product.shape(), x.shape().rows_and_cols());
        let (input, name) = (self.input.display(), &self.tensor);
        ensure!(
            width == cols && x.shape().len() <= 2,
            "{input} has the shape {}, but {name:?} is [{rows}, {cols}] and needs [batch, {cols}]",
            x.shape()
        );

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
        Ok(Report::new(text, &json)?.with_output(Output::File(file)))
    }
}
