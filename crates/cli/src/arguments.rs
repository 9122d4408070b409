//! The commands and the options that they share.

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use packmat_console::MOST_THREADS;
use packmat_tensor::Target;

use crate::commands;
use crate::report::Report;

/// Compresses neural-network weights, and computes on them as they are.
#[derive(Parser)]
#[command(
    name = "packmat",
    version,
    after_help = "PACKMAT_TARGET forces an instruction set: see `packmat targets`."
)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Common options")]
    pub(crate) json: bool,
    /// The number of threads [default: one per core]
    #[arg(long, global = true, value_name = "N", help_heading = "Common options", value_parser = clap::value_parser!(u16).range(1..=i64::from(MOST_THREADS)))]
    threads: Option<u16>,
}

#[derive(Subcommand)]
enum Command {
    Pack(Box<commands::pack::Pack>),
    Unpack(commands::unpack::Unpack),
    Inspect(commands::inspect::Inspect),
    Verify(commands::verify::Verify),
    Diff(commands::diff::Diff),
    Average(commands::average::Average),
    Apply(commands::apply::Apply),
    Bench(commands::bench::Bench),
    Relayout(commands::relayout::Relayout),
    Targets(commands::targets::Targets),
    /// Print a script that completes these commands in a shell
    #[command(
        after_help = "Example:\n  packmat completions bash > ~/.local/share/bash-completion/completions/packmat"
    )]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Arguments {
    /// Runs the command in a pool of its own.
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        Target::from_env().context("PACKMAT_TARGET")?;
        let threads = self.threads.map_or(0, usize::from);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
        pool.install(|| match self.command {
            Command::Pack(command) => command.run(),
            Command::Unpack(command) => command.run(),
            Command::Inspect(command) => command.run(),
            Command::Verify(command) => command.run(),
            Command::Diff(command) => command.run(),
            Command::Average(command) => command.run(),
            Command::Apply(command) => command.run(),
            Command::Bench(command) => command.run(),
            Command::Relayout(command) => command.run(),
            Command::Targets(command) => command.run(),
            Command::Completions { shell } => completions(shell),
        })
    }
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<Report> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "packmat", &mut script);
    let text = String::from_utf8(script)?;
    Report::new(text.clone(), &serde_json::json!({ "script": text }))
}
