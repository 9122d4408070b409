//! What our GGUF files cost the model, beside the same types from ggml's own quantizers.

use anyhow::{Context, Result};

use super::variants::{BASELINE, STATISTICS};
use super::{Bench, number};
use crate::markdown;
use crate::peers;
use crate::shell::Run;

/// Any model's rows fit these, so they are judged on the whole model.
const SHORT_BLOCKS: [&str; 3] = ["Q5_0", "IQ4_NL", "Q4_0"];
/// These are judged on the matrices whose rows they fit.
const LONG_BLOCKS: [&str; 4] = ["Q6_K", "Q5_K", "Q4_K", "IQ4_XS"];
/// The statistics of a text that neither quantizer has seen.
const HELD_OUT: &str = "held-out.safetensors";

impl Bench {
    pub(super) fn judge_gguf(&self) -> Result<()> {
        let columns = self
            .texts
            .iter()
            .map(|text| format!(" KL, {} |", text.file_stem().unwrap_or_default().display()));
        println!("| Type | Quantizer |{}", columns.collect::<String>());
        println!("|{}", " --- |".repeat(2 + self.texts.len()));
        for kind in SHORT_BLOCKS {
            self.peers(&format!("decoded {kind} {BASELINE} {STATISTICS} decoded.sbs")).read()?;
            self.pack_calibrated(kind, "ours.gguf")?;
            for (quantizer, file) in [("ggml", "decoded.sbs"), ("packmat", "ours.gguf")] {
                let figures = self.divergences(file)?.into_iter().map(|kl| format!(" {kl:.4} |"));
                println!("| {kind} | {quantizer} |{}", figures.collect::<String>());
            }
        }

        let mut calibrate =
            self.tool("packmat-llm", &format!("calibrate {BASELINE} -o {HELD_OUT} --text"));
        calibrate.arg(&self.texts[0]).read()?;
        let titles = ["Type", "Matrices", "Output error against ggml's, mean", "At worst"];
        print!("\n{}", markdown::header(&titles));
        for kind in LONG_BLOCKS {
            self.pack_calibrated(kind, "ours.sbs")?;
            let mut compare =
                self.peers(&format!("outputs {kind} {BASELINE} {STATISTICS} ours.sbs {HELD_OUT}"));
            let ratios = peers::measurements(&mut compare)?
                .iter()
                .map(|line| number(&line["ratio"]))
                .collect::<Result<Vec<_>>>()?;
            let worst = ratios
                .iter()
                .copied()
                .reduce(f64::max)
                .context("no matrix has rows that it fits")?;
            let mean = ratios.iter().sum::<f64>() / ratios.len() as f64;
            println!("| {kind} | {} | {mean:.2} | {worst:.2} |", ratios.len());
        }
        Ok(())
    }

    fn pack_calibrated(&self, kind: &str, output: &str) -> Result<()> {
        let arguments =
            format!("pack {BASELINE} --codec {kind} --calibration {STATISTICS} -o {output}");
        self.tool("packmat", &arguments).read().map(drop)
    }
}
