//! Borrowing the threads of the OpenMP runtime that torch has loaded.
//!
//! GNU's runtime, LLVM's and Intel's all have the function that GCC calls for a parallel region.

#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::num::NonZeroUsize;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use packmat_kernels::Threads;
use pyo3::prelude::*;

type GompParallel = unsafe extern "C" fn(
    body: unsafe extern "C" fn(*mut c_void),
    argument: *mut c_void,
    threads: c_uint,
    flags: c_uint,
);

static PARALLEL: OnceLock<Option<GompParallel>> = OnceLock::new();

#[pyfunction]
pub(crate) fn find_openmp(library: PathBuf) -> bool {
    PARALLEL.get_or_init(|| parallel_of(&library)).is_some()
}

/// A team of the runtime's threads.
pub(crate) struct Team {
    parallel: GompParallel,
    size: NonZeroUsize,
}

impl Team {
    /// There is none unless [`find_openmp`] has succeeded.
    pub(crate) fn of(size: NonZeroUsize) -> Option<Self> {
        PARALLEL.get()?.map(|parallel| Self { parallel, size })
    }
}

#[cfg(unix)]
fn parallel_of(library: &Path) -> Option<GompParallel> {
    use std::os::unix::ffi::OsStrExt;

    let library = std::ffi::CString::new(library.as_os_str().as_bytes()).ok()?;
    // SAFETY: the name ends in a zero, and `RTLD_NOLOAD` runs no code of a library that is not loaded.
    let handle = unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if handle.is_null() {
        return None;
    }
    // SAFETY: the handle is valid and never closed, so the function stays. Its type is fixed by
    // GCC's ABI, and a null pointer is `None`.
    unsafe { std::mem::transmute(libc::dlsym(handle, c"GOMP_parallel".as_ptr())) }
}

#[cfg(not(unix))]
fn parallel_of(_library: &Path) -> Option<GompParallel> {
    None
}

struct Region<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    started: AtomicUsize,
    has_panicked: AtomicBool,
}

impl Threads for Team {
    fn count(&self) -> usize {
        self.size.get()
    }

    fn run(&self, work: &(dyn Fn(usize) + Sync)) {
        unsafe extern "C" fn body(region: *mut c_void) {
            // SAFETY: it is the `Region` below, which is `Sync` and outlives the parallel region.
            let region = unsafe { &*region.cast::<Region<'_>>() };
            let thread = region.started.fetch_add(1, Ordering::Relaxed);
            // Unwinding into the runtime would end the process.
            if panic::catch_unwind(AssertUnwindSafe(|| (region.work)(thread))).is_err() {
                region.has_panicked.store(true, Ordering::Relaxed);
            }
        }

        let region = Region { work, started: 0.into(), has_panicked: false.into() };
        let threads = c_uint::try_from(self.size.get()).unwrap_or(1);
        // SAFETY: the runtime calls `body` with the argument on each thread, and returns after all have.
        unsafe { (self.parallel)(body, (&raw const region).cast_mut().cast(), threads, 0) };
        assert!(!region.has_panicked.into_inner(), "a task of the product panicked");
    }
}
