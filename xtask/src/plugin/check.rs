//! Shows with llama.cpp's own programs that the plug-in computes what ggml does.

use std::fs;
use std::path::{Path, PathBuf, absolute};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::build::{Effort, LlamaCpp, Options};
use super::server;
use crate::model;
use crate::shell::{Printed, Run, build_release, command, root};

/// What llama.cpp logs, when asked to be verbose, once the plug-in has taken part of a graph.
pub(super) const AT_WORK: &str = "packmat: it computes";
const DIVERGENCE: &str = "Mean    KLD:";
const PROGRAMS: [&str; 5] =
    ["test-backend-ops", "test-llama-archs", "llama-results", "llama-perplexity", "llama-quantize"];
/// A state-space model, and two mixtures of experts.
const FEW_ARCHITECTURES: &str = "mamba|qwen3moe|gpt-oss";
/// The products with fewer than 100 rows of weights, and attention with short heads and either fewer than 200 tokens or
/// large scores.
const SMALL_CASES: &str = r",m=\d\d?,|hsk=(40|64|65),.*,(kv=1?\d\d,|q_range=20)";

#[derive(clap::Args)]
pub(crate) struct CheckPlugin {
    /// llama.cpp's source tree [default: that of the races, downloaded once]
    tree: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    /// Leave out the server, the large products and most architectures, and barely optimise llama.cpp
    #[arg(long)]
    short: bool,
    /// The programs of another llama.cpp, beside which the plug-in must stay off
    #[arg(long, value_name = "DIR")]
    stranger: Option<PathBuf>,
}

struct Check {
    llama_cpp: LlamaCpp,
    folder: tempfile::TempDir,
    is_short: bool,
}

impl CheckPlugin {
    pub(crate) fn run(self) -> Result<()> {
        let effort = if self.short { Effort::Quick } else { Effort::Optimised };
        let llama_cpp = LlamaCpp::for_chores(self.tree, self.options, effort, &PROGRAMS)?;
        let check = Check { llama_cpp, folder: tempfile::tempdir()?, is_short: self.short };
        check.operations()?;
        check.architectures()?;
        let exact = check.smollm2()?;
        // Q8_0 shows small errors. Q4_0 is one that llama.cpp would repack.
        let [fine, quantized] = [check.quantize(&exact, "Q8_0")?, check.quantize(&exact, "Q4_0")?];
        check.divergences(&exact, [&fine, &quantized])?;
        if let Some(programs) = self.stranger {
            check.stranger(&absolute(programs)?, &quantized)?;
        }
        if !self.short {
            check.llama_cpp.build(&["llama-server"])?;
            for model in [exact, quantized] {
                server::check(&check.llama_cpp, &model, check.folder.path())?;
            }
        }
        Ok(())
    }
}

impl Check {
    fn operations(&self) -> Result<()> {
        let mut test = self.llama_cpp.alone("test-backend-ops", "-b packmat");
        if self.is_short {
            test.args(["-o", "MUL_MAT,MUL_MAT_ID,FLASH_ATTN_EXT", "-p", SMALL_CASES]);
        }
        let log = log_of(test.env("GGML_BACKEND_PATH", self.llama_cpp.plugin()))?;
        for operation in ["MUL_MAT(", "MUL_MAT_ID(", "FLASH_ATTN_EXT("] {
            let passed = log.lines().filter(|line| line.contains(operation) && line.contains("OK"));
            let count = passed.count();
            ensure!(count > 0, "test-backend-ops ran no {operation}…)");
            println!("test-backend-ops passes {count} cases of {operation}…)");
        }
        Ok(())
    }

    /// llama.cpp makes a tiny model in f32 of each, and demands that the logits have a relative squared error
    /// below 1e-6.
    fn architectures(&self) -> Result<()> {
        let models = self.folder.path().join("architectures");
        fs::create_dir(&models)?;
        let mut make = self.llama_cpp.alone("test-llama-archs", "--seed 1 --out");
        make.arg(&models);
        if self.is_short {
            make.args(["--arch", FEW_ARCHITECTURES]);
        }
        log_of(&mut make)?;
        let results = self.folder.path().join("results.gguf");
        let on = |model: &Path, mut program: Command| {
            // An f16 cache would turn the last bit of a sum into one of its own.
            program.args("--ctx-size 256 --cache-type-k f32 --cache-type-v f32".split(' '));
            program.args(["--prompt", "The quick brown fox jumps over the lazy dog."]);
            program.arg("--output").arg(&results).arg("--model").arg(model);
            program
        };
        let [mut same, mut skipped] = [0, 0];
        for model in models.read_dir()? {
            let model = model?.path();
            if log_of(&mut on(&model, self.llama_cpp.alone("llama-results", ""))).is_err() {
                skipped += 1;
                continue;
            }
            let compare = self.llama_cpp.with_plugin("llama-results", "--check --verbose");
            log_with(AT_WORK, &mut on(&model, compare))?;
            same += 1;
        }
        ensure!(same > skipped, "llama.cpp alone runs only {same} of its tiny models");
        println!(
            "{same} tiny models give the same logits; llama.cpp alone fails on {skipped} more"
        );
        Ok(())
    }

