//! Embedding and output matrices, which bear less rounding than the others.

use super::sensitive::own_name;
use crate::pieces::spread;
use crate::{Entry, Error, Ggml, Trellis};

/// Rows that are spread over the matrix, and enough to tell each column's variance.
const SAMPLED_ROWS: usize = 256;
const LEAST_ROWS: usize = 32;
const MOST_SAMPLED_COLS: usize = 1 << 16;
/// A column is quiet if the median one has this many times its variance.
const QUIET: f64 = 400.0;
/// From this ratio on, it is worth a wider type for the whole matrix. T5's columns reach 1,250 and add
/// 0.0003 to the divergence in `i8`. Those of GPT-2 start at 5,000, and add 0.015.
const WORTH_WIDENING: f64 = 2000.0;
/// A column that varies still less than by this ratio, or not at all, bears as much error as one of it.
const QUIETEST: f64 = 20_000.0;
/// A quiet column survives if its variance is this many times the codec's squared error.
const SURVIVES: f64 = 50.0;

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

/// By its name, or in a model with other names by a shape that only a vocabulary gives.
pub(super) fn may_hold_tokens(entry: &Entry) -> bool {
    let is_tall = matches!(entry.shape[..], [rows @ (16_384..), cols @ (64..)] if rows / 8 >= cols);
    let is_short_name = |word: &str| ["emb", "head"].contains(&word);
    let has_short_name = parts(&entry.name).flat_map(|part| part.split('_')).any(is_short_name);
    (is_embedding(&entry.name) || has_short_name || is_tall) && !holds_positions(&entry.name)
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

/// A column of a token embedding that hardly varies.
///
/// Such a matrix often gives the logits too. A column that is nearly the same in all rows adds the
/// same to all logits, so nothing keeps a model from making its activations there huge. They then
/// magnify the rounding error, which is not the same in all rows. GPT-2 has three such columns, and
/// their activations are 180 to 490 times the median.
pub(super) struct QuietColumn {
    pub(super) col: usize,
    pub(super) bearable_squared_error: f64,
}

pub(super) fn quiet_columns(entry: &Entry) -> Result<Vec<QuietColumn>, Error> {
    if !(may_hold_tokens(entry)
        && matches!(entry.shape[..], [(LEAST_ROWS..), 1..=MOST_SAMPLED_COLS]))
    {
        return Ok(Vec::new());
    }
    let variances = column_variances(entry)?;
    let median = *variances.clone().select_nth_unstable_by(variances.len() / 2, f64::total_cmp).1;
    let quiet =
        variances.into_iter().enumerate().filter(|&(_, variance)| variance < median / QUIET);
    let bearable = |variance: f64| {
        let is_worth_it = variance < median / WORTH_WIDENING;
        if is_worth_it { variance.max(median / QUIETEST) / SURVIVES } else { f64::INFINITY }
    };
    Ok(quiet
        .map(|(col, variance)| QuietColumn { col, bearable_squared_error: bearable(variance) })
        .collect())
}

fn column_variances(entry: &Entry) -> Result<Vec<f64>, Error> {
    let [rows, cols] = entry.shape.rows_and_cols();
    let samples = rows.min(SAMPLED_ROWS) as f64;
    let mut row = vec![0.0; cols];
    let mut moments = vec![[0f64; 2]; cols];
    for sampled in spread(rows, SAMPLED_ROWS) {
        entry.read_f32(sampled * cols, &mut row)?;
        for ([mean, mean_square], &value) in moments.iter_mut().zip(&row) {
            *mean += f64::from(value) / samples;
            *mean_square += f64::from(value).powi(2) / samples;
        }
    }
    Ok(moments.iter().map(|[mean, mean_square]| (mean_square - mean * mean).max(0.0)).collect())
}
