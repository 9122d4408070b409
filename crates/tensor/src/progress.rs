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

pub(crate) fn report(progress: &dyn Progress, values: usize) -> Result<(), Error> {
    progress.advance(values as u64).continue_value().ok_or_else(|| ErrorKind::Interrupted.into())
}
