//! Embedding and output matrices, which bear less rounding than the others.

use super::sensitive::own_name;
use crate::{Distortion, Entry, Error, Ggml, Trellis};

/// Rows that are spread over the matrix, and enough to tell each column's variance.
const SAMPLED_ROWS: usize = 256;
const MOST_SAMPLED_COLS: usize = 1 << 16;
/// A column is quiet if the median one has this many times its variance.
const QUIET: f64 = 400.0;
/// A quiet column survives if its variance is this many times the codec's squared error.
const SURVIVES: f64 = 100.0;

fn parts(name: &str) -> impl Iterator<Item = &str> {
    own_name(name).split(['.', '/'])
}

/// By the names that common architectures use.
pub(super) fn is_embedding(name: &str) -> bool {
    let is_known = |part: &str| {
        part.contains("embed") || ["token_embd", "wte", "wpe", "lm_head", "shared"].contains(&part)
    };
    parts(name).eq(["output", "weight"]) || parts(name).any(is_known)
}

/// Whether an embedding is one of positions, and not of tokens.
pub(super) fn holds_positions(name: &str) -> bool {
    parts(name).flat_map(|part| part.split('_')).any(|word| {
        ["wpe", "pos"].contains(&word) || word.starts_with("position") || word.starts_with("posemb")
    })
}

/// What embedding and output matrices get in a model of `codec`. With one more bit than the layers
/// they add about a tenth to the divergence, and with as many bits about a fifth.
pub(super) fn trellis_codec(codec: Trellis) -> Trellis {
    Trellis::ALL.iter().copied().find(|&wider| wider > codec).unwrap_or(codec)
}

/// An output matrix shows its errors directly in the logits, so it gets at least 6 bits.
pub(super) fn ggml_type(codec: Ggml) -> Ggml {
    if codec.bits_per_value() < 6.0 { Ggml::Q6_K } else { codec }
}

/// How many columns of a token embedding hardly vary, and drown in the error of `distortion`.
///
/// Such a matrix often gives the logits too. A column that is nearly the same in all rows adds the
/// same to all logits, so nothing keeps a model from making its activations there huge. They then
/// magnify the rounding error, which is not the same in all rows. GPT-2 has three such columns, and
/// their activations are 180 to 490 times the median.
pub(super) fn drowned_columns(entry: &Entry, distortion: Distortion) -> Result<usize, Error> {
    let [rows, cols] = entry.shape.rows_and_cols();
    if !is_embedding(&entry.name)
        || holds_positions(&entry.name)
        || rows < SAMPLED_ROWS
        || !(1..=MOST_SAMPLED_COLS).contains(&cols)
    {
        return Ok(0);
    }
    let mut variances = column_variances(entry)?;
    let median = *variances.select_nth_unstable_by(cols / 2, f64::total_cmp).1;
    let error = distortion.squared_error() / distortion.count() as f64;
    Ok(variances
        .iter()
        .filter(|&&variance| variance < (median / QUIET).min(SURVIVES * error))
        .count())
}

fn column_variances(entry: &Entry) -> Result<Vec<f64>, Error> {
    let [rows, cols] = entry.shape.rows_and_cols();
    let mut row = vec![0.0; cols];
    let mut moments = vec![[0f64; 2]; cols];
    for sample in 0..SAMPLED_ROWS {
        entry.read_f32(sample * (rows / SAMPLED_ROWS) * cols, &mut row)?;
        for ([mean, mean_square], &value) in moments.iter_mut().zip(&row) {
            *mean += f64::from(value) / SAMPLED_ROWS as f64;
            *mean_square += f64::from(value).powi(2) / SAMPLED_ROWS as f64;
        }
    }
    Ok(moments.iter().map(|[mean, mean_square]| (mean_square - mean * mean).max(0.0)).collect())
}
