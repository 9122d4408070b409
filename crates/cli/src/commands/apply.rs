use std::path::PathBuf;

use anyhow::ensure;
use packmat_formats::npy;
use packmat_kernels::{Product, Target};
use packmat_tensor::{Buffer, DType, Entry, Layout, Shape, Tensor};
use serde_json::json;

use crate::output::write_file;
use crate::precision::PrecisionFlags;
use crate::report::{Report, visible};
use crate::source::{Reading, read_file};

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
        let store = self.reading.open(&self.file)?;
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
        write_file(&self.output, |file| npy::write(&y, file, &()))?;
        let output = self.output.to_string_lossy();
        Ok(Report {
            text: format!("{}: f32 {shape}\n", visible(&output)),
            json: json!({ "output": output, "shape": shape[..], "target": Target::default().name() }),
        })
    }
}
