//! Watching and stopping long work.

use std::ops::ControlFlow;

use crate::{Error, ErrorKind};

/// Told about work on a whole model as it goes. `()` ignores it.
pub trait Progress: Sync {
    /// Another `values` tensor values are done. `Break` stops the work with an error.
    fn advance(&self, values: u64) -> ControlFlow<()>;
}

impl Progress for () {
    fn advance(&self, _: u64) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

/// For a first look at values that are counted later. It can still be stopped.
pub(crate) struct Uncounted<'a>(pub(crate) &'a dyn Progress);

impl Progress for Uncounted<'_> {
    fn advance(&self, _: u64) -> ControlFlow<()> {
        self.0.advance(0)
    }
}

pub(crate) fn report(progress: &dyn Progress, values: usize) -> Result<(), Error> {
    progress.advance(values as u64).continue_value().ok_or_else(|| ErrorKind::Interrupted.into())
}
