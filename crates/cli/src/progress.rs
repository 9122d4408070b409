//! The progress bar, through which Ctrl-C stops the work.

use std::ops::ControlFlow;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use packmat_console::signals::Signals;
use packmat_tensor::Progress;

/// Draws on standard error, and only if that is a terminal.
pub(crate) struct Bar(ProgressBar);

impl Bar {
    pub(crate) fn new(values: u64) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%, {eta} left")?;
        Ok(Self(ProgressBar::new(values).with_style(style).with_finish(ProgressFinish::AndClear)))
    }
}

impl Progress for Bar {
    fn advance(&self, values: u64) -> ControlFlow<()> {
        self.0.inc(values);
        Signals.advance(values)
    }
}
