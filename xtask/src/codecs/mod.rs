//! What each codec costs a real model, beside the peers' best types.

mod gguf;
mod report;
mod variants;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use self::report::{Family, Row};
use self::variants::{BASELINE, STATISTICS, VARIANTS, Variant};
use crate::model::ModelFlag;
use crate::peers::{self, Cpu, Peers};
use crate::shell::{Run, build_release, command};

/// Contenders take turns, so that a slow moment of the machine does not single one out.
const TURNS: usize = 4;

#[derive(clap::Args)]
pub(crate) struct BenchCodecs {
    #[command(flatten)]
    model: ModelFlag,
    /// The texts to measure the KL divergence on
    #[arg(long, value_name = "FILE", required = true)]
    text: Vec<PathBuf>,
    /// A text to calibrate on, besides the model's own samples
    #[arg(long, value_name = "FILE")]
    calibration_text: Option<PathBuf>,
    /// Draw the chart into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Judge our GGUF files instead, beside the same types from ggml's quantizers
    #[arg(long, conflicts_with = "chart")]
    gguf: bool,
}

impl BenchCodecs {
    pub(crate) fn run(self) -> Result<()> {
        let texts = self.text.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?;
        for text in &texts {
            text.metadata().with_context(|| format!("cannot read {}", text.display()))?;
        }
        let bench = Bench {
            programs: build_release()?,
            peers: Peers::build(Cpu::Native)?,
            folder: tempfile::tempdir()?,
            texts,
        };
        let calibration_text = self.calibration_text.map(std::path::absolute).transpose()?;
        bench.calibrate(self.model.folder()?, calibration_text)?;
        if self.gguf {
            return bench.judge_gguf();
        }
        for variant in &VARIANTS {
            let arguments = variant.pack_arguments();
            bench.tool("packmat", &format!("pack {BASELINE} {arguments}")).read()?;
        }

        let speeds = Speeds { generation: bench.generation()?, products: bench.products()? };
        let ours = VARIANTS.iter().map(|variant| bench.our_row(variant, &speeds));
        let theirs = speeds.best_layouts().into_iter().map(|best| bench.peer_row(best, &speeds));
        let rows: Vec<Row> = ours.chain(theirs).collect::<Result<_>>()?;
        print!("{}", report::table(&rows, &bench.texts));
        Ok(self.chart.map_or(Ok(()), |path| std::fs::write(path, report::chart(&rows)))?)
    }
}

/// A line of `peers tokens`.
#[derive(Deserialize)]
#[serde(untagged)]
enum Products {
    Ours { file: String, precision: String, tokens_per_second: f64 },
    Theirs(PeerLayout),
}

#[derive(Deserialize)]
struct PeerLayout {
    kind: String,
    library: String,
    tokens_per_second: f64,
}

struct Speeds {
    /// Tokens per second on one thread and on two, by our label or the peer's type.
    generation: BTreeMap<String, [f64; 2]>,
    products: Vec<Products>,
}

impl Speeds {
    fn products_of(&self, variant: &Variant) -> Result<f64> {
        let speed = self.products.iter().find_map(|line| match line {
            Products::Ours { file, precision, tokens_per_second } => {
                let matches = *file == variant.file() && precision == variant.precision.name();
                matches.then_some(*tokens_per_second)
            }
            Products::Theirs(_) => None,
        });
        speed.with_context(|| format!("{} was not timed", variant.label))
    }

    /// Each peer type in its fastest layout.
    fn best_layouts(&self) -> Vec<&PeerLayout> {
        let layouts: Vec<&PeerLayout> = (self.products.iter())
            .filter_map(|line| match line {
                Products::Theirs(layout) => Some(layout),
                Products::Ours { .. } => None,
            })
            .collect();
        let kinds = layouts.chunk_by(|a, b| a.kind == b.kind);
        let by_speed =
            |a: &&PeerLayout, b: &&PeerLayout| a.tokens_per_second.total_cmp(&b.tokens_per_second);
        kinds.filter_map(|layouts| layouts.iter().copied().max_by(by_speed)).collect()
    }
}

fn number(value: &Value) -> Result<f64> {
    value.as_f64().context("a number is missing from a report")
}

/// The programs, and the folder that they work in.
struct Bench {
    programs: PathBuf,
    peers: Peers,
    folder: TempDir,
    texts: Vec<PathBuf>,
}

impl Bench {
    fn tool(&self, name: &str, arguments: &str) -> Command {
        let mut command = command(self.programs.join(name), arguments);
        command.current_dir(&self.folder);
        command
    }

