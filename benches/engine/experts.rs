//! The routed product, against the same work as dense products.
//!
//! Those are free of routing and of preparing inputs: as many experts are multiplied with each batch that
//! occurs, as one tall matrix whose many rows share the same prepared inputs.

use std::collections::BTreeMap;

use packmat_benches::inputs::{activations, aligned, gaussian, mapped_copies};
use packmat_kernels::{Engine, Precision, Product, Routing, Rows, RowsMut, Weights};
use packmat_tensor::{DType, Encoding, bf16};
use rand::{SeedableRng, rngs::SmallRng, seq::SliceRandom};

use crate::turns::{FAMILIES, best_of, on_threads};

const EXPERTS: usize = 128;
const CHOSEN: usize = 8;
const ROWS: usize = 768;
const COLS: usize = 2048;

/// The bytes of a stack of equal experts.
fn stack(codec: Encoding) -> (DType, Vec<u8>) {
    let store = mapped_copies(codec, [ROWS, COLS], &gaussian(ROWS * COLS, 0.02), 1);
    let expert = &store.entries()[0];
    let Ok(matrix) = expert.trellis() else {
        return (expert.dtype(), expert.stored().unwrap().repeat(EXPERTS));
    };
    let numbers =
        (0..matrix.geometry().bundles()).flat_map(|bundle| matrix.lines(bundle).as_flattened());
    let scales = bf16::ONE.to_le_bytes().repeat(EXPERTS * ROWS + COLS);
    (expert.dtype(), [Vec::from_iter(numbers.copied()).repeat(EXPERTS), scales].concat())
}

/// For each batch that occurs, the experts that have it.
fn batches(choices: &[u32]) -> BTreeMap<usize, usize> {
    let mut batches = BTreeMap::new();
    for expert in 0..EXPERTS as u32 {
        *batches.entry(choices.iter().filter(|&&chosen| chosen == expert).count()).or_default() +=
            1;
    }
    batches.split_off(&1)
}

/// The seconds of the routed product, and of the dense ones. Both work through several routings, so that
/// no weights stay in the cache.
fn time(weights: Weights<'_>, tokens: usize) -> [f64; 2] {
    let mut rng = SmallRng::seed_from_u64(0);
    let mut experts = Vec::from_iter(0..EXPERTS as u32);
    let mut choose = || experts.partial_shuffle(&mut rng, CHOSEN).0.to_vec();
    let routings = (0..(EXPERTS / CHOSEN).div_ceil(tokens))
        .map(|_| Vec::from_iter((0..tokens).flat_map(|_| choose())));
    let routings = Vec::from_iter(routings.map(|choices| (batches(&choices), choices)));
    let x = activations(tokens, COLS);
    let mut y = vec![0.0; tokens * CHOSEN * ROWS];
    let of = |weights| Product::new(weights).precision(Precision::Int8);
    best_of(if tokens > 8 { 5 } else { 30 }, |contender, _| {
        let mut first = 0;
        for (batches, choices) in &routings {
            if contender == 0 {
                let output =
                    of(weights.experts(EXPERTS).unwrap()).to(RowsMut::new(&mut y, ROWS).unwrap());
                let routing = Routing::new(choices, CHOSEN).unwrap();
                Engine::new()
                    .multiply_routed(Rows::new(&x, COLS).unwrap(), routing, output)
                    .unwrap();
                continue;
            }
            for (&batch, &experts) in batches {
                first = if first + experts > EXPERTS { 0 } else { first };
                let tall = of(weights).slice_rows(first * ROWS..(first + experts) * ROWS).unwrap();
                tall.apply(&x[..batch * COLS], &mut y[..batch * experts * ROWS]).unwrap();
                first += experts;
            }
        }
    })
}

pub(crate) fn run() {
    println!("| Routed, as a share of dense | Threads | 1 token | 8 tokens | 512 tokens |");
    println!("| --- | --- | --- | --- | --- |");
    for codec in FAMILIES {
        let (dtype, bytes) = stack(codec);
        let bytes = aligned(&bytes);
        let weights = Weights::new(dtype, &bytes, [EXPERTS * ROWS, COLS]).unwrap();
        for threads in [1, 2] {
            let shares = [1, 8, 512].map(|tokens| {
                let [routed, dense] = on_threads(threads, || time(weights, tokens));
                format!("{:.2}", dense / routed)
            });
            println!("| {codec} | {threads} | {} |", shares.join(" | "));
        }
    }
}
