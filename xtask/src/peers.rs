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
    /// The instructions that all contenders may use
    #[arg(long, value_enum, default_value_t = Cpu::Native)]
    cpu: Cpu,
    /// The numbers of threads to race on
    #[arg(long, value_name = "N", value_delimiter = ',', default_values_t = [1, 2])]
    threads: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Cpu {
    /// All that this CPU has
    Native,
    /// AVX2 without VNNI
    Avx2,
}

impl Cpu {
    fn folder(self) -> PathBuf {
        target_dir().join("peers").join(match self {
            Self::Native => "native",
            Self::Avx2 => "avx2",
        })
    }

    fn cmake_options(self) -> &'static str {
        match self {
            Self::Native => "-DGGML_NATIVE=ON",
            Self::Avx2 => {
                "-DGGML_NATIVE=OFF -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON"
            }
        }
    }

    fn rust_name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Avx2 => "haswell",
        }
    }
}

/// A library that is built on ggml, and the crate that brings its source.
struct Fork {
    folder: &'static str,
    package: &'static str,
    source: &'static str,
    cmake_options: &'static str,
}

const FORKS: [Fork; 2] = [
    Fork { folder: "llama", package: "llama-cpp-sys-2", source: "llama.cpp", cmake_options: "" },
    Fork {
        folder: "ik",
        package: "ik-llama-cpp-sys",
        source: "ik_llama.cpp",
        cmake_options: "-DIK=ON",
    },
];

impl Fork {
    fn build(&self, metadata: &Value, cpu: Cpu) -> Result<()> {
        let mut packages = metadata["packages"].as_array().into_iter().flatten();
        let manifest = packages
            .find(|package| package["name"] == self.package)
            .and_then(|package| package["manifest_path"].as_str())
            .with_context(|| format!("the source of {} was not fetched", self.source))?;
        let source = Path::new(manifest).with_file_name(self.source);
        let folder = cpu.folder().join(self.folder);
        let options =
            format!("-DCMAKE_BUILD_TYPE=Release {} {}", cpu.cmake_options(), self.cmake_options);
        // Standard output is for the tables.
        command("cmake", &format!("{options} -S benches/peers/shim -B"))
            .arg(&folder)
            .arg(format!("-DPEER_SOURCE={}", source.display()))
            .read()?;
        eprintln!("building {}", self.source);
        let jobs = std::thread::available_parallelism()?.to_string();
        command("cmake", "--build").arg(&folder).args(["--parallel", &jobs]).read().map(drop)
    }
}

/// The race's program, built.
pub(crate) struct Peers(Cpu);

impl Peers {
    pub(crate) fn build(cpu: Cpu) -> Result<Self> {
        require("cmake", "apt-get install cmake g++ libopenblas-dev")?;
        let metadata = cargo(&format!("metadata --format-version 1 {MANIFEST}")).read_json()?;
        FORKS.iter().try_for_each(|fork| fork.build(&metadata, cpu))?;
        cargo(&format!("build --release {MANIFEST} --target-dir"))
            .arg(cpu.folder())
            .env("RUSTC_WRAPPER", root().join("benches/peers/native-peers"))
            .env("PEER_CPU", cpu.rust_name())
            .run()?;
        Ok(Self(cpu))
    }

    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = command(self.0.folder().join("release/peers"), arguments);
        command.env("PEER_BUILDS", self.0.folder());
        // These can hold OpenBLAS to the kernels of an older CPU.
        command.env_remove("OPENBLAS_CORETYPE").env_remove("OPENBLAS_L2_SIZE");
        if self.0 == Cpu::Avx2 {
            command.env("PACKMAT_TARGET", "avx2").env("OPENBLAS_CORETYPE", "Haswell");
        }
        command
    }
}

/// The environment that holds every contender to a number of threads.
pub(crate) fn thread_variables(threads: usize) -> [(String, String); 4] {
    ["RAYON", "CANDLE", "OPENBLAS", "OMP"]
        .map(|library| (format!("{library}_NUM_THREADS"), threads.to_string()))
}

/// The lines of JSON. Some of the peers' quantizers print remarks between them.
pub(crate) fn measurements(command: &mut Command) -> Result<Vec<Value>> {
    let output = command.read()?;
    let lines = output.lines().filter(|line| line.starts_with('{'));
    lines.map(|line| Ok(serde_json::from_str(line)?)).collect()
}

impl BenchPeers {
    pub(crate) fn run(self) -> Result<()> {
        let peers = Peers::build(self.cpu)?;
        let mut lines = Vec::new();
        for threads in self.threads {
            for [rows, cols] in SHAPES {
                eprintln!("racing {rows}×{cols}, threads: {threads}");
                let mut race = peers.command(&format!("products {rows} {cols}"));
                lines.extend(measurements(race.envs(thread_variables(threads)))?);
            }
        }
        lines.extend(measurements(&mut peers.command("others"))?);
        let race = Race::new(&lines)?;
        print!("{}\n{}\n{}", race.measurements(), race.ratios(), race.others());
        Ok(self.chart.map_or(Ok(()), |path| std::fs::write(path, race.chart()))?)
    }
}
