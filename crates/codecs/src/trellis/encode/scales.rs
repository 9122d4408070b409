//! Choosing each row's scale.
//!
//! A row's root mean square tells which scale suits it on average. But each scale leads the search along
//! another path, and in a short row the best of a few is noticeably better than the average.

use half::bf16;
use packmat_simd::Target;

use super::search::{self, Found};
use crate::feedback::{Feedback, SIDE, Square};
use crate::trellis::levels::Levels;
use crate::trellis::transform;

/// What the plain scale is multiplied by, in the order that they are tried.
const FACTORS: [f64; 7] = [1.0, 1.03, 0.97, 1.06, 1.015, 0.985, 1.045];
/// The gain falls with the root of a row's length, and each try takes a whole search. So all tries for a
/// row together cover at most this many columns.
const MOST_SEARCHED_COLS: usize = 4096;

/// The scales for the first `rows` rows of a band, and their levels by column.
pub(super) fn search(
    target: Target,
    levels: &Levels,
    feedback: Option<&Feedback>,
    weights: &[Square],
    rows: usize,
) -> ([bf16; SIDE], Vec<[u8; SIDE]>) {
    let cols = weights.len() * SIDE;
    let gain = f64::from(transform::gain(cols));
    let plain = root_mean_squares(weights).map(|size| size / f64::from(levels.deviation) / gain);
    let with_factor = |factor: f64| {
        let scales = plain.map(|scale| bf16::from_f32((factor * scale) as f32));
        let scaled = divided(weights, scales.map(|scale| scale.to_f64() * gain));
        (scales, search::run(target, levels, feedback, &scaled, rows))
    };
    let cost = |scale: bf16, found: &Found, row: usize| {
        scale.to_f64() * scale.to_f64() * f64::from(found.costs[row])
    };

    // Without statistics, what the search counts as a cost says too little about the real one.
    let tries = if feedback.is_some() { MOST_SEARCHED_COLS / cols } else { 1 };
    let (mut scales, mut best) = with_factor(FACTORS[0]);
    for &factor in FACTORS.iter().take(tries).skip(1) {
        let (other_scales, other) = with_factor(factor);
        for row in 0..rows {
            if cost(other_scales[row], &other, row) < cost(scales[row], &best, row) {
                (scales[row], best.costs[row]) = (other_scales[row], other.costs[row]);
                best.levels
                    .iter_mut()
                    .zip(&other.levels)
                    .for_each(|(to, from)| to[row] = from[row]);
            }
        }
    }
    (scales, best.levels)
}

fn root_mean_squares(weights: &[Square]) -> [f64; SIDE] {
    let mut squares = [0f64; SIDE];
    for column in weights.iter().flat_map(|square| square.iter()) {
        for (sum, &weight) in squares.iter_mut().zip(column) {
            *sum += f64::from(weight) * f64::from(weight);
        }
    }
    squares.map(|sum| (sum / (weights.len() * SIDE) as f64).sqrt())
}

/// A row whose divisor is 0 becomes zeros.
fn divided(weights: &[Square], divisors: [f64; SIDE]) -> Vec<Square> {
    let factors = divisors.map(|divisor| if divisor == 0.0 { 0.0 } else { divisor.recip() });
    let mut weights = weights.to_vec();
    for column in weights.iter_mut().flat_map(|square| square.iter_mut()) {
        for (weight, factor) in column.iter_mut().zip(factors) {
            *weight = (f64::from(*weight) * factor) as f32;
        }
    }
    weights
}