    fn smollm2(&self) -> Result<PathBuf> {
        let exact = self.folder.path().join("F32.gguf");
        command(build_release()?.join("packmat"), "pack --codec f32 -o")
            .args([&exact, &model::download(model::DEMO)?])
            .read()?;
        Ok(exact)
    }

    fn quantize(&self, exact: &Path, kind: &str) -> Result<PathBuf> {
        let quantized = exact.with_file_name(format!("{kind}.gguf"));
        log_of(self.llama_cpp.alone("llama-quantize", "").args([exact, &quantized]).arg(kind))?;
        Ok(quantized)
    }

    fn divergences(&self, exact: &Path, models: [&Path; 2]) -> Result<()> {
        /// On so short a text, any rounding of the inputs can move the figure by so much, up or down.
        const CHANCE: f64 = 1.05;
        let arguments = format!("--ctx-size 256 --chunks {}", if self.is_short { 2 } else { 8 });
        let logits = self.folder.path().join("logits");
        let on = |model: &Path, mut program: Command| {
            program.arg("--file").arg(root().join("LICENSE"));
            program.arg("--kl-divergence-base").arg(&logits).arg("--model").arg(model);
            program
        };
        log_of(&mut on(exact, self.llama_cpp.alone("llama-perplexity", &arguments)))?;
        let arguments = format!("{arguments} --kl-divergence --verbose");
        for model in models {
            let measure = |program| log_with(DIVERGENCE, &mut on(model, program));
            let alone = measure(self.llama_cpp.alone("llama-perplexity", &arguments))?;
            let ours = measure(self.llama_cpp.with_plugin("llama-perplexity", &arguments))?;
            ensure!(ours.contains(AT_WORK), "the plug-in took nothing");
            ensure!(!ours.contains("CPU_REPACK model buffer"), "llama.cpp repacked weights");
            let [alone, ours] = [mean_divergence(&alone)?, mean_divergence(&ours)?];
            let name = model.file_stem().unwrap_or_default().display();
            println!("in {name}, the KL divergence is {ours} with the plug-in and {alone} without");
            ensure!(ours <= CHANCE * alone, "the plug-in harms the model");
        }
        Ok(())
    }

    fn stranger(&self, programs: &Path, model: &Path) -> Result<()> {
        for variable in ["GGML_BACKEND_PATH", "LD_PRELOAD"] {
            let mut bench = command(programs.join("llama-bench"), "-p 0 -n 1 -r 1 --no-warmup -m");
            let log = log_of(bench.arg(model).env(variable, self.llama_cpp.plugin()))?;
            let said = Vec::from_iter(log.lines().filter(|line| line.starts_with("packmat:")));
            ensure!(said.len() == 1 && said[0].contains("is off"), "with {variable}: {said:?}");
            println!("another llama.cpp runs on after \"{}\"", said[0]);
        }
        Ok(())
    }
}

fn mean_divergence(log: &str) -> Result<f64> {
    let (_, rest) = log.split_once(DIVERGENCE).context("llama-perplexity gave no divergence")?;
    Ok(rest.split_whitespace().next().unwrap_or_default().parse()?)
}

/// The log of a run that has `expected`. llama.cpp exits without waiting for the thread that writes its log,
/// so on a busy machine the end of that can be lost, and the program is run again.
fn log_with(expected: &str, command: &mut Command) -> Result<String> {
    const TRIES: usize = 4;
    for _ in 0..TRIES {
        let log = log_of(command)?;
        if log.contains(expected) {
            return Ok(log);
        }
    }
    bail!("{command:?} never logged {expected:?}")
}

/// All that the program writes, since llama.cpp logs to both streams.
fn log_of(command: &mut Command) -> Result<String> {
    command.quietly().map(|Printed { output, log }| log + &output)
}
