//! Long work, with its notes, its progress and Ctrl-C.
//!
//! Python handles signals only on its main thread, and only when that asks. So the work goes to
//! another thread, and the calling one sleeps without the GIL. Now and then it wakes, looks for
//! signals, and shows how far the work has come.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;
use std::{panic, thread};

use packmat_console::text::visible;
use packmat_tensor::Progress;
use pyo3::prelude::*;

use crate::errors::to_python;

const BETWEEN_LOOKS: Duration = Duration::from_millis(50);

/// Runs `work` on `total` values, and calls the method `show_progress` of `watcher` meanwhile. Any
/// exception, of that or of a signal, stops the work and is raised once that has cleaned up.
pub(crate) fn watch<T: Send>(
    watcher: &Bound<'_, PyAny>,
    total: u64,
    work: impl FnOnce(&dyn Progress) -> anyhow::Result<T> + Send,
) -> PyResult<T> {
    let relay = &Relay { total, ..Relay::default() };
    // Nothing is sent: the channel closes when the work ends, however it does.
    let (is_working, ending) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, move || {
            let _is_working = is_working;
            work(relay)
        })?;
        let relayed = relay.show_until(ending, watcher);
        relay.must_stop.store(true, Relaxed);
        let outcome = watcher.py().detach(|| worker.join());
        relayed?;
        outcome.unwrap_or_else(|cause| panic::resume_unwind(cause)).map_err(to_python)
    })
}

/// It fails if the user has made such warnings errors.
pub(crate) fn note_all(watcher: &Bound<'_, PyAny>, notes: &[String]) -> PyResult<()> {
    notes.iter().try_for_each(|note| watcher.call_method1("note", (visible(note),)).map(drop))
}

#[derive(Default)]
struct Relay {
    done: AtomicU64,
    total: u64,
    must_stop: AtomicBool,
}

impl Relay {
    fn show_until(
        &self,
        mut ending: mpsc::Receiver<()>,
        watcher: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        loop {
            let ending = &mut ending;
            let waited = watcher.py().detach(move || ending.recv_timeout(BETWEEN_LOOKS));
            watcher.py().check_signals()?;
            if waited != Err(mpsc::RecvTimeoutError::Timeout) {
                return Ok(());
            }
            let progress = (self.done.load(Relaxed), self.total);
            watcher.call_method1("show_progress", progress)?;
        }
    }
}

impl Progress for Relay {
    fn advance(&self, values: u64) -> ControlFlow<()> {
        self.done.fetch_add(values, Relaxed);
        if self.must_stop.load(Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}
