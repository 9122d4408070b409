//! The race of all the products that one token takes.

use std::collections::BTreeMap;
use std::slice;
use std::time::Duration;

use packmat_benches::best_seconds;
use packmat_benches::inputs::{activations, gaussian};
use packmat_kernels::{Precision, Product, with_ready_threads};
use packmat_tensor::{Entry, Store};
use serde_json::{Value, json};

use super::{EMBEDDING, PEERS, Peer, is_embedding, is_matrix};
use crate::contenders::{Contender, Round};
use crate::ggml::{Layout, Weights};
use crate::products::error;

/// Contenders take turns, so that a slow moment of the machine does not single one out.
const TURNS: usize = 16;
const BUDGET: Duration = Duration::from_millis(30);

struct Runner {
    /// Its fields in the report.
    description: Value,
    /// Gives the best seconds for a token.
    run: Box<dyn Fn() -> f64>,
}

/// A generated token multiplies with every matrix but an embedding that gives no logits.
fn multiplied(model: &Store) -> impl Iterator<Item = &Entry> {
    let has_own_logits = model.get("lm_head.weight").is_ok();
    let only_looked_up = move |entry: &Entry| has_own_logits && entry.name().contains("embed");
    model.entries().iter().filter(move |entry| is_matrix(entry) && !only_looked_up(entry))
}

fn ours(file: &str, precision: Precision) -> Runner {
    let model = Store::open(file).unwrap();
    let run = move || {
        let mut products = Vec::new();
        for matrix in multiplied(&model) {
            let product = Product::of(matrix).unwrap().precision(precision);
            products.push((product, matrix.shape().rows_and_cols()));
        }
        let longest = |axis: usize| products.iter().map(|(_, shape)| shape[axis]).max().unwrap();
        let x = activations(1, longest(1));
        let mut y = vec![0.0; longest(0)];
        let mut token = || {
            for (product, [rows, cols]) in &products {
                product.apply(&x[..*cols], &mut y[..*rows]).unwrap();
            }
        };
        with_ready_threads(|| best_seconds(BUDGET, &mut token))
    };
    let description = json!({ "file": file, "precision": precision.to_string() });
    Runner { description, run: Box::new(run) }
}

/// All the matrices of one shape, as copies of a random one.
struct Group {
    weights: Weights,
    shape: [usize; 2],
    x: Vec<f32>,
}

impl Group {
    /// Nothing if the layout cannot hold the shape, or its products are wrong.
    fn new(layout: Layout, shape @ [rows, cols]: [usize; 2], count: usize) -> Option<Self> {
        let mut decoded = gaussian(rows * cols, 0.02);
        let bytes = count * rows * layout.kind.row_bytes(cols);
        let weights = Weights::new(layout, shape, &mut decoded, bytes)?;
        let group = Self { weights, shape, x: activations(1, cols) };
        let graph = group.weights.graph(group.round());
        let mut y = vec![0.0; rows];
        graph.run();
        graph.finish(&mut y);
        (error(&decoded, shape, &group.x, &y) <= Contender::PEER_BOUND).then_some(group)
    }

    fn round(&self) -> Round<'_> {
        let copies = self.weights.copies();
        Round { x: &self.x, batch: 1, products: copies, distinct: copies }
    }
}

/// The best time for one product with every matrix.
fn seconds_for(groups: &[Group], budget: Duration) -> f64 {
    let graphs: Vec<_> = groups.iter().map(|group| group.weights.graph(group.round())).collect();
    let seconds = best_seconds(budget, || graphs.iter().for_each(|graph| graph.run()));
    for (graph, group) in graphs.into_iter().zip(groups) {
        graph.finish(&mut vec![0.0; group.shape[0]]);
    }
    seconds
}

fn theirs(peer: Peer, layout: Layout, model: &Store) -> Option<Runner> {
    let mut counts = BTreeMap::<_, usize>::new();
    for matrix in multiplied(model) {
        *counts.entry((is_embedding(matrix), matrix.shape().rows_and_cols())).or_default() += 1;
    }
    let group = |((is_embedding, shape), count): ((bool, _), _)| {
        if !is_embedding {
            return Group::new(layout, peer.joined(shape), count);
        }
        let mut layouts = EMBEDDING.layouts();
        layouts.retain(|other| other.kind.fork == layout.kind.fork);
        let groups = layouts.into_iter().filter_map(|layout| Group::new(layout, shape, count));
        let timed = groups.map(|group| (seconds_for(slice::from_ref(&group), 8 * BUDGET), group));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, fastest)| fastest)
    };
    let groups: Vec<Group> = counts.into_iter().map(group).collect::<Option<_>>()?;
    let run = move || seconds_for(&groups, BUDGET);
    let description = json!({
        "kind": peer.kind.name,
        "library": peer.kind.fork.name(),
        "layout": format!("{} {layout}", layout.kind.fork.name()),
    });
    Some(Runner { description, run: Box::new(run) })
}

/// Times packed files of one model in each precision, and each peer in each layout.
pub fn race(files: &[&str]) {
    let model = Store::open(files[0]).unwrap();
    let mut runners = Vec::new();
    for file in files {
        runners.extend(Precision::ALL.iter().map(|&precision| ours(file, precision)));
    }
    for peer in PEERS {
        let layouts = peer.layouts().into_iter();
        runners.extend(layouts.filter_map(|layout| theirs(peer, layout, &model)));
    }
    let mut best = vec![f64::INFINITY; runners.len()];
    for _ in 0..TURNS {
        for (runner, best) in runners.iter().zip(&mut best) {
            *best = best.min((runner.run)());
        }
    }
    for (Runner { mut description, .. }, seconds) in runners.into_iter().zip(best) {
        description["tokens_per_second"] = seconds.recip().into();
        println!("{description}");
    }
}
