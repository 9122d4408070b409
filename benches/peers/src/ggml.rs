//! ggml's products, through `shim.cpp`.

use std::ffi::{CStr, c_char, c_void};

use packmat_benches::best_seconds;
use packmat_benches::inputs::COLD_BYTES;

use crate::contenders::{BUDGET, Contender};

unsafe extern "C" {
    pub safe fn shim_has_avx2() -> i32;
    pub safe fn shim_has_avx512() -> i32;
    fn shim_weights(
        kind: *const c_char,
        repack: bool,
        values: *mut f32,
        rows: usize,
        cols: usize,
        bytes: usize,
        count: &mut usize,
    ) -> *mut c_void;
    fn shim_free_weights(weights: *mut c_void);
    fn shim_graph(
        weights: *mut c_void,
        x: *const f32,
        batch: usize,
        products: usize,
        distinct: usize,
        threads: i32,
    ) -> *mut c_void;
    fn shim_run(graph: *mut c_void);
    fn shim_finish(graph: *mut c_void, y: *mut f32);
}

struct Weights(*mut c_void);

impl Drop for Weights {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `shim_weights`, and nothing else frees it.
        unsafe { shim_free_weights(self.0) }
    }
}

pub fn contender(
    kind: &CStr,
    bits: f64,
    repack: bool,
    [rows, cols]: [usize; 2],
    weights: &[f32],
) -> Option<Contender> {
    let (mut decoded, mut copies) = (weights[..rows * cols].to_vec(), 0);
    // SAFETY: `decoded` holds `rows * cols` values.
    let handle = unsafe {
        shim_weights(
            kind.as_ptr(),
            repack,
            decoded.as_mut_ptr(),
            rows,
            cols,
            COLD_BYTES,
            &mut copies,
        )
    };
    let weights = (!handle.is_null()).then(|| Weights(handle))?;
    Some(Contender {
        library: "ggml",
        kind: kind.to_string_lossy().to_uppercase() + if repack { " repacked" } else { "" },
        bits,
        copies,
        decoded,
        run: Box::new(move |round, y| {
            let (weights, threads) = (&weights, rayon::current_num_threads() as i32);
            assert!(
                round.x.len() == round.batch * cols
                    && y.len() == round.batch * rows
                    && round.distinct <= copies
            );
            // SAFETY: the sizes were just checked, and the graph is used only until it is finished.
            let seconds = unsafe {
                let graph = shim_graph(
                    weights.0,
                    round.x.as_ptr(),
                    round.batch,
                    round.products,
                    round.distinct,
                    threads,
                );
                let seconds = best_seconds(BUDGET, || shim_run(graph));
                shim_finish(graph, y.as_mut_ptr());
                seconds
            };
            // OpenMP's threads spin on for a while, and would slow the next contender.
            std::thread::sleep(std::time::Duration::from_millis(if threads > 1 { 10 } else { 0 }));
            seconds
        }),
    })
}
