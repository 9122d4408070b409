//! Races a long prompt and the generation after it: `packmat-llm` against the peers, and llama.cpp with the plug-in
//! against itself alone.

use std::path::{Path, PathBuf, absolute};
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::build::{Effort, LlamaCpp, Options};
use super::race::{figures, keep_best};
use crate::markdown;
use crate::peers::{Cpu, Peers, measurements, python, thread_variables};
use crate::python::Environment;
use crate::shell::Run;

/// The first are llama.cpp's defaults. A cache in `q8_0` needs flash attention.
const SETTINGS: [&str; 4] = ["", "--no-repack", "-fa off", "-fa on -ctk q8_0 -ctv q8_0"];
const GENERATED_TOKENS: usize = 32;

/// Tokens per second, of the prompt and of generation.
type Speeds = [f64; 2];

#[derive(clap::Args)]
pub(crate) struct BenchContext {
    /// The GGUF files to race on
    #[arg(required = true)]
    models: Vec<PathBuf>,
    /// The length of the prompt
    #[arg(long, value_name = "N", default_value_t = 4096)]
    tokens: usize,
    #[command(flatten)]
    options: Options,
    /// The numbers of threads to race on
    #[arg(long, value_name = "N", value_delimiter = ',', default_values_t = [1, 2])]
    threads: Vec<usize>,
}

struct Heat<'a> {
    llama_cpp: &'a LlamaCpp,
    peers: &'a Peers,
    python: &'a Environment,
    model: &'a Path,
    tokens: usize,
    threads: usize,
}

impl BenchContext {
    pub(crate) fn run(self) -> Result<()> {
        let llama_cpp =
            &LlamaCpp::for_chores(None, self.options, Effort::Optimised, &["llama-batched-bench"])?;
        let peers = &Peers::build(Cpu::Native)?;
        let python = &python()?;
        python.pip("install --only-binary :all: mistralrs").run()?;
        let contenders = [
            "llama.cpp",
            "ik_llama.cpp",
            "mistral.rs",
            "`packmat-llm`",
            "Against the fastest peer",
            "The plug-in",
            "Against llama.cpp",
        ];
        print!("{}", markdown::header(&[&["Model", "Threads"][..], &contenders].concat()));
        for model in &self.models {
            for &threads in &self.threads {
                let heat = Heat {
                    llama_cpp,
                    peers,
                    python,
                    model: &absolute(model)?,
                    tokens: self.tokens,
                    threads,
                };
                let name = model.file_stem().unwrap_or_default().display();
                println!("| {name} | {threads} | {} |", heat.cells()?.join(" | "));
            }
        }
        Ok(())
    }
}

impl Heat<'_> {
    /// The plug-in has llama.cpp's default settings, and every other contender its best.
    fn cells(&self) -> Result<[String; 7]> {
        let [mut alone, mut with_plugin, mut ik, mut ours] = [[0.0; 2]; 4];
        for (turn, settings) in SETTINGS.into_iter().enumerate() {
            match self.time(self.llama_cpp.alone("llama-batched-bench", settings)) {
                Ok(speeds) => keep_best(&mut alone, speeds),
                // It aborts with a quantized cache on some models.
                Err(_) if turn > 0 => {
                    eprintln!("llama.cpp fails with {settings}, and races without")
                }
                Err(error) => return Err(error),
            }
            if turn.is_multiple_of(2) {
                keep_best(
                    &mut with_plugin,
                    self.time(self.llama_cpp.with_plugin("llama-batched-bench", ""))?,
                );
            }
        }
        let mut race = self.peers.command(&format!("context {} {GENERATED_TOKENS}", self.tokens));
        for line in measurements(race.arg(self.model).envs(thread_variables(self.threads)))? {
            let best = if line["library"] == "packmat" { &mut ours } else { &mut ik };
            keep_best(best, Speeds::deserialize(&line["speeds"])?);
        }
        let mistral_rs = self.time_mistral_rs().inspect_err(|error| eprintln!("{error:#}")).ok();
        let mut fastest_peer = alone;
        keep_best(&mut fastest_peer, ik);
        keep_best(&mut fastest_peer, mistral_rs.unwrap_or_default());
        let speeds = |[prompt, generation]: Speeds| format!("{prompt:.0}, {generation:.1}");
        let ratios = |own: Speeds, other: Speeds| {
            format!("{:.2}, {:.2}", own[0] / other[0], own[1] / other[1])
        };
        Ok([
            speeds(alone),
            speeds(ik),
            mistral_rs.map_or("fails".into(), speeds),
            speeds(ours),
            ratios(ours, fastest_peer),
            speeds(with_plugin),
            ratios(with_plugin, alone),
        ])
    }

    fn time_mistral_rs(&self) -> Result<Speeds> {
        let script = "benches/peers/runtimes/mistral_rs_context.py";
        let mut race = self.python.python(&format!("{script} {} {GENERATED_TOKENS}", self.tokens));
        race.arg(self.model).envs(thread_variables(self.threads)).env("HF_HUB_OFFLINE", "1");
        let line = measurements(&mut race)?.pop().context("mistral.rs did not time the case")?;
        Ok(Speeds::deserialize(&line["speeds"])?)
    }

    fn time(&self, mut program: Command) -> Result<Speeds> {
        let Self { tokens, threads, .. } = self;
        let context = tokens + GENERATED_TOKENS;
        let case = format!(
            "-c {context} -npp {tokens} -ntg {GENERATED_TOKENS} -npl 1 -t {threads} --output-format jsonl -m"
        );
        let speeds =
            figures(program.args(case.split(' ')).arg(self.model), &["speed_pp", "speed_tg"])?;
        speeds.try_into().ok().context("llama.cpp did not time the case")
    }
}
