//! The `packmat` command: arguments, progress and printing.

mod commands;
mod names;
mod output;
mod precision;
mod progress;
mod report;
mod source;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use packmat_console::text::visible;
use packmat_tensor::Target;

use crate::output::Output;
use crate::report::Report;

/// Compresses neural-network weights, and computes on them as they are.
#[derive(Parser)]
#[command(
    name = "packmat",
    version,
    after_help = "PACKMAT_TARGET forces an instruction set: see `packmat targets`."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Common options")]
    json: bool,
    /// The number of threads [default: one per core]
    #[arg(long, global = true, value_name = "N", help_heading = "Common options", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

#[derive(Subcommand)]
enum Command {
    Pack(commands::pack::Pack),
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

fn run(arguments: Arguments) -> anyhow::Result<Report> {
    Target::from_env().context("PACKMAT_TARGET")?;
    let threads = arguments.threads.map_or(0, usize::from);
    rayon::ThreadPoolBuilder::new().num_threads(threads).build()?.install(|| {
        match arguments.command {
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
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), "packmat", &mut script);
                let text = String::from_utf8(script)?;
                Report::new(text.clone(), &serde_json::json!({ "script": text }))
            }
        }
    })
}

/// Stops with clap's message and status for wrong usage.
fn wrong_usage(message: impl std::fmt::Display) -> ! {
    Arguments::command().error(clap::error::ErrorKind::ValueValidation, message).exit()
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let json = arguments.json;
    let printed = run(arguments).and_then(|report| {
        report.output.map_or(Ok(()), Output::commit)?;
        let text = if json { report.json } else { report.text };
        match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.context("standard output"),
        }
    });
    let Err(error) = printed else { return ExitCode::SUCCESS };
    // With standard error gone too, the status is all that is left to give.
    let _ = writeln!(io::stderr(), "error: {}", visible(&format!("{error:#}")));
    ExitCode::FAILURE
}
