//! Running a command for someone at a terminal.

use std::ffi::OsString;
use std::io::{self, Write};
use std::ops::ControlFlow;

use anyhow::Context;
use clap::Parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use packmat_console::signals::{self, Signals};
use packmat_console::text;
use packmat_tensor::Progress;

use crate::{Arguments, Host};

/// Is the whole program: it takes the process's signals, prints, and gives the exit status. On wrong
/// usage it ends the process.
pub fn run_in_terminal(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    signals::claim();
    let Err(error) = run_and_print(Arguments::parse_from(arguments)) else { return 0 };
    if let Some(wrong_usage) = error.downcast_ref::<clap::Error>() {
        wrong_usage.exit();
    }
    text::error(&error);
    1
}

fn run_and_print(arguments: Arguments) -> anyhow::Result<()> {
    let wants_json = arguments.json;
    let mut report = arguments.run(&Terminal)?;
    report.commit(&Terminal)?;
    let text = if wants_json { report.json } else { report.text };
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("standard output"),
    }
}

struct Terminal;

impl Host for Terminal {
    fn note(&self, text: &str) {
        text::note(text);
    }

    fn watch(&self, values: u64) -> Box<dyn Progress> {
        let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%, {eta} left")
            .expect("the template is valid");
        let bar = ProgressBar::new(values).with_style(style);
        Box::new(Bar(bar.with_finish(ProgressFinish::AndClear)))
    }
}

/// Draws on standard error, and only if that is a terminal. Ctrl-C stops the work through it.
struct Bar(ProgressBar);

impl Progress for Bar {
    fn advance(&self, values: u64) -> ControlFlow<()> {
        self.0.inc(values);
        Signals.advance(values)
    }
}
