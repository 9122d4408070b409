//! Packs a model, maps it, and multiplies with it: `demo MODEL OUT.sbs`.

use std::time::Instant;

use anyhow::{Context, ensure};
use packmat_kernels::{Product, Target, with_ready_threads};
use packmat_tensor::{AtomicFile, Distortion, Entry, PackOptions, Store, pack};

fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args_os().skip(1);
    let (source, packed) =
        arguments.next().zip(arguments.next()).context("usage: demo MODEL OUT.sbs")?;
    let target = Target::from_env()?;

    let model = packmat_formats::open(source, &Default::default())?;
    let mut file = AtomicFile::create(&packed)?;
    let report = pack(&model, &mut file, &PackOptions::default(), &())?;
    file.commit()?;
    let before: usize = model.entries().iter().map(Entry::stored_bytes).sum();
    let lost = report
        .tensors
        .iter()
        .filter_map(|tensor| tensor.distortion)
        .fold(Distortion::default(), Distortion::merge);
    println!(
        "size    {} MB, packed as i8 into {} MB at {:.1} dB",
        before / 1_000_000,
        report.file_bytes / 1_000_000,
        lost.snr_db()
    );

    let store = Store::open(&packed)?;
    let matrices: Vec<&Entry> = store
        .entries()
        .iter()
        .filter(|entry| entry.shape().len() == 2 && entry.dtype().codec().is_some())
        .collect();
    let products = matrices.iter().copied().map(Product::of).collect::<Result<Vec<_>, _>>()?;
    let longest =
        products.iter().flat_map(Product::shape).max().context("the model has no matrix")?;
    let x = (0..longest).map(|i| (i as f32).sin()).collect::<Vec<_>>();
    let mut y = vec![0.0; longest];
    let mut best = f64::MAX;
    with_ready_threads(|| {
        for _ in 0..20 {
            let start = Instant::now();
            for product in &products {
                let [rows, cols] = product.shape();
                product.apply(&x[..cols], &mut y[..rows])?;
            }
            best = best.min(start.elapsed().as_secs_f64());
        }
        anyhow::Ok(())
    })?;

    // `y` still holds the last product.
    let last = matrices[matrices.len() - 1];
    let mut noise = 0.0;
    let mut signal = f64::MIN_POSITIVE;
    for (row, &got) in last.to_f32()?.chunks(last.shape()[1].max(1)).zip(&y) {
        let exact: f64 =
            row.iter().zip(&x).map(|(&weight, &x)| f64::from(weight) * f64::from(x)).sum();
        (noise, signal) = (noise + (f64::from(got) - exact).powi(2), signal + exact * exact);
    }
    let error = (noise / signal).sqrt();
    let weights = matrices.iter().map(|entry| entry.shape().count()).sum::<usize>();
    println!("error   {error:.1e} against f64, on {:?}", last.name());
    println!("target  {target}, {} threads", rayon::current_num_threads());
    println!(
        "speed   {:.1} G weights/s: all {} matrices in {:.2} ms",
        weights as f64 / best / 1e9,
        matrices.len(),
        best * 1e3
    );
    ensure!(error <= 1e-6, "the product is wrong");
    Ok(())
}
