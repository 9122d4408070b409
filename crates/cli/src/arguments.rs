//! The commands and the options that they share.

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use packmat_console::MOST_THREADS;
use packmat_tensor::{Store, Target};

use crate::{Host, Report, commands};

/// Compresses neural-network weights, and computes on them as they are.
#[derive(Parser)]
#[command(
    name = "packmat",
    version,
    after_help = "PACKMAT_TARGET forces an instruction set: see `packmat targets`."
)]
pub struct Arguments {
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

/// Tensors that a program has in memory.
#[derive(Clone)]
pub enum GivenTensors {
    /// A model as it was opened, which may be packed onto its own file.
    Model(Store),
    /// A choice of tensors. The store's sources are the files that hold more than those.
    Choice(Store),
}

impl Arguments {
    /// Has `pack` take `tensors`. Its source is then only their name in messages.
    pub fn give_tensors(&mut self, tensors: GivenTensors) {
        if let Command::Pack(pack) = &mut self.command {
            pack.given = Some(tensors);
        }
    }

    /// Runs the command in a pool of its own. What it writes is not in place until the report is
    /// [committed](Report::commit).
    ///
    /// # Errors
    ///
    /// It fails if the command does. For wrong usage, the error is clap's.
    pub fn run(self, host: &dyn Host) -> anyhow::Result<Report> {
        Target::from_env().context("PACKMAT_TARGET")?;
        let threads = self.threads.map_or(0, usize::from);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
        pool.install(|| match self.command {
            Command::Pack(command) => command.run(host),
            Command::Unpack(command) => command.run(host),
            Command::Inspect(command) => command.run(host),
            Command::Verify(command) => command.run(host),
            Command::Diff(command) => command.run(host),
            Command::Average(command) => command.run(host),
            Command::Apply(command) => command.run(host),
            Command::Bench(command) => command.run(host),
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

/// An error in the arguments that only the command itself can see. It is clap's, like the others.
pub(crate) fn wrong_usage(message: impl std::fmt::Display) -> anyhow::Error {
    Arguments::command().error(clap::error::ErrorKind::ValueValidation, message).into()
}
