//! The backward pass of one layer.
//!
//! Each function here takes the gradient of a loss by the outputs of one step of the forward pass,
//! and gives the gradient by that step's inputs.

use std::collections::HashMap;

use packmat_calibration::matrices::{
    add, product, rows_of, times, times_transposed, transpose_into, transposed,
};
use packmat_kernels::reduce::{self, Accumulation};
use packmat_kernels::{Activation, Precision, Product, Rows, RowsMut, Target, activation};
use rayon::prelude::*;

use crate::Result;
use crate::attention::{Positions, soft_cap};
use crate::feed_forward::FeedForward;
use crate::layer::{Layer, Stage};
use crate::parts::{Matrix, Norm};
use crate::router::{Choices, Router};

/// A matrix that the gradient passes.
#[derive(Clone, Copy)]
pub(super) struct Visit<'a> {
    pub(super) matrix: &'a Matrix,
    /// For a stack, the number of an expert.
    pub(super) expert: Option<usize>,
    pub(super) inputs: &'a [f32],
    /// By the outputs that the matrix gives for `inputs`.
    pub(super) gradient: &'a [f32],
}

pub(super) type Visitor<'a> = &'a mut dyn FnMut(Visit<'_>) -> Result<()>;

/// The stages of a feed-forward network that its backward pass needs.
const OF_NETWORK: [Stage; 4] = [Stage::FeedForwardInput, Stage::Gate, Stage::Up, Stage::Gated];

/// For whole sequences of `len` tokens, for which the layer got `x`.
pub(super) fn through_layer(
    layer: &Layer,
    x: &[f32],
    len: usize,
    mut residual: Vec<f32>,
    visit: Visitor<'_>,
) -> Result<Vec<f32>> {
    let seen = layer.read(&mut x.to_vec(), len, |_| true)?;
    let through_any = |norm: &Option<Norm>, stage, gradient| match norm {
        Some(norm) => through_norm(norm, &seen[&stage], gradient),
        None => gradient,
    };
    let scaled = |residual: &[f32]| {
        Vec::from_iter(residual.iter().map(|slope| slope * layer.config.residual_scale))
    };

    let output = through_any(&layer.after_feed_forward, Stage::Down, scaled(&residual));
    let input = match &layer.network.router {
        Some(router) => through_mixture(&layer.network, router, &seen, &output, visit)?,
        None => through_network(
            &layer.network,
            None,
            OF_NETWORK.map(|stage| &seen[&stage][..]),
            &output,
            visit,
        )?,
    };
    add(&mut residual, &through_norm(&layer.before_feed_forward, &seen[&Stage::Middle], input));

    let mut through = |matrix: &Matrix, stage: Stage, gradient: Vec<f32>| {
        through_matrix(
            Visit { matrix, expert: None, inputs: &seen[&stage], gradient: &gradient },
            visit,
        )
    };
    let attended = through(
        &layer.mix,
        Stage::Attended,
        through_any(&layer.after_attention, Stage::Mixed, scaled(&residual)),
    )?;
    let operands = [Stage::Queries, Stage::Keys, Stage::Values].map(|stage| &seen[&stage][..]);
    let [mut queries, mut keys, values] = through_attention(layer, operands, len, &attended)?;
    let mut positions = Positions::backwards(&layer.config, 0..len);
    let rotations = positions.rotations(&layer.reach.rope)?;
    rotations.apply(&mut queries, layer.config.heads)?;
    rotations.apply(&mut keys, layer.config.kv_heads)?;
    let mut through = |matrix: &Matrix, gradient| through(matrix, Stage::AttentionInput, gradient);
    let mut input =
        through(&layer.query, through_any(&layer.query_norm, Stage::PlainQueries, queries))?;
    add(&mut input, &through(&layer.key, through_any(&layer.key_norm, Stage::PlainKeys, keys))?);
    add(&mut input, &through(&layer.value, values)?);
    add(&mut residual, &through_norm(&layer.before_attention, x, input));
    Ok(residual)
}

/// The dense network, or one expert, with its stages [`OF_NETWORK`].
fn through_network(
    network: &FeedForward,
    expert: Option<usize>,
    [inputs, gate, up, gated]: [&[f32]; 4],
    gradient: &[f32],
    visit: Visitor<'_>,
) -> Result<Vec<f32>> {
    let mut through = |matrix: &Matrix, inputs: &[f32], gradient: &[f32]| {
        through_matrix(Visit { matrix, expert, inputs, gradient }, visit)
    };
    let by_gated = through(&network.down, gated, gradient)?;
    let [by_gate, by_up] = through_gate(network.activation, [gate, up], &by_gated);
    let mut by_inputs = through(&network.gate, inputs, &by_gate)?;
    add(&mut by_inputs, &through(&network.up, inputs, &by_up)?);
    Ok(by_inputs)
}

/// A small change leaves the choices as they are, but it moves their weights.
fn through_mixture(
    network: &FeedForward,
    router: &Router,
    seen: &HashMap<Stage, Vec<f32>>,
    gradient: &[f32],
    visit: Visitor<'_>,
) -> Result<Vec<f32>> {
    let [hidden, width] = network.gate.product().shape();
    let choices = &mut Choices::default();
    let choices = router.choose(&seen[&Stage::FeedForwardInput], choices)?;
    let of_token = |choice: usize| {
        choice / choices.per_token * width..(choice / choices.per_token + 1) * width
    };
    let results = seen[&Stage::OfExperts].chunks(width).enumerate();
    let by_weights =
        Vec::from_iter(results.map(|(choice, result)| dot(result, &gradient[of_token(choice)])));
    let mut input = through_product(
        router.linear.product(),
        Precision::Exact,
        &through_weights(router, choices, &by_weights),
    )?;
    for expert in 0..router.mixture.experts {
        let own = choices.of_expert(expert);
        let weighted = |&choice: &usize| {
            gradient[of_token(choice)].iter().map(move |slope| slope * choices.weights[choice])
        };
        let stages = OF_NETWORK.map(|stage| match stage {
            Stage::FeedForwardInput => {
                rows_of(&seen[&stage], width, own.iter().map(|choice| choice / choices.per_token))
            }
            _ => rows_of(&seen[&stage], hidden, own.iter().copied()),
        });
        let by_own = through_network(
            network,
            Some(expert),
            stages.each_ref().map(|stage| &stage[..]),
            &Vec::from_iter(own.iter().flat_map(weighted)),
            visit,
        )?;
        own.iter()
            .zip(by_own.chunks(width))
            .for_each(|(&choice, part)| add(&mut input[of_token(choice)], part));
    }
    Ok(input)
}

/// From the weights of the choices to the router's logits. Weights that add up to 1 are a softmax of the
/// chosen logits alone.
fn through_weights(router: &Router, choices: &Choices, gradient: &[f32]) -> Vec<f32> {
    let mut by_logits = choices.shares.clone();
    for (token, by_logits) in by_logits.chunks_mut(router.mixture.experts).enumerate() {
        let own = token * choices.per_token..(token + 1) * choices.per_token;
        let mean = dot(&choices.weights[own.clone()], &gradient[own.clone()]);
        let [of_shares, of_weights] =
            if router.mixture.normalizes { [0.0, mean] } else { [mean, 0.0] };
        by_logits.iter_mut().for_each(|share| *share *= -of_shares);
        for choice in own {
            by_logits[choices.experts[choice] as usize] +=
                choices.weights[choice] * (gradient[choice] - of_weights);
        }
    }
    by_logits
}

pub(super) fn through_matrix(passed: Visit<'_>, visit: Visitor<'_>) -> Result<Vec<f32>> {
    visit(passed)?;
    let Visit { matrix, expert, gradient, .. } = passed;
    through_product(matrix.product().of_expert(expert.unwrap_or(0))?, matrix.precision, gradient)
}

fn through_product(
    forward: Product<'_>,
    precision: Precision,
    gradient: &[f32],
) -> Result<Vec<f32>> {
    /// The rows of the matrix that are decoded at a time.
    const BAND: usize = 1024;
    let [rows, cols] = forward.shape();
    let mut sums = vec![0.0; gradient.len() / rows * cols];
    if sums.is_empty() {
        return Ok(sums);
    }
    let (mut weights, mut columns) = (Vec::new(), Vec::new());
    for first in (0..rows).step_by(BAND) {
        let band = first..rows.min(first + BAND);
        weights.resize(band.len() * cols, 0.0);
        let each = weights.par_chunks_mut(cols).zip(band.clone());
        each.try_for_each(|(weights, row)| forward.look_up_rows(&[row as u32], weights))?;
        transpose_into(&weights, cols, &mut columns);
        product(&columns, band.len(), precision)?.add_to_rows(
            Rows::new(gradient, rows)?.columns(band)?,
            RowsMut::new(&mut sums, cols)?,
        )?;
    }
    Ok(sums)
}

/// `x` is what the norm got.
pub(super) fn through_norm(norm: &Norm, x: &[f32], mut gradient: Vec<f32>) -> Vec<f32> {
    let len = norm.weights.len();
    x.par_chunks(len).zip(gradient.par_chunks_mut(len)).for_each(|(x, gradient)| {
        gradient.iter_mut().zip(&norm.weights).for_each(|(slope, weight)| *slope *= weight);
        let mean_square = dot(x, x) / len as f32 + norm.epsilon;
        let along_x = dot(x, gradient) / len as f32 / mean_square;
        for (slope, x) in gradient.iter_mut().zip(x) {
            *slope = (*slope - along_x * x) / mean_square.sqrt();
        }
    });
    gradient
}

/// `capped` is what the cap gave.
pub(super) fn through_cap(cap: Option<f32>, capped: &[f32], gradient: &mut [f32]) {
    let Some(cap) = cap else { return };
    for (slope, value) in gradient.iter_mut().zip(capped) {
        *slope *= 1.0 - (value / cap).powi(2);
    }
}

fn through_gate(
    activation: Activation,
    [gate, up]: [&[f32]; 2],
    gradient: &[f32],
) -> [Vec<f32>; 2] {
    /// A difference over this distance gives the slope of any of the activations within 0.1%.
    const NUDGE: f32 = 1.0 / 32.0;
    /// The values of one task, which stay in the cache.
    const PIECE: usize = 4096;
    let [mut by_gate, mut by_up] = [0; 2].map(|_| vec![0.0; gate.len()]);
    let pieces = by_gate.par_chunks_mut(PIECE).zip(by_up.par_chunks_mut(PIECE));
    pieces.enumerate().for_each(|(index, (by_gate, by_up))| {
        let [gate, up, gradient] =
            [gate, up, gradient].map(|all| &all[index * PIECE..][..by_gate.len()]);
        let [below, activated, above] = [-NUDGE, 0.0, NUDGE].map(|nudge| {
            let mut values: Vec<f32> = gate.iter().map(|value| value + nudge).collect();
            activation.apply(Target::default(), &mut values);
            values
        });
        for i in 0..gate.len() {
            by_gate[i] = gradient[i] * up[i] * (above[i] - below[i]) / (2.0 * NUDGE);
            by_up[i] = gradient[i] * activated[i];
        }
    });
    [by_gate, by_up]
}

/// The operands and the results are the queries, the keys and the values.
fn through_attention(
    layer: &Layer,
    operands: [&[f32]; 3],
    len: usize,
    gradient: &[f32],
) -> Result<[Vec<f32>; 3]> {
    let sequences = gradient.len() / (len * layer.config.heads * layer.config.head_dim);
    let of_sequence = |index: usize| {
        let own = |all: &[f32]| index * all.len() / sequences..(index + 1) * all.len() / sequences;
        through_sequence(layer, operands.map(|all| &all[own(all)]), len, &gradient[own(gradient)])
    };
    let each = (0..sequences).into_par_iter().map(of_sequence).collect::<Result<Vec<_>>>()?;
    Ok([0, 1, 2]
        .map(|operand| Vec::from_iter(each.iter().map(|parts| &parts[operand][..])).concat()))
}

/// The same for one sequence.
fn through_sequence(
    layer: &Layer,
    operands: [&[f32]; 3],
    len: usize,
    gradient: &[f32],
) -> Result<[Vec<f32>; 3]> {
    let config = &layer.config;
    let dim = config.head_dim;
    let mut results = operands.map(|operand| vec![0.0; operand.len()]);
    for head in 0..config.heads {
        let shared = (head / (config.heads / config.kv_heads), config.kv_heads);
        // Where this head's part of each token lies in each operand.
        let places = [(head, config.heads), shared, shared]
            .map(|(head, heads)| (0..len).map(move |token| (token * heads + head) * dim));
        let gather = |values: &[f32], operand: usize| {
            Vec::from_iter(places[operand].clone().map(|at| &values[at..][..dim])).concat()
        };
        let own = [0, 1, 2].map(|operand| gather(operands[operand], operand));
        let parts = through_head(layer, &own, &gather(gradient, 0))?;
        for ((result, places), part) in results.iter_mut().zip(places).zip(parts) {
            places.zip(part.chunks(dim)).for_each(|(at, part)| add(&mut result[at..], part));
        }
    }
    Ok(results)
}

fn through_head(
    layer: &Layer,
    [queries, keys, values]: &[Vec<f32>; 3],
    gradient: &[f32],
) -> Result<[Vec<f32>; 3]> {
    let config = &layer.config;
    let dim = config.head_dim;
    let len = queries.len() / dim;
    let mut scores = times_transposed(queries, keys, dim)?;
    scores.iter_mut().for_each(|score| *score *= config.query_scale);
    soft_cap(&mut scores, config.attention_cap);

    let mut shares = vec![0.0; scores.len()];
    let mut by_scores = times_transposed(gradient, values, dim)?;
    for (token, (shares, slopes)) in
        shares.chunks_mut(len).zip(by_scores.chunks_mut(len)).enumerate()
    {
        let visible =
            (token + 1).saturating_sub(layer.reach.window.unwrap_or(usize::MAX))..token + 1;
        shares[visible.clone()].copy_from_slice(&scores[token * len..][visible.clone()]);
        activation::softmax(Target::default(), &mut shares[visible]);
        let mean = dot(shares, slopes);
        for (slope, share) in slopes.iter_mut().zip(shares) {
            *slope = *share * (*slope - mean) * config.query_scale;
        }
    }
    through_cap(config.attention_cap, &scores, &mut by_scores);
    Ok([
        times(&by_scores, keys, dim)?,
        times(&transposed(&by_scores, len), queries, dim)?,
        times(&transposed(&shares, len), gradient, dim)?,
    ])
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    let sum = reduce::dot(Target::default(), a, b, Accumulation::F32);
    sum.expect("both have the same length") as f32
}
