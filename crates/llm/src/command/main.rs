//! The `packmat-llm` command.

mod calibrate;
mod eval;
mod generate;
mod source;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};
use packmat_console::{MOST_THREADS, text};
use packmat_kernels::{Precision, Target, with_ready_threads};
use packmat_llm::CacheType;

/// Runs a language model from a packed file.
#[derive(Parser)]
#[command(name = "packmat-llm", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// exact; fast, which rounds to 16-bit integers; or int8, which rounds to 8-bit ones
    #[arg(long, global = true, value_name = "NAME", default_value_t)]
    precision: Precision,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// The number of threads [default: one per core]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=i64::from(MOST_THREADS)))]
    threads: Option<u16>,
}

#[derive(Subcommand)]
enum Command {
    Generate(generate::Generate),
    Eval(eval::Eval),
    Calibrate(calibrate::Calibrate),
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum CacheChoice {
    #[default]
    F32,
    F16,
    I8,
}

impl From<CacheChoice> for CacheType {
    fn from(choice: CacheChoice) -> Self {
        match choice {
            CacheChoice::F32 => Self::F32,
            CacheChoice::F16 => Self::F16,
            CacheChoice::I8 => Self::I8,
        }
    }
}

/// A result as text and as JSON.
struct Report(String, serde_json::Value);

fn run(arguments: Arguments) -> anyhow::Result<()> {
    Target::from_env().context("PACKMAT_TARGET")?;
    let Arguments { command, precision, json, threads } = arguments;
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(threads.map_or(0, usize::from)).build()?;
    let Report(text, value) = pool.install(|| {
        with_ready_threads(|| match command {
            Command::Generate(command) => command.run(precision, !json),
            Command::Eval(command) => command.run(precision),
            Command::Calibrate(command) => command.run(precision),
        })
    })?;
    let printed = if json { text::json(&value)? } else { text + "\n" };
    Ok(io::stdout().write_all(printed.as_bytes())?)
}

fn main() -> ExitCode {
    packmat_console::signals::claim();
    let Err(error) = run(Arguments::parse()) else { return ExitCode::SUCCESS };
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    text::error(&error);
    ExitCode::FAILURE
}
