//! The progress bar, and output files that Ctrl-C does not leave behind.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use packmat_tensor::{AtomicFile, Error, ErrorKind, Progress};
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
        if INTERRUPTED.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}

/// From now on a signal stops the work at its next step, so that temporary files are removed.
pub(crate) fn catch_interrupts() -> anyhow::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

/// Replaces the file at `path` with what `write` writes, or leaves it as it was.
pub(crate) fn write_file<T>(
    path: &Path,
    write: impl FnOnce(&mut AtomicFile) -> Result<T, Error>,
) -> anyhow::Result<T> {
    catch_interrupts()?;
    let replace = || -> Result<T, Error> {
        let mut file = AtomicFile::create(path)?;
        let result = write(&mut file)?;
        if INTERRUPTED.load(Ordering::Relaxed) {
            return Err(ErrorKind::Interrupted.into());
        }
        file.commit()?;
        Ok(result)
    };
    Ok(replace().map_err(|error| {
        if matches!(error.kind(), ErrorKind::Io(_)) { error.in_file(path) } else { error }
    })?)
}
