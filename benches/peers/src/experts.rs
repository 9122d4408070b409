//! The race on the experts of one layer, which has the shape of Qwen3-30B-A3B's and random weights.

use std::time::Instant;

use packmat_benches::inputs::{activations, gaussian, mapped_copies_of};
use packmat_kernels::{
    Activation, Engine, Linear, Precision, Routing, Rows, RowsMut, View, with_ready_threads,
};
use packmat_tensor::{Bytes, DType, Entry, Ggml};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::generation::{REST, relative_gap};
use crate::ggml::{Graph, Kind, Layout, Weights};
use crate::shim::Fork;

const EXPERTS: usize = 128;
const PER_TOKEN: usize = 8;
const HIDDEN: usize = 768;
const WIDTH: usize = 2048;
/// Those of the gate, the up projection and the down projection.
const SHAPES: [[usize; 3]; 3] =
    [[EXPERTS, HIDDEN, WIDTH], [EXPERTS, HIDDEN, WIDTH], [EXPERTS, WIDTH, HIDDEN]];
/// A turn has at least so many, so that it reads more experts than a cache holds.
const LEAST_TOKENS: usize = 32;
const TURNS: usize = 12;
/// How far a peer's results may lie from packmat's. Both round their inputs twice.
const MOST_RELATIVE_GAP: f32 = 0.15;

/// Encoding all the weights would take minutes, so a stack is drawn from a few bands of rows.
fn random_stacks(kind: Kind) -> [Vec<u8>; 3] {
    /// No layout interleaves more.
    const BAND_ROWS: usize = 8;
    const BANDS: usize = 8;
    let mut random = SmallRng::seed_from_u64(1);
    SHAPES.map(|[experts, rows, cols]| {
        let encoded = kind.encode(&gaussian(BANDS * BAND_ROWS * cols, 0.02), cols);
        let bands = Vec::from_iter(encoded.chunks(encoded.len() / BANDS));
        let drawn = (0..experts * rows / BAND_ROWS).map(|_| bands[random.random_range(0..BANDS)]);
        Vec::from_iter(drawn).concat()
    })
}

fn random_choices(tokens: usize) -> Vec<u32> {
    let mut random = SmallRng::seed_from_u64(2);
    let of_token = |_| rand::seq::index::sample(&mut random, EXPERTS, PER_TOKEN);
    (0..tokens).flat_map(of_token).map(|expert| expert as u32).collect()
}

fn our_stacks(codec: Ggml) -> [Linear; 3] {
    let mut encoded = random_stacks(Kind { fork: Fork::Llama, name: codec.name() }).into_iter();
    SHAPES.map(|shape| {
        let bytes = Bytes::new(encoded.next().unwrap());
        let entry = Entry::from_bytes("w", DType::Ggml(codec), shape, bytes).unwrap();
        Linear::of_view(&mapped_copies_of(&entry, 1).entries()[0], View::Experts).unwrap()
    })
}

fn their_stacks(layout: Layout) -> Option<[Weights; 3]> {
    let each = SHAPES.into_iter().zip(random_stacks(layout.kind));
    let stacks = each.map_while(|(shape, encoded)| Weights::stack(layout, shape, &encoded));
    Vec::from_iter(stacks).try_into().ok()
}

fn multiply(stacks: &[Linear; 3], x: &[f32], choices: &[u32], gated: &mut [f32], y: &mut [f32]) {
    let [gate, up, down] =
        stacks.each_ref().map(|stack| stack.product().precision(Precision::Int8));
    let routing = Routing::new(choices, PER_TOKEN).unwrap();
    let hidden = up.to(RowsMut::new(gated, HIDDEN).unwrap());
    let hidden = hidden.gated_by(gate.activation(Activation::Silu));
    Engine::new().multiply_routed(Rows::new(x, WIDTH).unwrap(), routing, hidden).unwrap();
    let results = down.to(RowsMut::new(y, WIDTH).unwrap());
    Engine::new().multiply_routed(Rows::new(gated, HIDDEN).unwrap(), routing, results).unwrap();
}

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

pub fn race(codec: Ggml) {
    let ours = our_stacks(codec);
    let with_stacks = |layout| Some((layout, their_stacks(layout)?));
    let peers = Vec::from_iter(Layout::all_of(codec.name()).filter_map(with_stacks));
    for tokens in [1, 8, 512] {
        let x = activations(tokens, WIDTH);
        let all_tokens = tokens.max(LEAST_TOKENS);
        let choices = random_choices(all_tokens);
        let [mut gated, mut y] = [HIDDEN, WIDTH].map(|len| vec![0.0; tokens * PER_TOKEN * len]);
        let graphs =
            peers.iter().map(|(_, stacks)| Graph::of_mixture(stacks, &x, &choices, PER_TOKEN));
        let mut graphs = Vec::from_iter(graphs.map(|graph| (graph, f64::INFINITY)));
        let mut our_best = f64::INFINITY;
        for _ in 0..TURNS {
            std::thread::sleep(REST);
            let rounds = choices.chunks(tokens * PER_TOKEN);
            let run =
                || rounds.for_each(|choices| multiply(&ours, &x, choices, &mut gated, &mut y));
            our_best = our_best.min(with_ready_threads(|| seconds(run)));
            for (graph, best) in &mut graphs {
                std::thread::sleep(REST);
                *best = best.min(seconds(|| graph.run()));
            }
        }
        let report = |library: &str, layout: String, seconds: f64| {
            let speed = all_tokens as f64 / seconds;
            let line =
                json!({ "tokens": tokens, "library": library, "layout": layout, "speed": speed });
            println!("{line}");
        };
        report("packmat", codec.name().into(), our_best);
        for ((layout, _), (graph, best)) in peers.iter().zip(graphs) {
            let mut theirs = vec![0.0; y.len()];
            graph.finish(&mut theirs);
            let gap = relative_gap(&theirs, &y);
            assert!(gap < MOST_RELATIVE_GAP, "{layout} is off by {gap}");
            report(layout.kind.fork.name(), layout.to_string(), best);
        }
    }
}
