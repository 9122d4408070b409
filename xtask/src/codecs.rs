//! What each codec costs a real model.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::chart::{self, Bar};
use crate::model::Model;
use crate::peers::{self, Cpu, Peers};
use crate::shell::{Run, build_release, command};

/// A file, and perhaps an option.
const LABELS: [&str; 9] = [
    "bf16",
    "i8",
    "i8 --fast",
    "i8 --precision int8",
    "sfp",
    "nuq",
    "calibrated",
    "calibrated --fast",
    "calibrated --precision int8",
];
/// Contenders take turns, so that a slow moment of the machine does not single one out.
const TURNS: usize = 4;

#[derive(clap::Args)]
pub(crate) struct BenchCodecs {
    #[command(flatten)]
    model: Model,
    /// The texts to measure the KL divergence on
    #[arg(long, value_name = "FILE", required = true)]
    text: Vec<PathBuf>,
    /// A text to calibrate on, besides the model's own samples
    #[arg(long, value_name = "FILE")]
    calibration_text: Option<PathBuf>,
    /// Draw the chart into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

fn number(value: &Value) -> Result<f64> {
    value.as_f64().context("a number is missing from a report")
}

impl BenchCodecs {
    pub(crate) fn run(self) -> Result<()> {
        let (source, programs, llama, folder) = (
            self.model.folder()?,
            build_release()?,
            Peers::build(Cpu::Native)?,
            tempfile::tempdir()?,
        );
        let tool = |name: &str, arguments: &str| {
            let mut command = command(programs.join(name), arguments);
            command.current_dir(&folder);
            command
        };
        for codec in ["bf16", "i8", "sfp", "nuq"] {
            tool("packmat", &format!("pack --codec {codec} -o {codec}")).arg(&source).read()?;
        }
        let (start, mut calibrate) =
            (Instant::now(), tool("packmat-llm", "calibrate bf16 --samples 64 -o statistics"));
        if let Some(text) = &self.calibration_text {
            calibrate.arg("--text").arg(std::path::absolute(text)?);
        }
        calibrate.read()?;
        tool("packmat", "pack bf16 --codec nuq --calibration statistics -o calibrated").read()?;
        println!("Calibrating and packing took {:.0} s.\n", start.elapsed().as_secs_f64());

        let divergences: String = self
            .text
            .iter()
            .map(|text| format!(" KL, {} |", text.file_name().unwrap_or_default().display()))
            .collect();
        println!(
            "| Weights | MB |{divergences} Tokens/s | Of `bench` | Two threads |\n|{}",
            " --- |".repeat(5 + self.text.len())
        );
        // Tokens per second on one thread and on two, and rounds of `bench` per second.
        let (mut ours, mut theirs) =
            ([[0f64; 3]; LABELS.len()], BTreeMap::<String, [f64; 2]>::new());
        for _ in 0..TURNS {
            for (label, best) in LABELS.iter().zip(&mut ours) {
                for threads in [1, 2, 1, 2] {
                    let prompt = "--ids 1,2,3,4,5 --tokens 65 --ignore-end --json";
                    let report = tool(
                        "packmat-llm",
                        &format!("generate {label} {prompt} --threads {threads}"),
                    )
                    .read_json()?;
                    best[threads - 1] =
                        best[threads - 1].max(number(&report["tokens_per_second"])?);
                }
                let report =
                    tool("packmat", &format!("bench {label} --json --threads 1")).read_json()?;
                best[2] = best[2].max(number(&report["seconds"])?.recip());
            }
            for result in
                peers::measurements(llama.command("generation").arg(folder.path().join("bf16")))?
            {
                let best = theirs
                    .entry(format!("llama.cpp {}", result["kind"].as_str().unwrap_or_default()))
                    .or_default();
                for (index, best) in best.iter_mut().enumerate() {
                    *best = best.max(number(&result["tokens_per_second"][index])?);
                }
            }
        }

        let (mut quality, mut speed) = (Vec::new(), Vec::new());
        for (label, [one, two, bench]) in LABELS.into_iter().zip(ours) {
            let mut divergences = Vec::new();
            for text in &self.text {
                let mut eval =
                    tool("packmat-llm", &format!("eval {label} --baseline bf16 --json --text"));
                divergences.push(if label == "bf16" {
                    0.0
                } else {
                    number(&eval.arg(std::path::absolute(text)?).read_json()?["kl"])?
                });
            }
            let file = label.split(' ').next().unwrap_or(label);
            let megabytes = folder.path().join(file).metadata()?.len() / 1_000_000;
            let (label, cells) = (
                label
                    .replace("calibrated", "nuq, calibrated")
                    .replace("--precision ", "")
                    .replace("--", ""),
                divergences.iter().map(|kl| format!(" {kl:.5} |")),
            );
            println!(
                "| {label} | {megabytes} |{} {one:.0} | {:.0}% | {two:.0} |",
                cells.collect::<String>(),
                100.0 * one / bench
            );
            quality.push(Bar {
                label: label.clone(),
                value: divergences[0],
                text: format!("{:.4}", divergences[0]),
                ours: true,
            });
            speed.push(Bar { label, value: one, text: format!("{one:.0}"), ours: true });
        }
        for (label, [one, two]) in theirs {
            println!("| {label} | |{} {one:.0} | | {two:.0} |", " |".repeat(self.text.len()));
            speed.push(Bar { label, value: one, text: format!("{one:.0}"), ours: false });
        }
        let panels = [
            ("KL divergence: less is better".into(), quality),
            ("Tokens per second, one thread".into(), speed),
        ];
        Ok(self.chart.map_or(Ok(()), |path| std::fs::write(path, chart::bars(&panels)))?)
    }
}
