//! Races packmat, ggml and ik_llama.cpp on each of the common types of GGUF files.

use anyhow::Result;
use serde::Deserialize;

use crate::markdown;
use crate::peers::{Cpu, Peers, SHAPES, measurements, thread_variables};
use crate::race_table::Product;

/// A shared machine can be slow for longer than one type's race takes, so all are run several times.
const ROUNDS: usize = 3;
const BATCHES: [usize; 4] = [1, 4, 8, 256];
const TYPES: [&str; 18] = [
    "q8_0", "q6_k", "q5_k", "q5_0", "q4_k", "q4_0", "iq4_nl", "iq4_xs", "mxfp4", "q3_k", "q2_k",
    "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s",
];

#[derive(clap::Args)]
pub(crate) struct BenchGguf {
    /// The types to race on
    #[arg(default_values = TYPES)]
    types: Vec<String>,
    /// The instructions that all contenders may use
    #[arg(long, value_enum, default_value_t = Cpu::Native)]
    cpu: Cpu,
    /// The number of threads
    #[arg(long, value_name = "N", default_value_t = 1)]
    threads: usize,
    /// Race on this shape alone
    #[arg(long, num_args = 2, value_names = ["ROWS", "COLUMNS"])]
    shape: Vec<usize>,
}

impl BenchGguf {
    pub(crate) fn run(self) -> Result<()> {
        let peers = Peers::build(self.cpu)?;
        let mut rows = Vec::new();
        for shape in self.shape.try_into().map_or(SHAPES.to_vec(), |shape| vec![shape]) {
            rows.extend(self.types.iter().map(|name| (shape, name, Vec::new())));
        }
        for round in 1..=ROUNDS {
            eprintln!("round {round} of {ROUNDS}");
            for ([rows, cols], name, results) in &mut rows {
                let mut race = peers.command(&format!("blocks {name} {rows} {cols}"));
                for line in measurements(race.envs(thread_variables(self.threads)))? {
                    results.push(Product::deserialize(&line["product"])?);
                }
            }
        }
        let titles = ["Shape", "Type", "packmat", "Against ggml's best", "Against ik_llama.cpp"];
        print!("{}", markdown::header(&titles));
        for ([rows, cols], name, results) in rows.iter().filter(|(.., results)| !results.is_empty())
        {
            println!("| {rows}×{cols} | {name} | {} |", cells(results).join(" | "));
        }
        Ok(())
    }
}

/// Each has a figure for every batch.
fn cells(results: &[Product]) -> [String; 3] {
    let best = |library: &str, batch: usize| {
        let own =
            results.iter().filter(|result| result.library == library && result.batch == batch);
        own.map(Product::speed).fold(f64::NAN, f64::max)
    };
    let against = |library: &str| {
        BATCHES.map(|batch| format!("{:.2}", best("packmat", batch) / best(library, batch)))
    };
    let ours = BATCHES.map(|batch| format!("{:.1}", best("packmat", batch)));
    [ours, against("ggml"), against("ik_llama.cpp")].map(|figures| figures.join(", "))
}
