//! Whole models, run by packmat, llama.cpp and ik_llama.cpp.

use std::ffi::{CString, c_char, c_void};
use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use packmat_formats::gguf;
use packmat_llm::Sequence;
use packmat_tensor::{Codec, PackOptions, Store};

use crate::shim::Fork;

type Quantize = unsafe extern "C" fn(
    f32_path: *const c_char,
    q8_path: *const c_char,
    q4_path: *const c_char,
) -> bool;
type Open = unsafe extern "C" fn(
    path: *const c_char,
    context_tokens: i32,
    threads: i32,
    repack: bool,
    flash_attention: bool,
    has_byte_cache: bool,
) -> *mut c_void;
type Read = unsafe extern "C" fn(
    context: *mut c_void,
    tokens: *const u32,
    count: i32,
    position: i32,
) -> *const f32;
type Step = unsafe extern "C" fn(
    context: *mut c_void,
    tokens: *const u32,
    count: i32,
    position: i32,
) -> bool;

pub const PROMPT_TOKENS: usize = 512;
/// What [`quantize`] writes, as `NAME.gguf`.
pub const KINDS: [&str; 2] = ["Q8_0", "Q4_0"];

pub trait Engine: Send {
    /// Reads `tokens` from `position` on, and gives the logits after the last. Position 0 starts anew.
    fn read(&mut self, tokens: &[u32], position: usize) -> Vec<f32>;
}

impl Engine for Sequence<'_> {
    fn read(&mut self, tokens: &[u32], position: usize) -> Vec<f32> {
        self.truncate(position);
        Sequence::read(self, tokens).unwrap()
    }
}

/// The choices that a peer's speed depends on.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub repack: bool,
    pub flash_attention: bool,
    /// Whether keys and values are in `q8_0`, and not in f16. That pays only in a long context.
    pub has_byte_cache: bool,
}

impl Setup {
    pub const DEFAULT_OF_LLAMA_CPP: Self =
        Self { repack: true, flash_attention: true, has_byte_cache: false };
    pub const ALL: [Self; 4] = [
        Self::DEFAULT_OF_LLAMA_CPP,
        Self { flash_attention: false, ..Self::DEFAULT_OF_LLAMA_CPP },
        Self { repack: false, ..Self::DEFAULT_OF_LLAMA_CPP },
        Self { repack: false, flash_attention: false, ..Self::DEFAULT_OF_LLAMA_CPP },
    ];
}

pub struct PeerEngine {
    fork: Fork,
    context: *mut c_void,
    vocabulary: usize,
}

// SAFETY: a context belongs to no thread, and `read` borrows it alone.
unsafe impl Send for PeerEngine {}

impl PeerEngine {
    pub fn open(
        fork: Fork,
        file: &str,
        context_tokens: usize,
        threads: usize,
        setup: Setup,
    ) -> Self {
        let store = packmat_formats::open(file, &Default::default()).unwrap();
        let vocabulary = store.get("token_embd.weight").unwrap().shape()[0];
        let path = CString::new(file).unwrap();
        // SAFETY: that is its type, and the path ends in NUL.
        let context = unsafe {
            let open = fork.load().function::<Open>("shim_open");
            open(
                path.as_ptr(),
                context_tokens as i32,
                threads as i32,
                setup.repack,
                setup.flash_attention,
                setup.has_byte_cache,
            )
        };
        assert!(!context.is_null(), "{} does not load {file}", fork.engine_name());
        Self { fork, context, vocabulary }
    }

    /// Reads one token of each of up to eight sequences. Only ik_llama.cpp's shim has this.
    pub fn step(&mut self, tokens: &[u32], position: usize) {
        // SAFETY: that is its type, and the context is never freed.
        assert!(unsafe {
            let step = self.fork.load().function::<Step>("shim_step");
            step(self.context, tokens.as_ptr(), tokens.len() as i32, position as i32)
        });
    }
}

impl Engine for PeerEngine {
    fn read(&mut self, tokens: &[u32], position: usize) -> Vec<f32> {
        // SAFETY: that is its type, the context is never freed, and there is a logit for each row of
        // the embedding.
        unsafe {
            let read = self.fork.load().function::<Read>("shim_read");
            let logits = read(self.context, tokens.as_ptr(), tokens.len() as i32, position as i32);
            assert!(!logits.is_null(), "{} failed to read", self.fork.engine_name());
            std::slice::from_raw_parts(logits, self.vocabulary).to_vec()
        }
    }
}

/// Has llama.cpp quantize a packed model to each of [`KINDS`], in the current folder.
pub fn quantize(model: &Path) {
    let exact = tempfile::NamedTempFile::new().unwrap();
    let options = PackOptions::default().codec(Codec::F32);
    let converted = gguf::convert(&Store::open(model).unwrap(), &options).unwrap();
    let file = BufWriter::new(File::create(&exact).unwrap());
    gguf::pack(&converted.store, file, &converted.options, &()).unwrap();

    let exact_path = CString::new(exact.path().to_str().unwrap()).unwrap();
    let [q8, q4] = KINDS.map(|kind| CString::new(format!("{kind}.gguf")).unwrap());
    // SAFETY: that is its type, and the paths end in NUL.
    assert!(unsafe {
        Fork::Llama.load().function::<Quantize>("shim_quantize")(
            exact_path.as_ptr(),
            q8.as_ptr(),
            q4.as_ptr(),
        )
    });
}
