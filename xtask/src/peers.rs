//! Builds and runs `benches/peers`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::race_table::Race;
use crate::shell::{Run, cargo, command, require, root, target_dir};

const MANIFEST: &str = "--manifest-path benches/peers/Cargo.toml";
/// Rows and columns: Gemma 2 2B's largest matrix, and SmolLM2's two.
pub(crate) const SHAPES: [[usize; 2]; 3] = [[9216, 2304], [1536, 576], [576, 1536]];

#[derive(clap::Args)]
pub(crate) struct BenchPeers {
    /// Draw the chart into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

/// Builds ggml and llama.cpp for this CPU, and then the race.
pub(crate) fn build() -> Result<PathBuf> {
    require("cmake", "apt-get install cmake g++ libopenblas-dev")?;
    let metadata = cargo(&format!("metadata --format-version 1 {MANIFEST}")).read_json()?;
    let package = metadata["packages"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|package| package["name"] == "llama-cpp-sys-2");
    let manifest = package
        .and_then(|package| package["manifest_path"].as_str())
        .context("the source of llama.cpp was not fetched")?;
    let (source, folder) =
        (Path::new(manifest).with_file_name("llama.cpp"), target_dir().join("peers"));
    let llama = folder.join("llama");
    if !llama.join("src/libllama.a").exists() {
        let left_out = ["COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP"]
            .map(|part| format!("-DLLAMA_BUILD_{part}=OFF"));
        let mut configure =
            command("cmake", "-DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=OFF");
        configure.args(left_out).arg("-S").arg(&source).arg("-B").arg(&llama).run()?;
        let jobs = std::thread::available_parallelism()?.to_string();
        command("cmake", "--build")
            .arg(&llama)
            .args(["--target", "llama", "--parallel", &jobs])
            .run()?;
    }
    let mut build = cargo(&format!("build --release {MANIFEST} --target-dir"));
    build.arg(&folder).env("LLAMA_SOURCE", source).env("LLAMA_BUILD", llama);
    build.env("RUSTC_WRAPPER", root().join("benches/peers/native-peers")).run()?;
    Ok(folder.join("release/peers"))
}

pub(crate) fn measurements(command: &mut Command) -> Result<Vec<Value>> {
    command.read()?.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

impl BenchPeers {
    pub(crate) fn run(self) -> Result<()> {
        let (program, mut lines) = (build()?, Vec::new());
        for (threads, [rows, cols]) in
            ["1", "2"].into_iter().flat_map(|threads| SHAPES.map(|shape| (threads, shape)))
        {
            eprintln!("racing {rows}×{cols}, threads: {threads}");
            let mut race = command(&program, &format!("products {rows} {cols}"));
            race.envs(
                ["RAYON", "CANDLE", "OPENBLAS", "OMP"]
                    .map(|library| (format!("{library}_NUM_THREADS"), threads)),
            );
            // These can hold OpenBLAS to the kernels of an older CPU.
            lines.extend(measurements(
                race.env_remove("OPENBLAS_CORETYPE").env_remove("OPENBLAS_L2_SIZE"),
            )?);
        }
        lines.extend(measurements(&mut command(&program, "others"))?);
        let race = Race::new(&lines)?;
        print!("{}\n{}", race.measurements(), race.goals());
        Ok(self.chart.map_or(Ok(()), |path| std::fs::write(path, race.chart()))?)
    }
}
