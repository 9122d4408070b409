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

/// The values that are held in memory at a time.
pub(crate) const PIECE: usize = 1 << 22;
/// The values that one thread works on at a time: whole groups of every codec, and few enough to
/// stay in its cache between steps.
pub(crate) const TASK: usize = 1 << 15;

/// `0..count` in ranges of `len`.
pub(crate) fn ranges(count: usize, len: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..count).step_by(len).map(move |start| start..count.min(start + len))
}
