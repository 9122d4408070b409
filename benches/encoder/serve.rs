//! packmat's side of `race.py`. For each line of token ids that it reads, it prints their embeddings
//! and the seconds that those took.

#[path = "../../crates/llm/examples/embed/encoder.rs"]
mod encoder;

use std::time::Instant;

use anyhow::{Context, Result};
use packmat_kernels::tensor::Store;
use packmat_kernels::{Precision, on_this_thread};
use serde_json::json;

fn main() -> Result<()> {
    let store = Store::open(std::env::args().nth(1).context("give a packed model")?)?;
    let mut encoder = encoder::Encoder::load(&store, Precision::Int8)?;
    for line in std::io::stdin().lines() {
        let sentences: Vec<Vec<u32>> = serde_json::from_str(&line?)?;
        let sentences = Vec::from_iter(sentences.iter().map(Vec::as_slice));
        let start = Instant::now();
        let embeddings = on_this_thread(|| encoder.embed(&sentences))?;
        let seconds = start.elapsed().as_secs_f64();
        println!("{}", json!({ "seconds": seconds, "embeddings": embeddings }));
    }
    Ok(())
}
