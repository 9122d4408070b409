//! Running a command for someone at a terminal.

use std::ffi::OsString;
use std::io::{self, Write};
use std::mem;
use std::ops::ControlFlow;

use anyhow::Context;
use clap::{CommandFactory, Parser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use packmat_console::signals::{self, Signals};
use packmat_console::text;
use packmat_files::{Finished, Job};
use packmat_tensor::{Error, ErrorKind, Progress};

use crate::arguments::Arguments;

/// Is the whole program: it takes the process's signals, prints, and gives the exit status. On wrong
/// usage it ends the process.
pub fn run_in_terminal(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    signals::claim();
    let Err(error) = run_and_print(Arguments::parse_from(arguments)) else { return 0 };
    if let Some(ErrorKind::WrongOptions(message)) = error.downcast_ref().map(Error::kind) {
        Arguments::command().error(clap::error::ErrorKind::ValueValidation, message).exit();
    }
    text::error(&error);
    1
}

fn run_and_print(arguments: Arguments) -> anyhow::Result<()> {
    let wants_json = arguments.json;
    let report = arguments.run()?;
    if let Some(file) = report.output {
        note_all(&file.commit()?);
    }
    let text = if wants_json { report.json } else { report.text };
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("standard output"),
    }
}

pub(crate) fn note_all(notes: &[String]) {
    notes.iter().for_each(|note| text::note(note));
}

/// Runs and commits a job, with its progress and its notes.
pub(crate) fn follow<R>(mut job: Job<R>) -> Result<R, Error> {
    // These come first, since they may be a reason to stop a long run.
    note_all(&mem::take(&mut job.notes));
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%, {eta} left")
        .expect("the template is valid");
    let bar = ProgressBar::new(job.value_count()).with_style(style);
    let mut staged = job.run(&Bar(bar.with_finish(ProgressFinish::AndClear)))?;
    note_all(&mem::take(&mut staged.notes));
    let Finished { report, notes, .. } = staged.commit()?;
    note_all(&notes);
    Ok(report)
}

/// Draws on standard error, and only if that is a terminal. Ctrl-C stops the work through it.
struct Bar(ProgressBar);

impl Progress for Bar {
    fn advance(&self, values: u64) -> ControlFlow<()> {
        self.0.inc(values);
        Signals.advance(values)
    }
}
