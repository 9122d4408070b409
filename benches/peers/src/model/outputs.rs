//! The error in the outputs of single matrices: ours against that of ggml's quantizer.

use std::path::Path;

use packmat_kernels::Product;
use packmat_tensor::{Entry, Store};
use serde_json::json;

use super::decoded::{round_trip, statistics_of};
use super::{is_embedding, is_matrix, peer_called};

/// The sum of `e·S·eᵀ` over the rows' errors `e`.
fn output_error(original: &Entry, rounded: &Entry, moments: &Entry) -> f64 {
    let pairs = original.to_f32().unwrap().into_iter().zip(rounded.to_f32().unwrap());
    let errors: Vec<f32> = pairs.map(|(original, rounded)| original - rounded).collect();
    let mut weighted = vec![0.0; errors.len()];
    Product::of(moments).unwrap().apply(&errors, &mut weighted).unwrap();
    errors.iter().zip(weighted).map(|(&error, weighted)| f64::from(error * weighted)).sum()
}

/// Prints a ratio for each matrix of the layers whose rows are whole blocks of `kind`. The files are
/// the model, its statistics, the model as we quantize it, and the statistics to judge by.
pub fn compare_outputs(kind: &str, files: [&Path; 4]) {
    let peer = peer_called(kind);
    let [model, statistics, ours, held_out]: [Store; 4] =
        files.map(|path| packmat_formats::open(path, &Default::default()).unwrap());
    for matrix in model.entries().iter().filter(|entry| is_matrix(entry) && !is_embedding(entry)) {
        if matrix.shape()[1].is_multiple_of(peer.kind.block_length()) {
            let moments = statistics_of(&held_out, matrix).unwrap();
            let our_error = output_error(matrix, ours.get(matrix.name()).unwrap(), moments);
            let their_error = output_error(matrix, &round_trip(peer, matrix, &statistics), moments);
            println!("{}", json!({ "ratio": our_error / their_error }));
        }
    }
}
