//! The types of ggml and of ik_llama.cpp, as contenders in the race of products.

use std::time::Duration;

use packmat_benches::best_seconds;
use packmat_benches::inputs::COLD_BYTES;

use crate::contenders::{BUDGET, Contender, Width};
use crate::ggml::{Layout, Weights};
use crate::shim::Fork;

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

/// Every type of both libraries that has `width` and can hold the matrix, in every layout.
pub fn all(width: Width, shape: [usize; 2], weights: &[f32]) -> Vec<Contender> {
    let as_stored = LLAMA_TYPES.map(|kind| Layout::stored(Fork::Llama, kind));
    let repacked = LLAMA_TYPES.map(Layout::repacked);
    // ik_llama.cpp multiplies this type only with AVX-512's own instructions.
    let runs = |kind: &&str| *kind != "BF16_R16" || Fork::Ik.load().has_avx512();
    let ik = IK_TYPES.into_iter().filter(runs).map(|kind| Layout::stored(Fork::Ik, kind));
    let layouts = as_stored.into_iter().chain(repacked).chain(ik);
    let layouts = layouts.filter(|layout| Width::of(layout.kind.bits_per_weight(2048)) == width);
    layouts.filter_map(|layout| contender(layout, shape, weights)).collect()
}

pub fn contender(layout: Layout, [rows, cols]: [usize; 2], values: &[f32]) -> Option<Contender> {
    let mut decoded = values[..rows * cols].to_vec();
    let weights = Weights::new(layout, [rows, cols], &mut decoded, COLD_BYTES)?;
    Some(Contender {
        library: layout.kind.fork.name(),
        kind: layout.to_string(),
        bits: layout.kind.bits_per_weight(cols),
        bound: Contender::PEER_BOUND,
        copies: weights.copies(),
        decoded,
        run: Box::new(move |round, y| {
            let graph = weights.graph(round);
            let seconds = best_seconds(BUDGET, || graph.run());
            graph.finish(y);
            // OpenMP's threads spin on for a while, and would slow the next contender.
            if rayon::current_num_threads() > 1 {
                std::thread::sleep(Duration::from_millis(10));
            }
            seconds
        }),
    })
}
