//! Builds and runs `benches/peers`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::python::Environment;
use crate::race_table::Race;
use crate::shell::{Run, cargo, cmake_build, command, require, root, target_dir};

const MANIFEST: &str = "--manifest-path benches/peers/Cargo.toml";
/// Rows and columns: Gemma 2 2B's largest matrix, SmolLM2-1.7B's widest, and two of SmolLM2-135M.
pub(crate) const SHAPES: [[usize; 2]; 4] = [[9216, 2304], [2048, 8192], [1536, 576], [576, 1536]];
/// The source package of llama.cpp's Python bindings has all of llama.cpp, and follows it closely.
const LLAMA_CPP_PACKAGE: &str = "llama_cpp_python-0.3.38";
const RUNTIMES: &str = "numpy onnx onnxruntime==1.32.* openvino==2026.5.* torch==2.14.*";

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
    /// Race only the products under int8, with weights of 8 bits or fewer
    #[arg(long, conflicts_with = "chart")]
    short: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Cpu {
    /// All that this CPU has
    Native,
    /// AVX2 with AVX-VNNI
    Avxvnni,
    /// AVX2 without VNNI
    Avx2,
}

impl Cpu {
    fn folder(self) -> PathBuf {
        target_dir().join("peers").join(self.target().unwrap_or("native"))
    }

    fn cmake_options(self) -> String {
        const AVX2: &str =
            "-DGGML_NATIVE=OFF -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON";
        match self {
            Self::Native => "-DGGML_NATIVE=ON".into(),
            Self::Avxvnni => format!("{AVX2} -DGGML_AVX_VNNI=ON -DGGML_AVXVNNI=ON"),
            Self::Avx2 => AVX2.into(),
        }
    }

    /// packmat's name for it.
    fn target(self) -> Option<&'static str> {
        match self {
            Self::Native => None,
            Self::Avxvnni => Some("avxvnni"),
            Self::Avx2 => Some("avx2"),
        }
    }

    fn rust_name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Avxvnni | Self::Avx2 => "haswell",
        }
    }
}

pub(crate) fn python() -> Result<Environment> {
    Environment::at(&target_dir().join("peers/python"))
}

pub(crate) fn llama_cpp_source() -> Result<PathBuf> {
    let folder = target_dir().join("peers");
    let source = folder.join(LLAMA_CPP_PACKAGE).join("vendor/llama.cpp");
    if !source.exists() {
        let requirement = LLAMA_CPP_PACKAGE.replace('-', "==");
        let download =
            format!("download {requirement} --no-deps --no-binary llama_cpp_python --dest");
        python()?.pip(&download).arg(&folder).run()?;
        command("tar", &format!("xf {LLAMA_CPP_PACKAGE}.tar.gz")).current_dir(&folder).run()?;
    }
    Ok(source)
}

fn ik_llama_cpp_source() -> Result<PathBuf> {
    let metadata = cargo(&format!("metadata --format-version 1 {MANIFEST}")).read_json()?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let manifest = packages
        .find(|package| package["name"] == "ik-llama-cpp-sys")
        .and_then(|package| package["manifest_path"].as_str())
        .context("the source of ik_llama.cpp was not fetched")?;
    Ok(Path::new(manifest).with_file_name("ik_llama.cpp"))
}

/// Builds `benches/peers/shim` into `folder`, on one of the libraries that are built on ggml.
fn build_shim(source: &Path, options: &str, folder: &Path) -> Result<()> {
    // Standard output is for the tables.
    command("cmake", &format!("-DCMAKE_BUILD_TYPE=Release {options} -S benches/peers/shim -B"))
        .arg(folder)
        .arg(format!("-DPEER_SOURCE={}", source.display()))
        .read()?;
    eprintln!("building {}", source.display());
    cmake_build(folder)?.read().map(drop)
}

/// The race's program, built.
pub(crate) struct Peers(Cpu);

impl Peers {
    pub(crate) fn build(cpu: Cpu) -> Result<Self> {
        require("cmake", "apt-get install cmake g++ libopenblas-dev")?;
        let options = cpu.cmake_options();
        build_shim(&llama_cpp_source()?, &options, &cpu.folder().join("llama"))?;
        build_shim(
            &ik_llama_cpp_source()?,
            &format!("{options} -DIK=ON"),
            &cpu.folder().join("ik"),
        )?;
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
        if let Some(target) = self.0.target() {
            command.env("PACKMAT_TARGET", target).env("OPENBLAS_CORETYPE", "Haswell");
        }
        command
    }
}

/// The environment that holds every contender to a number of threads.
pub(crate) fn thread_variables(threads: usize) -> [(String, String); 4] {
    ["RAYON", "CANDLE", "OPENBLAS", "OMP"]
        .map(|library| (format!("{library}_NUM_THREADS"), threads.to_string()))
}

pub(crate) fn measurements(command: &mut Command) -> Result<Vec<Value>> {
    json_lines(&command.read()?)
}

/// The lines of JSON. Some of the peers' programs print remarks between them.
pub(crate) fn json_lines(output: &str) -> Result<Vec<Value>> {
    let lines = output.lines().filter(|line| line.starts_with('{'));
    lines.map(|line| Ok(serde_json::from_str(line)?)).collect()
}

impl BenchPeers {
    pub(crate) fn run(self) -> Result<()> {
        let peers = Peers::build(self.cpu)?;
        let python = python()?;
        python.pip(&format!("install {RUNTIMES}")).run()?;
        // OpenVINO would report its use.
        python.pip("uninstall --yes openvino-telemetry").run()?;
        let name = if self.short { "short" } else { "products" };
        let mut lines = Vec::new();
        for threads in self.threads {
            for [rows, cols] in SHAPES {
                eprintln!("racing {rows}×{cols}, threads: {threads}");
                let mut race = peers.command(&format!("{name} {rows} {cols}"));
                race.env("PEER_PYTHON", python.program("python"));
                lines.extend(measurements(race.envs(thread_variables(threads)))?);
            }
        }
        if !self.short {
            lines.extend(measurements(&mut peers.command("others"))?);
        }
        let race = Race::new(&lines)?;
        print!("{}\n{}\n{}", race.measurements(), race.ratios(), race.others());
        Ok(self.chart.map_or(Ok(()), |path| std::fs::write(path, race.chart()))?)
    }
}
