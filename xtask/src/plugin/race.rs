//! Races llama.cpp with the plug-in against itself alone, and against ik_llama.cpp.

use std::path::{Path, PathBuf, absolute};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::build::{Effort, LlamaCpp, Options};
use crate::markdown;
use crate::peers::{Cpu, Peers, json_lines, measurements, thread_variables};
use crate::shell::{Printed, Run};

const CASES: [&str; 4] = ["Prompt of 512", "Generation", "4 sequences", "8 sequences"];

/// Tokens per second, in each of the cases.
type Speeds = [f64; CASES.len()];

#[derive(clap::Args)]
pub(crate) struct BenchPlugin {
    /// The GGUF files to race on
    #[arg(required = true)]
    models: Vec<PathBuf>,
    /// llama.cpp's source tree [default: that of the other races, downloaded once]
    #[arg(long, value_name = "DIR")]
    tree: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    /// The numbers of threads to race on
    #[arg(long, value_name = "N", value_delimiter = ',', default_values_t = [1, 2])]
    threads: Vec<usize>,
    /// How often each contender takes its turn
    #[arg(long, value_name = "N", default_value_t = 2)]
    rounds: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Weights {
    /// As llama.cpp has them by default.
    Repacked,
    Mapped,
    WithPlugin,
}

#[derive(Default)]
struct Results {
    by_default: Speeds,
    alone: Speeds,
    with_plugin: Speeds,
    ik: Speeds,
}

struct Heat<'a> {
    llama_cpp: &'a LlamaCpp,
    peers: &'a Peers,
    model: &'a Path,
    threads: usize,
}

impl BenchPlugin {
    pub(crate) fn run(self) -> Result<()> {
        let programs = ["llama-bench", "llama-batched-bench"];
        let llama_cpp =
            LlamaCpp::for_chores(self.tree, self.options, Effort::Optimised, &programs)?;
        let peers = Peers::build(Cpu::Native)?;
        println!(
            "Each cell has tokens per second with the plug-in, and their ratios to llama.cpp's defaults, to its best, and to ik_llama.cpp's best.\n"
        );
        print!("{}", markdown::header(&[&["Model", "Threads"][..], &CASES].concat()));
        for model in &self.models {
            for &threads in &self.threads {
                let heat = Heat {
                    llama_cpp: &llama_cpp,
                    peers: &peers,
                    model: &absolute(model)?,
                    threads,
                };
                let mut results = Results::default();
                (0..self.rounds).try_for_each(|_| heat.take_turns(&mut results))?;
                let cells = (0..CASES.len()).map(|case| {
                    let ours = results.with_plugin[case];
                    let [by_default, alone, ik] = [results.by_default, results.alone, results.ik]
                        .map(|speeds| ours / speeds[case]);
                    format!("{ours:.1}: {by_default:.2}, {alone:.2}, {ik:.2}")
                });
                let name = model.file_stem().unwrap_or_default().display().to_string();
                let row = Vec::from_iter([name, threads.to_string()].into_iter().chain(cells));
                print!("{}", markdown::row(&row));
            }
        }
        Ok(())
    }
}

impl Heat<'_> {
    fn take_turns(&self, results: &mut Results) -> Result<()> {
        for flash_attention in ["auto", "off"] {
            for weights in [Weights::Repacked, Weights::WithPlugin, Weights::Mapped] {
                let speeds = self.of_llama_cpp(weights, flash_attention)?;
                let is_ours = weights == Weights::WithPlugin;
                keep_best(
                    if is_ours { &mut results.with_plugin } else { &mut results.alone },
                    speeds,
                );
                if (weights, flash_attention) == (Weights::Repacked, "auto") {
                    keep_best(&mut results.by_default, speeds);
                }
            }
        }
        let mut ik = self.peers.command("ik-model");
        for line in measurements(ik.arg(self.model).envs(thread_variables(self.threads)))? {
            keep_best(&mut results.ik, Speeds::deserialize(&line["speeds"])?);
        }
        Ok(())
    }

    fn of_llama_cpp(&self, weights: Weights, flash_attention: &str) -> Result<Speeds> {
        let is_mapped = weights == Weights::Mapped;
        let single =
            format!("-p 512 -n 32 -r 1 --no-warmup -o jsonl --repack {}", u8::from(!is_mapped));
        let several = format!(
            "-c 512 -npp 1 -ntg 16 -npl 4,8 --output-format jsonl {}",
            if is_mapped { "--no-repack" } else { "" }
        );
        let mut speeds = Vec::new();
        for (program, arguments, key) in
            [("llama-bench", single, "avg_ts"), ("llama-batched-bench", several, "speed_tg")]
        {
            let arguments = format!("{arguments} -t {} -fa {flash_attention} -m", self.threads);
            let mut program = match weights {
                Weights::WithPlugin => self.llama_cpp.with_plugin(program, &arguments),
                Weights::Repacked | Weights::Mapped => self.llama_cpp.alone(program, &arguments),
            };
            speeds.extend(figures(program.arg(self.model), &[key])?);
        }
        speeds.try_into().ok().context("llama.cpp did not time every case")
    }
}

/// Those under `keys` in each line that it prints.
pub(super) fn figures(program: &mut Command, keys: &[&str]) -> Result<Vec<f64>> {
    let Printed { output, log } = program.quietly()?;
    ensure!(!log.contains("plug-in is off"), "{program:?} failed:\n{log}");
    let lines = json_lines(&output)?;
    let values = lines.iter().flat_map(|line| keys.iter().map(move |key| &line[key]));
    values.map(|value| Ok(f64::deserialize(value)?)).collect()
}

pub(super) fn keep_best<const N: usize>(best: &mut [f64; N], speeds: [f64; N]) {
    best.iter_mut().zip(speeds).for_each(|(best, speed)| *best = best.max(speed));
}
