//! The progress bar, through which Ctrl-C stops the work.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use packmat_tensor::Progress;
use signal_hook::consts::{SIGINT, SIGTERM};

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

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
        if interrupted() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

/// From now on a signal stops the work at its next step, so that temporary files are removed.
pub(crate) fn catch_interrupts() -> anyhow::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

pub(crate) fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}
