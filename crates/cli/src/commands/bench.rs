use std::path::PathBuf;
use std::time::{Duration, Instant};

use packmat_console::text::note;
use packmat_kernels::{Product, Target, with_ready_threads};
use packmat_tensor::{Buffer, Entry, counted};
use serde_json::json;

use crate::precision::PrecisionFlag;
use crate::reading::ReadingFlags;
use crate::report::Report;

const LEAST_TIME: Duration = Duration::from_secs(1);
const LEAST_ROUNDS: usize = 3;

/// Time products with all the matrices of a file in turn
#[derive(clap::Args)]
#[command(after_help = "Example:\n  packmat bench model.sbs --batch 32 --threads 1")]
pub(crate) struct Bench {
    /// An .sbs file, or anything else that pack reads
    file: PathBuf,
    /// The rows of the input: 1 is like generating text, and more like reading a prompt
    #[arg(long, value_name = "M", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=8192))]
    batch: u16,
    #[command(flatten)]
    precision: PrecisionFlag,
    #[command(flatten)]
    reading: ReadingFlags,
}

fn stored_weights(entry: &Entry) -> usize {
    match entry.block_sparse() {
        Ok(matrix) => matrix.kept_blocks() * matrix.block().shape().iter().product::<usize>(),
        Err(_) => entry.shape().count(),
    }
}

/// The median time of a round of all the products. The first round, which pays for mapping the pages
/// in, does not sway it.
fn time_in_turn(products: &[Product<'_>], batch: usize) -> anyhow::Result<Duration> {
    let buffer = |side: usize| {
        let longest = products.iter().map(|product| product.shape()[side]).max().unwrap_or(0);
        Buffer::zeroed(size_of::<f32>() * batch * longest)
    };
    let mut y = buffer(0)?;
    let mut x = buffer(1)?;
    let y: &mut [f32] = bytemuck::cast_slice_mut(&mut y);
    let x: &mut [f32] = bytemuck::cast_slice_mut(&mut x);
    x.iter_mut().enumerate().for_each(|(i, x)| *x = (i as f32).sin());

    let start = Instant::now();
    let mut rounds = Vec::new();
    while rounds.len() < LEAST_ROUNDS || start.elapsed() < LEAST_TIME {
        let round = Instant::now();
        for product in products {
            let [rows, cols] = product.shape();
            product.apply(&x[..batch * cols], &mut y[..batch * rows])?;
        }
        rounds.push(round.elapsed());
    }
    rounds.sort();
    Ok(rounds[rounds.len() / 2])
}

impl Bench {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let store = self.reading.open(&self.file)?;
        let batch = usize::from(self.batch);
        let is_matrix = |entry: &&Entry| entry.shape().len() >= 2 && entry.shape().count() > 0;
        let (matrices, skipped): (Vec<&Entry>, Vec<&Entry>) =
            store.entries().iter().filter(is_matrix).partition(|entry| Product::of(entry).is_ok());
        anyhow::ensure!(!matrices.is_empty(), "{}: it holds no float matrix", self.file.display());
        if let Some(first) = skipped.first() {
            note(&format!(
                "skipped {} that no kernel takes, such as {:?} in {}",
                counted(skipped.len(), "matrix"),
                first.name(),
                first.dtype()
            ));
        }
        let product =
            |entry| Product::of(entry).map(|product| product.precision(self.precision.chosen));
        let products = matrices.iter().copied().map(product).collect::<Result<Vec<_>, _>>()?;
        let weights: usize = matrices.iter().copied().map(stored_weights).sum();
        let bytes: usize = matrices.iter().map(|entry| entry.stored_bytes()).sum();
        let seconds = with_ready_threads(|| time_in_turn(&products, batch))?.as_secs_f64();

        let target = Target::default();
        let threads = rayon::current_num_threads();
        let rate = weights as f64 / seconds;
        let flops = 2.0 * rate * batch as f64;
        let bytes_per_second = bytes as f64 / seconds;
        let text = format!(
            "{} on {target}, batch {batch}, threads {threads}: {:.3} ms per round\n{:.2} G weights/s, {:.1} GB/s, {:.1} GFLOP/s\n",
            counted(products.len(), "matrix"),
            seconds * 1e3,
            rate / 1e9,
            bytes_per_second / 1e9,
            flops / 1e9,
        );
        let json = json!({
            "target": target.name(),
            "threads": threads,
            "batch": batch,
            "precision": self.precision.chosen.name(),
            "matrices": products.len(),
            "weights": weights,
            "seconds": seconds,
            "weights_per_second": rate,
            "bytes_per_second": bytes_per_second,
            "flops_per_second": flops,
        });
        Report::new(text, &json)
    }
}
