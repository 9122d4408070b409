//! A model's weights after a peer's own quantizer, for `packmat-llm eval` to judge.

use std::path::Path;

use packmat_tensor::{Encoding, Entry, Error, PackOptions, Store, Tensor, pack};
use rayon::prelude::*;
use serde_json::json;

use super::{EMBEDDING, Peer, is_embedding, is_matrix, peer_called};

pub(super) fn statistics_of<'a>(statistics: &'a Store, matrix: &Entry) -> Result<&'a Entry, Error> {
    statistics.get(statistics.metadata().get(matrix.name()).map_or(matrix.name(), String::as_str))
}

/// The mean square of each of a matrix's inputs, which the peers call an importance matrix.
fn importance(statistics: &Store, matrix: &Entry) -> Vec<f32> {
    let [_, cols] = matrix.shape().rows_and_cols();
    match statistics_of(statistics, matrix) {
        Ok(moments) => moments.to_f32().unwrap().into_iter().step_by(cols + 1).collect(),
        Err(_) if is_embedding(matrix) => vec![1.0; cols],
        Err(error) => panic!("{error}"),
    }
}

pub(super) fn round_trip(peer: Peer, matrix: &Entry, statistics: &Store) -> Entry {
    let shape = matrix.shape().rows_and_cols();
    let importance = importance(statistics, matrix).repeat(peer.joined(shape)[1] / shape[1]);
    let mut values = matrix.to_f32().unwrap();
    peer.kind.round_trip(&mut values, &importance);
    Entry::new(matrix.name(), Tensor::from_values(shape, values).unwrap())
}

/// Also prints the bits that the type takes for each weight of the layers.
pub fn write_decoded(kind: &str, model: &Path, statistics: &Path, output: &Path) {
    let peer = peer_called(kind);
    let model = Store::open(model).unwrap();
    let statistics = packmat_formats::open(statistics, &Default::default()).unwrap();
    let decode = |entry: &Entry| match entry {
        _ if is_embedding(entry) => round_trip(EMBEDDING, entry, &statistics),
        _ if is_matrix(entry) => round_trip(peer, entry, &statistics),
        _ => entry.clone(),
    };
    let entries: Vec<Entry> = model.entries().par_iter().with_max_len(1).map(decode).collect();
    let file = std::io::BufWriter::new(std::fs::File::create(output).unwrap());
    let keep = PackOptions::default().codec(Encoding::Keep);
    pack(&model.with_entries(entries).unwrap(), file, &keep, &()).unwrap();

    let mut bytes = 0;
    let mut weights = 0;
    for matrix in model.entries().iter().filter(|entry| is_matrix(entry) && !is_embedding(entry)) {
        let [rows, cols] = peer.joined(matrix.shape().rows_and_cols());
        bytes += rows * peer.kind.row_bytes(cols);
        weights += rows * cols;
    }
    println!("{}", json!({ "bits": 8.0 * bytes as f64 / weights as f64 }));
}
