//! The products of ggml and of ik_llama.cpp, through `shim/products.cpp`.

use std::ffi::{CString, c_char, c_void};
use std::time::Duration;

use packmat_benches::best_seconds;
use packmat_benches::inputs::COLD_BYTES;

use crate::contenders::{BUDGET, Contender};
use crate::shim::{Fork, Shim};

type NewWeights = unsafe extern "C" fn(
    kind: *const c_char,
    repack: bool,
    values: *mut f32,
    rows: usize,
    cols: usize,
    bytes: usize,
    count: &mut usize,
    bytes_each: &mut usize,
) -> *mut c_void;
type NewGraph = unsafe extern "C" fn(
    weights: *mut c_void,
    x: *const f32,
    batch: usize,
    products: usize,
    distinct: usize,
    threads: i32,
) -> *mut c_void;
type WithHandle = unsafe extern "C" fn(*mut c_void);
type Finish = unsafe extern "C" fn(graph: *mut c_void, y: *mut f32);

const LLAMA_TYPES: [&str; 6] = ["F16", "Q8_0", "Q4_0", "Q4_K", "IQ4_NL", "IQ4_XS"];
const IK_TYPES: [&str; 14] = [
    "BF16_R16",
    "Q8_0",
    "Q8_0_R8",
    "Q8_K_R8",
    "Q8_K_R16",
    "Q8_KV_R8",
    "Q4_0",
    "Q4_0_R8",
    "Q4_K",
    "Q4_K_R4",
    "IQ4_NL_R4",
    "IQ4_XS",
    "IQ4_XS_R8",
    "IQ4_KS_R4",
];

/// Every type of both libraries that can hold the matrix, in every layout.
pub fn contenders(shape: [usize; 2], weights: &[f32]) -> Vec<Contender> {
    let as_stored = LLAMA_TYPES.map(|kind| (Fork::Llama, kind, false));
    let repacked = LLAMA_TYPES.map(|kind| (Fork::Llama, kind, true));
    // ik_llama.cpp multiplies this type only with AVX-512's own instructions.
    let runs = |kind: &&str| *kind != "BF16_R16" || Fork::Ik.load().has_avx512();
    let ik = IK_TYPES.into_iter().filter(runs).map(|kind| (Fork::Ik, kind, false));
    let all = as_stored.into_iter().chain(repacked).chain(ik);
    all.filter_map(|(fork, kind, repack)| contender(fork, kind, repack, shape, weights)).collect()
}

struct Weights {
    shim: Shim,
    handle: *mut c_void,
}

impl Drop for Weights {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `shim_weights`, and nothing else frees it.
        unsafe { self.shim.function::<WithHandle>("shim_free_weights")(self.handle) }
    }
}

fn contender(
    fork: Fork,
    kind: &str,
    repack: bool,
    [rows, cols]: [usize; 2],
    weights: &[f32],
) -> Option<Contender> {
    let shim = fork.load();
    let name = CString::new(kind).unwrap();
    let mut decoded = weights[..rows * cols].to_vec();
    let mut copies = 0;
    let mut bytes_each = 0;
    // SAFETY: `decoded` holds `rows * cols` values.
    let handle = unsafe {
        shim.function::<NewWeights>("shim_weights")(
            name.as_ptr(),
            repack,
            decoded.as_mut_ptr(),
            rows,
            cols,
            COLD_BYTES,
            &mut copies,
            &mut bytes_each,
        )
    };
    let weights = (!handle.is_null()).then(|| Weights { shim, handle })?;
    Some(Contender {
        library: fork.name(),
        kind: format!("{kind}{}", if repack { " repacked" } else { "" }),
        bits: 8.0 * bytes_each as f64 / (rows * cols) as f64,
        bound: Contender::PEER_BOUND,
        copies,
        decoded,
        run: Box::new(move |round, y| {
            let weights = &weights;
            let threads = rayon::current_num_threads() as i32;
            assert!(round.x.len() == round.batch * cols && y.len() == round.batch * rows);
            assert!(round.distinct <= copies);
            // SAFETY: the sizes were just checked, and the graph is used only until it is finished.
            let seconds = unsafe {
                let graph = shim.function::<NewGraph>("shim_graph")(
                    weights.handle,
                    round.x.as_ptr(),
                    round.batch,
                    round.products,
                    round.distinct,
                    threads,
                );
                let run = shim.function::<WithHandle>("shim_run");
                let seconds = best_seconds(BUDGET, || run(graph));
                shim.function::<Finish>("shim_finish")(graph, y.as_mut_ptr());
                seconds
            };
            // OpenMP's threads spin on for a while, and would slow the next contender.
            std::thread::sleep(Duration::from_millis(if threads > 1 { 10 } else { 0 }));
            seconds
        }),
    })
}
