//! What is listed of each tensor.

use packmat_tensor::{Entry, counted};
use serde_json::{Value, json};

use super::identifier;
use crate::report::size;

pub(super) const HEADING: [&str; 5] = ["tensor", "codec", "shape", "size", ""];

pub(super) fn row(entry: &Entry) -> [String; 5] {
    let (block, density) = sparsity(entry);
    let source = entry.source_dtype();
    let details = [
        (source != entry.dtype()).then(|| format!("unpacks to {source}")),
        (entry.scale() != 1.0).then(|| format!("scale {:?}", entry.scale())),
        block.map(|block| format!("{block} blocks")),
        density.map(|density| format!("density {density:.4}")),
        kept_columns(entry).filter(|&count| count > 0).map(|count| counted(count, "kept column")),
        entry.bias().map(|_| "with bias".into()),
        entry.is_transposed().then(|| "transposed".into()),
    ];
    [
        entry.name().into(),
        entry.dtype().to_string(),
        entry.shape().to_string(),
        size(entry.stored_bytes() as u64),
        details.into_iter().flatten().collect::<Vec<String>>().join(", "),
    ]
}

pub(super) fn to_json(entry: &Entry) -> Value {
    let (block, density) = sparsity(entry);
    json!({
        "name": entry.name(),
        "codec": entry.dtype().to_string(),
        "source_dtype": entry.source_dtype().to_string(),
        "shape": entry.shape()[..],
        "bytes": entry.stored_bytes(),
        "scale": entry.scale(),
        "layout": identifier(entry.layout()),
        "block": block,
        "density": density,
        "kept_columns": kept_columns(entry),
        "transposed": entry.is_transposed(),
        "has_bias": entry.bias().is_some(),
    })
}

/// The block shape, and the share of blocks or values that are stored.
fn sparsity(entry: &Entry) -> (Option<String>, Option<f64>) {
    match (entry.block_sparse(), entry.sparse()) {
        (Ok(matrix), _) => (Some(matrix.block().to_string()), Some(matrix.density())),
        (_, Ok(tensor)) => {
            (None, Some(tensor.indices().len() as f64 / entry.shape().count().max(1) as f64))
        }
        _ => (None, None),
    }
}

/// How many columns a trellis-coded matrix has in 16 bits.
fn kept_columns(entry: &Entry) -> Option<usize> {
    entry.trellis().ok().map(|matrix| matrix.geometry().kept)
}
