//! Showing the steps of a long job as parts of one whole.

use std::ops::ControlFlow;
use std::sync::Mutex;

use packmat_tensor::{ErrorKind, Progress};

use crate::Result;

/// Tells `progress` that `count` more are done, and fails if it asks to stop.
pub fn advance(progress: &dyn Progress, count: u64) -> Result<()> {
    let stop = || packmat_tensor::Error::from(ErrorKind::Interrupted).into();
    progress.advance(count).continue_value().ok_or_else(stop)
}

/// The progress of one step, which counts in units of its own.
pub struct Portion<'a> {
    whole: &'a dyn Progress,
    /// What the step is worth to the whole.
    worth: u64,
    units: u64,
    done: Mutex<u64>,
}

impl<'a> Portion<'a> {
    /// For a step of so many `units`, which advances the `whole` by `worth`.
    pub fn new(whole: &'a dyn Progress, worth: u64, units: u64) -> Self {
        Self { whole, worth, units: units.max(1), done: Mutex::new(0) }
    }

    /// Counts whatever is left.
    pub fn finish(&self) -> Result<()> {
        advance(self, self.units)
    }
}

impl Progress for Portion<'_> {
    fn advance(&self, units: u64) -> ControlFlow<()> {
        let worth_of =
            |done: u64| (u128::from(done) * u128::from(self.worth) / u128::from(self.units)) as u64;
        let mut done = self.done.lock().expect("nothing panics while it is held");
        let before = worth_of(*done);
        *done = self.units.min(done.saturating_add(units));
        let more = worth_of(*done) - before;
        drop(done);
        self.whole.advance(more)
    }
}
