//! A plug-in that gives llama.cpp packmat's products.
//!
//! A backend of ggml's usually computes its own pieces of a graph. But it is lent no threads, so its own
//! would fight those of llama.cpp, and each layer would change backends ten times. This plug-in instead
//! works inside the CPU's backend:
//!
//! 1. `host` finds the ggml that is running, and checks that it is the one of the headers.
//! 2. `backend` puts a function of its own in front of the one with which a CPU backend computes graphs.
//! 3. `graph` gives the CPU backend a copy of each graph, in which ggml's custom operation stands in for
//!    the products that `product` understands and `advantage` expects to be faster.
//! 4. `team` lends the threads that arrive in such an operation to packmat's engine.
//!
//! So all else stays with ggml, on the same threads and the same device. The plug-in's own `device` is
//! there for `placement`, which keeps llama.cpp from repacking the weights, and for ggml's tests.

#![allow(unsafe_code)]

#[cfg(has_headers)]
mod plugin;
#[cfg_attr(not(has_headers), allow(dead_code, reason = "its tests need no llama.cpp"))]
mod team;

use std::fmt::Display;
use std::io::Write;

/// It goes to standard error, since ggml's log may be silenced or not to be trusted.
fn tell(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "packmat: {message}");
}

#[cfg(not(has_headers))]
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> *mut std::ffi::c_void {
    tell("the plug-in is off, because LLAMA_CPP_DIR was not set when it was built");
    std::ptr::null_mut()
}
