//! How fast whole models read a prompt and generate.

use std::time::{Duration, Instant};

use packmat_kernels::with_ready_threads;
use packmat_llm::{CacheType, Model, Precision, Sequence};
use serde_json::json;

use crate::engines::{Engine, KINDS, PROMPT_TOKENS, PeerEngine, Setup};
use crate::shim::Fork;

const GENERATED_TOKENS: usize = 64;
/// Contenders take turns, so that a slow moment of the machine does not single one out.
const TURNS: usize = 5;
/// After so many turns, a peer's setup is dropped if it has less than this share of another's speeds.
const TRIAL_TURNS: usize = 1;
const HOPELESS: f64 = 0.85;
/// OpenMP's threads spin for a while after their work.
pub const REST: Duration = Duration::from_millis(30);
/// How far a peer's logits may lie from packmat's on the same file. Both round their activations.
const MOST_RELATIVE_GAP: f32 = 0.2;

struct Contender<'a> {
    file: &'a str,
    /// There is none for packmat.
    peer: Option<(Fork, Setup)>,
    engine: Box<dyn Engine + 'a>,
    /// The best tokens per second, of the prompt and of generation.
    speeds: [f64; 2],
}

impl Contender<'_> {
    fn take_turn(&mut self, tokens: &[u32]) {
        std::thread::sleep(REST);
        let engine = &mut *self.engine;
        let mut measure = || [prompt_speed(engine, tokens), generation_speed(engine, tokens)];
        let speeds = if self.peer.is_some() { measure() } else { with_ready_threads(measure) };
        self.speeds = [0, 1].map(|task| self.speeds[task].max(speeds[task]));
    }

    fn library(&self) -> &'static str {
        self.peer.map_or("packmat", |(fork, _)| fork.engine_name())
    }

    fn is_hopeless_beside(&self, other: &Self) -> bool {
        (self.file, self.library()) == (other.file, other.library())
            && (0..2).all(|task| self.speeds[task] < HOPELESS * other.speeds[task])
    }
}

/// Which tokens are read makes no difference to the peers' speed, and little to packmat's.
pub fn arbitrary_tokens(count: usize) -> Vec<u32> {
    (0..count as u32).map(|index| 300 + index * 7919 % 9000).collect()
}

fn prompt_speed(engine: &mut dyn Engine, tokens: &[u32]) -> f64 {
    let start = Instant::now();
    engine.read(tokens, 0);
    tokens.len() as f64 / start.elapsed().as_secs_f64()
}

fn generation_speed(engine: &mut dyn Engine, tokens: &[u32]) -> f64 {
    engine.read(&tokens[..1], 0);
    let start = Instant::now();
    for position in 1..=GENERATED_TOKENS {
        engine.read(&tokens[position..=position], position);
    }
    GENERATED_TOKENS as f64 / start.elapsed().as_secs_f64()
}

pub fn relative_gap(values: &[f32], expected: &[f32]) -> f32 {
    let noise: f32 = values.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (noise / expected.iter().map(|value| value.powi(2)).sum::<f32>()).sqrt()
}

/// packmat runs all `files`, and the peers those that are GGUF files.
pub fn race(files: &[&str]) {
    let tokens = arbitrary_tokens(PROMPT_TOKENS);
    let models =
        Vec::from_iter(files.iter().map(|file| Model::open(file, Precision::Int8).unwrap()));
    let mut contenders = Vec::new();
    for (&file, model) in files.iter().zip(&models) {
        let mut ours = Sequence::new(model, CacheType::F16).unwrap();
        let expected = ours.read(&tokens[..GENERATED_TOKENS]).unwrap();
        contenders.push(Contender { file, peer: None, engine: Box::new(ours), speeds: [0.0; 2] });
        for fork in [Fork::Llama, Fork::Ik].into_iter().filter(|_| file.ends_with(".gguf")) {
            for setup in Setup::ALL {
                let mut engine = Box::new(PeerEngine::open(
                    fork,
                    file,
                    PROMPT_TOKENS,
                    rayon::current_num_threads(),
                    setup,
                ));
                let gap = relative_gap(&engine.read(&tokens[..GENERATED_TOKENS], 0), &expected);
                if gap.is_nan() || gap > MOST_RELATIVE_GAP {
                    // Its logits for Granite-MoE are wrong in every setup, though it does all the work.
                    assert!(fork == Fork::Ik, "llama.cpp with {setup:?} is off by {gap}");
                    eprintln!(
                        "ik_llama.cpp with {setup:?} is off by {gap}, and races all the same"
                    );
                }
                contenders.push(Contender {
                    file,
                    peer: Some((fork, setup)),
                    engine,
                    speeds: [0.0; 2],
                });
            }
        }
    }
    for turn in 0..TURNS {
        for index in 0..contenders.len() {
            let is_hopeless =
                contenders.iter().any(|other| contenders[index].is_hopeless_beside(other));
            if turn < TRIAL_TURNS || !is_hopeless {
                contenders[index].take_turn(&tokens);
            }
        }
    }
    for contender in contenders {
        let [prompt, generation] = contender.speeds;
        let line = json!({
            "file": contender.file,
            "library": contender.library(),
            "setup": contender.peer.map(|(_, setup)| format!("{setup:?}")),
            "prompt": prompt,
            "generation": generation,
        });
        println!("{line}");
    }
}

/// llama.cpp's generation alone, on the files of [`quantize`](crate::engines::quantize).
pub fn of_llama_cpp() {
    let tokens = arbitrary_tokens(PROMPT_TOKENS);
    for kind in KINDS {
        let best = |threads| {
            let file = format!("{kind}.gguf");
            let mut engine = PeerEngine::open(
                Fork::Llama,
                &file,
                PROMPT_TOKENS,
                threads,
                Setup::DEFAULT_OF_LLAMA_CPP,
            );
            generation_speed(&mut engine, &tokens).max(generation_speed(&mut engine, &tokens))
        };
        println!("{}", json!({ "kind": kind, "tokens_per_second": [best(1), best(2)] }));
    }
}

/// ik_llama.cpp in each setup, in the cases for which `cargo xtask bench-plugin` calls llama.cpp's programs.
pub fn of_ik_llama_cpp(file: &str) {
    let tokens = arbitrary_tokens(PROMPT_TOKENS);
    for setup in Setup::ALL {
        let mut engine =
            PeerEngine::open(Fork::Ik, file, PROMPT_TOKENS, rayon::current_num_threads(), setup);
        let [one, four, eight] = [(1, 32), (4, 16), (8, 16)].map(|(sequences, steps)| {
            engine.step(&tokens[..sequences], 0);
            let start = Instant::now();
            (1..=steps).for_each(|step| engine.step(&tokens[step..][..sequences], step));
            (sequences * steps) as f64 / start.elapsed().as_secs_f64()
        });
        println!("{}", json!({ "speeds": [prompt_speed(&mut engine, &tokens), one, four, eight] }));
    }
}
