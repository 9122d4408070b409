use std::path::PathBuf;

use anyhow::ensure;
use packmat_console::output::StagedFile;
use packmat_console::text::{note, visible};
use packmat_formats::{checkpoint, npy};
use packmat_kernels::{Product, Target, View};
use packmat_tensor::{Buffer, DType, Entry, Layout, Shape, Store, Tensor};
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
    /// The name of the matrix, which is [rows, cols]. A stack [n, rows, cols] gives the results of
    /// all its matrices, and a convolution [out, in, k...] takes inputs of in * k... values
    tensor: String,
    /// X, as [batch, cols] or a single vector
    #[arg(long, value_name = "X.npy")]
    input: PathBuf,
    /// Y, as f32 [batch, rows]
    #[arg(short, long, value_name = "Y.npy")]
    output: PathBuf,
    /// Y = X·W, for a matrix that is stored as [in, out]
    #[arg(long)]
    untransposed: bool,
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
        let x = npy::read("input", read_file(&self.input)?)
            .map_err(|error| error.in_file(&self.input))?;
        let [batch, width] = x.shape().rows_and_cols();
        let product = Product::of_view(&weights, self.view(weights.shape(), width))?;
        let product = product.relu(self.relu).precision(self.precision.chosen());
        let [rows, _] = product.shape();
        self.check_input(x.shape(), &weights, product.shape())?;
        self.note_a_wrong_way(&store, &weights);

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

    fn view(&self, weights: &Shape, input_width: usize) -> View {
        match weights[..] {
            _ if self.untransposed => View::Untransposed,
            [_, _, .., last] if last != input_width && input_width == filter_len(weights) => {
                View::Convolution
            }
            _ => View::Plain,
        }
    }

    fn check_input(
        &self,
        x: &Shape,
        weights: &Entry,
        [rows, cols]: [usize; 2],
    ) -> anyhow::Result<()> {
        let [_, width] = x.rows_and_cols();
        let shape = weights.shape();
        let hint = match shape.len() {
            2 if width == rows && !self.untransposed && !weights.is_transposed() => {
                "; if it is [in, out], add --untransposed".into()
            }
            3.. if filter_len(shape) != cols => {
                format!(", or as a convolution [batch, {}]", filter_len(shape))
            }
            _ => String::new(),
        };
        ensure!(
            width == cols && x.len() <= 2,
            "{} has the shape {x}, but {:?} is {shape} and needs [batch, {cols}]{hint}",
            self.input.display(),
            self.tensor
        );
        Ok(())
    }

    /// A square matrix multiplies either way without an error.
    fn note_a_wrong_way(&self, store: &Store, weights: &Entry) {
        // A damaged config is no reason to refuse the product.
        let inputs_first = checkpoint::matrices_with_inputs_first(store).unwrap_or_default();
        if !self.untransposed && inputs_first.iter().any(|entry| entry.name() == weights.name()) {
            note(
                "the config shows that this matrix is [in, out]; the model's own product needs --untransposed",
            );
        } else if self.untransposed && weights.is_transposed() {
            note(
                "this matrix was transposed when it was packed, so --untransposed may not be what you want",
            );
        }
    }
}

/// The values that each output of a convolution takes.
fn filter_len(weights: &Shape) -> usize {
    weights[1..].iter().product()
}
