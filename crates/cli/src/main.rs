//! The `packmat` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    packmat_cli::run_in_terminal(std::env::args_os()).into()
}
