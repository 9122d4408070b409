//! What a second thread gains for one token, on the products of a layer of SmolLM2-360M.

use std::time::Instant;

use packmat_benches::inputs::{COLD_BYTES, activations, aligned};
use packmat_benches::limits::{self, PREFETCH_DISTANCES};
use packmat_kernels::{Activation, Engine, Precision, Product, Rows, RowsMut};
use packmat_tensor::Store;

use crate::turns::{FAMILIES, copies, on_threads};

const DIM: usize = 960;
const KEYS: usize = 320;
const HIDDEN: usize = 2560;
const LAYERS: usize = 32;
/// Each shape, and how many matrices of it a layer has.
const MATRICES: [([usize; 2], usize); 4] =
    [([DIM, DIM], 2), ([KEYS, DIM], 2), ([HIDDEN, DIM], 2), ([DIM, HIDDEN], 1)];
const TURNS: usize = 12;

fn run_layers([square, narrow, up, down]: &[Store; 4]) {
    fn nth(store: &Store, index: usize) -> Product<'_> {
        Product::of(&store.entries()[index]).unwrap().precision(Precision::Int8)
    }
    fn row(values: &mut [f32]) -> RowsMut<'_> {
        RowsMut::new(values, values.len()).unwrap()
    }
    let x = activations(1, DIM);
    let [mut queries, mut keys, mut values, mut mixed, mut hidden] =
        [DIM, KEYS, KEYS, DIM, HIDDEN].map(|len| vec![0.0; len]);
    let mut engine = Engine::new();
    for layer in 0..LAYERS {
        let [first, second] = [2 * layer, 2 * layer + 1];
        let projections = &mut [
            nth(square, first).to(row(&mut queries)),
            nth(narrow, first).to(row(&mut keys)),
            nth(narrow, second).to(row(&mut values)),
        ];
        engine.multiply(Rows::new(&x, DIM).unwrap(), projections).unwrap();
        nth(square, second).apply(&queries, &mut mixed).unwrap();
        let gated = nth(up, first)
            .to(row(&mut hidden))
            .gated_by(nth(up, second).activation(Activation::Silu));
        engine.multiply(Rows::new(&mixed, DIM).unwrap(), &mut [gated]).unwrap();
        nth(down, layer).apply(&hidden, &mut mixed).unwrap();
    }
}

/// The best of a few.
fn seconds(work: impl Fn()) -> f64 {
    let once = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..3).map(once).fold(f64::INFINITY, f64::min)
}

fn read_by_two(buffer: &[u8]) -> f64 {
    let (first, second) = buffer.split_at(buffer.len() / 2);
    let read = |ahead| {
        seconds(|| _ = rayon::join(|| limits::read(first, ahead), || limits::read(second, ahead)))
    };
    buffer.len() as f64 / PREFETCH_DISTANCES.map(read).into_iter().fold(f64::INFINITY, f64::min)
}

pub(crate) fn run() {
    println!("| A layer | µs on one thread | On two | Ratio | Of what two threads can read |");
    println!("| --- | --- | --- | --- | --- |");
    let cold = aligned(&vec![1u8; COLD_BYTES]);
    for codec in FAMILIES {
        let bytes_of = |shape| copies(codec, shape, 1).entries()[0].stored_bytes();
        let sizes = MATRICES.map(|(shape, count)| LAYERS * count * bytes_of(shape));
        let stores = std::array::from_fn(|kind| copies(codec, MATRICES[kind].0, sizes[kind]));
        let [mut alone, mut paired, mut bandwidth] = [f64::INFINITY, f64::INFINITY, 0.0];
        for _ in 0..TURNS {
            alone = alone.min(on_threads(1, || seconds(|| run_layers(&stores))));
            paired = paired.min(on_threads(2, || seconds(|| run_layers(&stores))));
            bandwidth = bandwidth.max(on_threads(2, || read_by_two(&cold)));
        }
        let read = sizes.iter().sum::<usize>() as f64 / paired / bandwidth;
        let [on_one, on_two] = [alone, paired].map(|seconds| 1e6 * seconds / LAYERS as f64);
        println!("| {codec} | {on_one:.0} | {on_two:.0} | {:.2} | {read:.2} |", alone / paired);
    }
}
