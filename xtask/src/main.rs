//! packmat's chores: `cargo xtask help`.

mod assembly;
mod c_library;
mod charts;
mod codecs;
mod compatibility;
mod demo;
mod encoder_race;
mod experts_race;
mod fuzz;
mod gguf_race;
mod install;
mod llama_cpp;
mod markdown;
mod model;
mod model_race;
mod npy;
mod peers;
mod platforms;
mod plugin;
mod python;
mod race_table;
mod shell;
mod targets;
mod torch_race;
mod wasm;

use std::path::PathBuf;
use std::process::Command;

use clap::Parser;

use crate::model::ModelFlag;
use crate::shell::{Run, cargo, release_cargo};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Pack a real model into 4 bits, multiply with it, and let it write a sentence
    Demo(ModelFlag),
    /// Build llama-server and the plug-in for it, and start it
    LlamaCpp(plugin::Serve),
    /// Build the C libraries, and install them with their header and a file for pkg-config
    InstallC {
        /// The folder that gets include/ and lib/
        prefix: PathBuf,
    },
    /// Run the tests of the vector code on every target, emulated where need be
    TestTargets(targets::TestTargets),
    /// Check in the release assembly that no hot loop contains a call
    CheckAssembly,
    /// Run the slow tests, and those that need real models and PACKMAT_REFERENCE
    TestSlow,
    /// Time the main kernels on every target that this CPU runs
    BenchTargets {
        /// Only the rows whose names contain one of these
        filter: Vec<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Time growing batches, a layer on two threads, routed products, convolutions and attention
    BenchEngine {
        /// Only these of the five
        #[arg(value_parser = ["batches", "layer", "experts", "convolutions", "attention"])]
        parts: Vec<String>,
    },
    /// Time WebAssembly under Node, with its vectors and without
    BenchWasm,
    /// Race ggml, ik_llama.cpp, onnxruntime, OpenVINO, torch, candle, OpenBLAS, gemm, sprs and ndarray
    BenchPeers(peers::BenchPeers),
    /// Race ggml and ik_llama.cpp on the types of GGUF files
    BenchGguf(gguf_race::BenchGguf),
    /// Race ggml and ik_llama.cpp on the experts of one layer
    BenchExperts(experts_race::BenchExperts),
    /// Race llama.cpp and ik_llama.cpp with a whole model
    BenchModel(model_race::BenchModel),
    /// Race llama.cpp with the plug-in against itself alone, and against ik_llama.cpp
    BenchPlugin(plugin::BenchPlugin),
    /// Race packmat-llm and the plug-in against llama.cpp and ik_llama.cpp in a long context
    BenchContext(plugin::BenchContext),
    /// Race onnxruntime with the sentence encoder of the examples
    BenchEncoder(encoder_race::BenchEncoder),
    /// Compare the Python package with torch's f32 and 8 bits, on four models
    BenchTorch(torch_race::BenchTorch),
    /// Measure each codec's size, quality and speed on a real model, beside the best ggml types
    BenchCodecs(codecs::BenchCodecs),
    /// Install the command and the Python package, and use each library, from outside the checkout
    CheckInstall,
    /// Check that the files which the earlier releases write open with the same values
    CheckCompatibility,
    /// Type-check the crates for Windows and macOS
    CheckPlatforms,
    /// Have llama.cpp load, tokenize and run the GGUF files that packmat writes
    CheckLlamaCpp(llama_cpp::CheckLlamaCpp),
    /// Have llama.cpp's own programs compare the plug-in's results with ggml's
    CheckPlugin(plugin::CheckPlugin),
    /// Fuzz each parser; needs cargo-fuzz
    Fuzz(fuzz::Fuzz),
}

/// The tests that run a whole model take fifteen times as long in a debug build, so they get a
/// release build. They have `smollm2` in their names, and must be in `crates/llm/tests/models.rs`:
/// elsewhere, neither command would run them.
fn test_slow() -> anyhow::Result<()> {
    let models = model::download_all()?;
    let vocabularies = peers::llama_cpp_source()?.join("models");
    let run = |mut tests: Command| {
        tests.env("PACKMAT_MODELS", &models).env("PACKMAT_VOCABULARIES", &vocabularies).run()
    };
    run(cargo("test --workspace --tests -- --ignored --skip smollm2"))?;
    run(release_cargo("test", "--test models -- --ignored"))
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Demo(model) => demo::run(&model.folder()?),
        Task::LlamaCpp(task) => task.run(),
        Task::InstallC { prefix } => c_library::install(&prefix),
        Task::TestTargets(task) => task.run(),
        Task::CheckAssembly => assembly::check_native(),
        Task::TestSlow => test_slow(),
        Task::BenchTargets { filter, json } => {
            cargo("run --release --quiet --package packmat-benches --")
                .args(filter)
                .args(json.then_some("--json"))
                .run()
        }
        Task::BenchEngine { parts } => {
            cargo("run --release --quiet --package packmat-benches --example engine --")
                .args(parts)
                .run()
        }
        Task::BenchWasm => wasm::bench(),
        Task::BenchPeers(task) => task.run(),
        Task::BenchGguf(task) => task.run(),
        Task::BenchExperts(task) => task.run(),
        Task::BenchModel(task) => task.run(),
        Task::BenchPlugin(task) => task.run(),
        Task::BenchContext(task) => task.run(),
        Task::BenchEncoder(task) => task.run(),
        Task::BenchTorch(task) => task.run(),
        Task::BenchCodecs(task) => task.run(),
        Task::CheckInstall => install::check(),
        Task::CheckCompatibility => compatibility::check(),
        Task::CheckPlatforms => platforms::check(),
        Task::CheckLlamaCpp(task) => task.run(),
        Task::CheckPlugin(task) => task.run(),
        Task::Fuzz(task) => task.run(),
    }
}
