//! Races a whole model against llama.cpp and ik_llama.cpp.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::markdown;
use crate::model::ModelFlag;
use crate::peers::{Cpu, Peers, measurements, thread_variables};
use crate::shell::{Run, build_release, command};

const EXACT: &str = "exact.sbs";
const PEERS: [&str; 2] = ["llama.cpp", "ik_llama.cpp"];

#[derive(clap::Args)]
pub(crate) struct BenchModel {
    #[command(flatten)]
    model: ModelFlag,
    /// The text to measure the KL divergence on
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// A GGUF file of the same model, to race on in place of Q4_0
    #[arg(long, value_name = "FILE")]
    gguf: Option<PathBuf>,
    /// The numbers of threads to race on
    #[arg(long, value_name = "N", value_delimiter = ',', default_values_t = [1, 2])]
    threads: Vec<usize>,
}

/// A line of `peers models`, in tokens per second.
#[derive(Deserialize)]
struct Speeds {
    file: String,
    library: String,
    prompt: f64,
    generation: f64,
}

impl BenchModel {
    pub(crate) fn run(self) -> Result<()> {
        let text = std::path::absolute(&self.text)?;
        let programs = build_release()?;
        let peers = Peers::build(Cpu::Native)?;
        let folder = tempfile::tempdir()?;
        let in_folder = |mut command: Command| {
            command.current_dir(&folder);
            command
        };
        let tool = |name: &str, arguments: &str| in_folder(command(programs.join(name), arguments));
        tool("packmat", &format!("pack --codec keep -o {EXACT}"))
            .arg(self.model.folder()?)
            .read()?;
        tool("packmat-llm", &format!("calibrate {EXACT} --samples 16 -o stats.safetensors"))
            .read()?;
        tool(
            "packmat",
            &format!("pack {EXACT} --codec tcq4 --calibration stats.safetensors -o tcq4.sbs"),
        )
        .read()?;
        in_folder(peers.command(&format!("quantize {EXACT}"))).read()?;

        let narrow = match &self.gguf {
            Some(path) => {
                let name =
                    path.file_name().and_then(OsStr::to_str).context("--gguf names no file")?;
                std::fs::copy(path, folder.path().join(name))?;
                name
            }
            None => "Q4_0.gguf",
        };
        // Each file that packmat runs, and the one that the peers run beside it.
        let pairs = [["Q8_0.gguf", "Q8_0.gguf"], [narrow, narrow], ["tcq4.sbs", narrow]];
        let files = pairs.map(|[ours, _]| ours);
        let mut divergences = Vec::new();
        for file in files {
            let arguments =
                format!("eval --precision int8 --cache f16 --baseline {EXACT} --json --text");
            let report = tool("packmat-llm", &arguments).arg(&text).arg(file).read_json()?;
            divergences.push(f64::deserialize(&report["kl"])?);
        }

        let files_and_us = ["Threads", "packmat's file", "KL", "Peers' file", "packmat"];
        print!("{}", markdown::header(&[&files_and_us[..], &PEERS, &["Ratio"]].concat()));
        for threads in self.threads {
            let mut race = in_folder(peers.command("models"));
            let lines = measurements(race.args(files).envs(thread_variables(threads)))?;
            let results = lines.iter().map(Speeds::deserialize).collect::<Result<Vec<_>, _>>()?;
            for (pair @ [ours, theirs], kl) in pairs.into_iter().zip(&divergences) {
                println!("| {threads} | {ours} | {kl:.4} | {theirs} | {} |", cells(&results, pair));
            }
        }
        Ok(())
    }
}

/// Each has the figure for the prompt, and that for generation.
fn cells(results: &[Speeds], [our_file, their_file]: [&str; 2]) -> String {
    let best = |library: &str, file: &str| {
        let own = results.iter().filter(|result| result.library == library && result.file == file);
        own.fold([f64::NAN; 2], |[prompt, generation], result| {
            [prompt.max(result.prompt), generation.max(result.generation)]
        })
    };
    let ours = best("packmat", our_file);
    let [llama, ik] = PEERS.map(|library| best(library, their_file));
    let [prompt, generation] = [0, 1].map(|task| ours[task] / llama[task].max(ik[task]));
    let speeds =
        [ours, llama, ik].map(|[prompt, generation]| format!("{prompt:.0}, {generation:.0}"));
    format!("{} | {prompt:.2}, {generation:.2}", speeds.join(" | "))
}
