//! Holding back the signals that would leave temporary files behind.

use std::ffi::c_int;
use std::io;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use packmat_tensor::{Error, ErrorKind, Progress};
use signal_hook::{consts, flag};

#[cfg(unix)]
const SIGNALS: [c_int; 3] = [consts::SIGINT, consts::SIGTERM, consts::SIGHUP];
#[cfg(not(unix))]
const SIGNALS: [c_int; 2] = [consts::SIGINT, consts::SIGTERM];

static IS_OURS: AtomicBool = AtomicBool::new(false);
static HANDLED: AtomicBool = AtomicBool::new(false);
static ENDS_AT_ONCE: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Says that the process is one of packmat's commands. In any other, such as Python, the signals are
/// not ours to handle, and a [`Deferral`] does nothing.
pub fn claim() {
    IS_OURS.store(true, Ordering::SeqCst);
}

/// While this lives, a signal does not end the process, but stops the work at its next step. There
/// is one at a time.
pub struct Deferral(());

impl Deferral {
    /// Starts to hold the signals back.
    pub fn start() -> io::Result<Self> {
        ENDS_AT_ONCE.store(false, Ordering::SeqCst);
        if IS_OURS.load(Ordering::SeqCst) && !HANDLED.swap(true, Ordering::SeqCst) {
            for signal in SIGNALS.into_iter().filter(|&signal| !is_ignored(signal)) {
                flag::register_conditional_default(signal, Arc::clone(&ENDS_AT_ONCE))?;
                flag::register(signal, Arc::clone(&INTERRUPTED))?;
            }
        }
        Ok(Self(()))
    }

    /// Fails if a signal has come.
    pub fn check(&self) -> Result<(), Error> {
        Signals.advance(0).continue_value().ok_or_else(|| ErrorKind::Interrupted.into())
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        ENDS_AT_ONCE.store(true, Ordering::SeqCst);
    }
}

/// Stops long work once a signal has been held back.
pub struct Signals;

impl Progress for Signals {
    fn advance(&self, _: u64) -> ControlFlow<()> {
        if INTERRUPTED.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}

/// `nohup` has a process ignore a signal, and a handler would undo that.
#[cfg(unix)]
#[allow(unsafe_code)]
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`. Given no new action, the call only writes the
    // present one into it.
    unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut present) == 0
            && present.sa_sigaction == libc::SIG_IGN
    }
}

#[cfg(not(unix))]
fn is_ignored(_: c_int) -> bool {
    false
}
