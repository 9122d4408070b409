//! Loads the libraries that `cargo xtask bench-peers` builds from `shim/`.

use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::{Library, Symbol};

/// A library that is built on ggml.
#[derive(Clone, Copy, PartialEq)]
pub enum Fork {
    Llama,
    Ik,
}

impl Fork {
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "ggml",
            Self::Ik => "ik_llama.cpp",
        }
    }

    /// The name of the whole program.
    pub fn engine_name(self) -> &'static str {
        match self {
            Self::Llama => "llama.cpp",
            Self::Ik => "ik_llama.cpp",
        }
    }

    pub fn load(self) -> Shim {
        static LOADED: [OnceLock<Shim>; 2] = [const { OnceLock::new() }; 2];
        *LOADED[self as usize].get_or_init(|| self.open())
    }

    fn open(self) -> Shim {
        let builds = std::env::var_os("PEER_BUILDS").expect("run `cargo xtask bench-peers`");
        let folder = match self {
            Self::Llama => "llama",
            Self::Ik => "ik",
        };
        let path = PathBuf::from(builds).join(folder).join("libshim.so");
        // SAFETY: the library is our own shim, whose initialisers are only those of ggml.
        let library = unsafe { Library::new(path) }.unwrap();
        Shim(Box::leak(Box::new(library)))
    }
}

/// It is never unloaded, because OpenMP's threads outlive each call.
#[derive(Clone, Copy)]
pub struct Shim(&'static Library);

impl Shim {
    /// # Safety
    ///
    /// `F` must be the type of the function in `shim/`.
    pub unsafe fn function<F>(self, name: &str) -> Symbol<'static, F> {
        // SAFETY: the caller vouches for the type.
        unsafe { self.0.get(name.as_bytes()) }.unwrap()
    }

    pub fn has_avx512(self) -> bool {
        // SAFETY: that is its type.
        unsafe { self.function::<extern "C" fn() -> i32>("shim_has_avx512")() != 0 }
    }
}
