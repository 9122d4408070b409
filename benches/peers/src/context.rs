//! How fast packmat and ik_llama.cpp read a long prompt, and generate after it.

use std::time::Instant;

use packmat_kernels::with_ready_threads;
use packmat_llm::{CacheType, Model, Precision, Sequence};
use serde_json::json;

use crate::engines::{Engine, PROMPT_TOKENS, PeerEngine, Setup};
use crate::generation::{REST, arbitrary_tokens};
use crate::shim::Fork;

/// It prints a line for each setup of each, in turns.
pub fn race(file: &str, prompt: usize, generated: usize) {
    let tokens = arbitrary_tokens(prompt + generated);
    let report = |library: &str, speeds: [f64; 2]| {
        println!("{}", json!({ "library": library, "speeds": speeds }))
    };
    let model = Model::open(file, Precision::Int8).unwrap();
    for (cache, has_byte_cache) in [(CacheType::F16, false), (CacheType::I8, true)] {
        for repack in [true, false] {
            let setup = Setup { repack, has_byte_cache, ..Setup::DEFAULT_OF_LLAMA_CPP };
            let mut ik =
                PeerEngine::open(Fork::Ik, file, tokens.len(), rayon::current_num_threads(), setup);
            report(Fork::Ik.engine_name(), speeds(&mut ik, &tokens, prompt));
            std::thread::sleep(REST);
            let mut ours = Sequence::new(&model, cache).unwrap();
            report("packmat", with_ready_threads(|| speeds(&mut ours, &tokens, prompt)));
        }
    }
}

fn speeds(engine: &mut dyn Engine, tokens: &[u32], prompt: usize) -> [f64; 2] {
    [(0..prompt, PROMPT_TOKENS), (prompt..tokens.len(), 1)].map(|(positions, batch)| {
        let start = Instant::now();
        for (part, position) in
            tokens[positions.clone()].chunks(batch).zip(positions.clone().step_by(batch))
        {
            engine.read(part, position);
        }
        positions.len() as f64 / start.elapsed().as_secs_f64()
    })
}
