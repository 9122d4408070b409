//! Borrowing the threads of the OpenMP runtime that torch has loaded.
//!
//! GNU's runtime, LLVM's and Intel's all have the function that GCC calls for a parallel region.

#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::num::NonZeroUsize;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use packmat_kernels::Team;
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

/// There is none unless [`find_openmp`] has succeeded.
pub(crate) fn team(threads: NonZeroUsize) -> Option<Team> {
    PARALLEL.get()?.map(|_| Team { size: threads.get(), on_each_thread })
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
    work: &'a (dyn Fn() + Sync),
    has_panicked: AtomicBool,
}

fn on_each_thread(threads: usize, work: &(dyn Fn() + Sync)) {
    unsafe extern "C" fn body(region: *mut c_void) {
        // SAFETY: it is the `Region` below, which is `Sync` and outlives the parallel region.
        let region = unsafe { &*region.cast::<Region<'_>>() };
        // Unwinding into the runtime would end the process.
        if panic::catch_unwind(AssertUnwindSafe(region.work)).is_err() {
            region.has_panicked.store(true, Ordering::Relaxed);
        }
    }

    let Some(Some(parallel)) = PARALLEL.get() else { return work() };
    let region = Region { work, has_panicked: AtomicBool::new(false) };
    let threads = c_uint::try_from(threads).unwrap_or(1);
    // SAFETY: the runtime calls `body` with the argument on each thread, and returns after all have.
    unsafe { parallel(body, (&raw const region).cast_mut().cast(), threads, 0) };
    assert!(!region.has_panicked.into_inner(), "a task of the product panicked");
}