    fn peers(&self, arguments: &str) -> Command {
        let mut command = self.peers.command(arguments);
        command.current_dir(&self.folder);
        command
    }

    fn calibrate(&self, source: PathBuf, calibration_text: Option<PathBuf>) -> Result<()> {
        self.tool("packmat", &format!("pack --codec keep -o {BASELINE}")).arg(source).read()?;
        let start = Instant::now();
        let mut calibrate =
            self.tool("packmat-llm", &format!("calibrate {BASELINE} --samples 64 -o {STATISTICS}"));
        if let Some(text) = calibration_text {
            calibrate.arg("--text").arg(text);
        }
        calibrate.read()?;
        println!("Calibrating took {:.0} s.\n", start.elapsed().as_secs_f64());
        Ok(())
    }

    fn generation(&self) -> Result<BTreeMap<String, [f64; 2]>> {
        eprintln!("timing generation");
        self.peers(&format!("quantize {BASELINE}")).read()?;
        let mut best = BTreeMap::<String, [f64; 2]>::new();
        let mut record = |name: &str, threads: usize, speed: &Value| {
            let best = &mut best.entry(name.into()).or_default()[threads - 1];
            number(speed).map(|speed| *best = best.max(speed))
        };
        for _ in 0..TURNS {
            for variant in &VARIANTS {
                for threads in [1, 2, 1, 2] {
                    let prompt = "--ids 1,2,3,4,5 --tokens 65 --ignore-end --json";
                    let model = variant.run_arguments();
                    let arguments = format!("generate {model} {prompt} --threads {threads}");
                    let report = self.tool("packmat-llm", &arguments).read_json()?;
                    record(variant.label, threads, &report["tokens_per_second"])?;
                }
            }
            for result in peers::measurements(&mut self.peers("generation"))? {
                let kind = result["kind"].as_str().unwrap_or_default();
                for threads in [1, 2] {
                    record(kind, threads, &result["tokens_per_second"][threads - 1])?;
                }
            }
        }
        Ok(best)
    }

    fn products(&self) -> Result<Vec<Products>> {
        eprintln!("timing the products alone");
        let mut files: Vec<String> = VARIANTS.iter().map(Variant::file).collect();
        files.dedup();
        let mut race = self.peers("tokens");
        let lines = peers::measurements(race.args(files).envs(peers::thread_variables(1)))?;
        lines.into_iter().map(|line| Ok(serde_json::from_value(line)?)).collect()
    }

    fn divergences(&self, model: &str) -> Result<Vec<f64>> {
        let arguments = format!("eval {model} --baseline {BASELINE} --json --text");
        let divergence =
            |text| number(&self.tool("packmat-llm", &arguments).arg(text).read_json()?["kl"]);
        self.texts.iter().map(divergence).collect()
    }

    /// For each weight of the layers' matrices.
    fn bits(&self, file: &str) -> Result<f64> {
        let report = self.tool("packmat", &format!("inspect {file} --json")).read_json()?;
        let mut bytes = 0.0;
        let mut weights = 0.0;
        for tensor in report["tensors"].as_array().into_iter().flatten() {
            let in_layer = tensor["name"].as_str().is_some_and(|name| name.contains(".layers."));
            if in_layer && let Ok([rows, cols]) = <[f64; 2]>::deserialize(&tensor["shape"]) {
                bytes += number(&tensor["bytes"])?;
                weights += rows * cols;
            }
        }
        Ok(8.0 * bytes / weights)
    }

    fn our_row(&self, variant: &Variant, speeds: &Speeds) -> Result<Row> {
        eprintln!("judging {}", variant.label);
        Ok(Row {
            label: variant.label.into(),
            family: variant.family,
            bits: self.bits(&variant.file())?,
            divergences: self.divergences(&variant.run_arguments())?,
            products: speeds.products_of(variant)?,
            generation: speeds.generation.get(variant.label).copied(),
        })
    }

    fn peer_row(&self, best: &PeerLayout, speeds: &Speeds) -> Result<Row> {
        let PeerLayout { kind, library, tokens_per_second } = best;
        eprintln!("judging {kind}");
        let arguments = format!("decoded {kind} {BASELINE} {STATISTICS} decoded.sbs");
        let report = peers::measurements(&mut self.peers(&arguments))?.pop().unwrap_or_default();
        Ok(Row {
            label: kind.clone(),
            family: if library == "ggml" { Family::Llama } else { Family::Ik },
            bits: number(&report["bits"])?,
            divergences: self.divergences("decoded.sbs")?,
            products: *tokens_per_second,
            generation: speeds.generation.get(kind).copied(),
        })
    }
}
