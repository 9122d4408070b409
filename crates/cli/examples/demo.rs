//! Maps a packed model, and multiplies with it: `demo MODEL.sbs`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use packmat_kernels::{Precision, Product, Target, with_ready_threads};
use packmat_tensor::{Entry, Store};

const ROUNDS: usize = 20;
/// What [`Precision::Int8`] keeps the relative error below.
const MOST_ERROR: f64 = 2e-2;

fn main() -> Result<()> {
    let target = Target::from_env()?;
    let store = Store::open(std::env::args_os().nth(1).context("usage: demo MODEL.sbs")?)?;
    let is_matrix = |entry: &&Entry| entry.shape().len() == 2 && entry.dtype().is_compressed();
    let matrices = Vec::from_iter(store.entries().iter().filter(is_matrix));
    let last = matrices.last().context("the model has no matrix")?;
    let error = error_against_f64(last)?;
    println!("error   {error:.1e} against f64, on {:?} in {}", last.name(), last.dtype());
    ensure!(error <= MOST_ERROR, "the product is wrong");

    let seconds = with_ready_threads(|| best_time(&matrices))?.as_secs_f64();
    let weights: usize = matrices.iter().map(|entry| entry.shape().count()).sum();
    println!("target  {target}, threads: {}", rayon::current_num_threads());
    println!(
        "speed   {:.1} G weights/s: all matrices in {:.2} ms",
        weights as f64 / seconds / 1e9,
        seconds * 1e3
    );
    Ok(())
}

fn product(weights: &Entry) -> Result<Product<'_>> {
    Ok(Product::of(weights)?.precision(Precision::Int8))
}

fn input(len: usize) -> Vec<f32> {
    (0..len).map(|i| (i as f32).sin()).collect()
}

/// The relative RMS error of one product, against plain loops on the decoded weights.
fn error_against_f64(weights: &Entry) -> Result<f64> {
    let [rows, cols] = weights.shape().rows_and_cols();
    let x = input(cols);
    let mut y = vec![0.0; rows];
    product(weights)?.apply(&x, &mut y)?;

    let mut noise = 0.0;
    let mut signal = f64::MIN_POSITIVE;
    for (row, &found) in weights.to_f32()?.chunks(cols.max(1)).zip(&y) {
        let exact: f64 = row.iter().zip(&x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
        noise += (f64::from(found) - exact).powi(2);
        signal += exact * exact;
    }
    Ok((noise / signal).sqrt())
}

/// What it takes to multiply one input with every matrix in turn, as a token does.
fn best_time(matrices: &[&Entry]) -> Result<Duration> {
    let products = matrices.iter().copied().map(product).collect::<Result<Vec<_>>>()?;
    let longest = products.iter().flat_map(Product::shape).max().unwrap_or(0);
    let x = input(longest);
    let mut y = vec![0.0; longest];
    let mut best = Duration::MAX;
    for _ in 0..ROUNDS {
        let start = Instant::now();
        for product in &products {
            let [rows, cols] = product.shape();
            product.apply(&x[..cols], &mut y[..rows])?;
        }
        best = best.min(start.elapsed());
    }
    Ok(best)
}
