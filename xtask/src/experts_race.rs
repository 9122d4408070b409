//! Races packmat, ggml and ik_llama.cpp on the experts of one layer.

use anyhow::Result;
use serde::Deserialize;

use crate::markdown;
use crate::peers::{Cpu, Peers, measurements, thread_variables};

#[derive(clap::Args)]
pub(crate) struct BenchExperts {
    /// The types to race on
    #[arg(default_values = ["q4_k", "q8_0"])]
    types: Vec<String>,
    /// The instructions that all contenders may use
    #[arg(long, value_enum, default_value_t = Cpu::Native)]
    cpu: Cpu,
    /// The numbers of threads to race on
    #[arg(long, value_name = "N", value_delimiter = ',', default_values_t = [1, 2])]
    threads: Vec<usize>,
}

/// A line of `peers experts`.
#[derive(Deserialize)]
struct Measurement {
    tokens: usize,
    library: String,
    /// Tokens per second.
    speed: f64,
}

impl BenchExperts {
    pub(crate) fn run(self) -> Result<()> {
        let peers = Peers::build(self.cpu)?;
        println!(
            "Each cell has packmat's tokens per second, and their ratios to ggml's best and to ik_llama.cpp's.\n"
        );
        print!("{}", markdown::header(&["Type", "Threads", "1 token", "8 tokens", "512 tokens"]));
        for name in &self.types {
            for &threads in &self.threads {
                let mut race = peers.command(&format!("experts {name}"));
                let lines = measurements(race.envs(thread_variables(threads)))?;
                let results =
                    lines.iter().map(Measurement::deserialize).collect::<Result<Vec<_>, _>>()?;
                let cells = results.chunk_by(|a, b| a.tokens == b.tokens).map(cell);
                println!("| {name} | {threads} | {} |", Vec::from_iter(cells).join(" | "));
            }
        }
        Ok(())
    }
}

fn cell(results: &[Measurement]) -> String {
    let [ours, ggml, ik] = ["packmat", "ggml", "ik_llama.cpp"].map(|library| {
        let own = results.iter().filter(|result| result.library == library);
        own.map(|result| result.speed).fold(f64::NAN, f64::max)
    });
    format!("{ours:.0}: {:.2}, {:.2}", ours / ggml, ours / ik)
}
