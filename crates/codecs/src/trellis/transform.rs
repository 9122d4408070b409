//! The Hadamard transform that mixes the columns of a row.
//!
//! It has two stages. The first mixes each block of 64 columns. The second mixes the four columns
//! that have the same place in the row's four quarters. So each column is spread over 256 others
//! in any row of whole blocks, whether or not their count is a power of two.
//!
//! Neither stage is normalised. They only add and subtract, and in the same order on every target.

use packmat_simd::{MAX_LANES, Simd, unroll};

use super::BLOCK_COLS;

/// The second stage mixes these parts of a row.
pub(super) const QUARTERS: usize = 4;
/// In a shorter row, two quarters would share a block, and the second stage would undo a part of
/// the first. So it has only the first.
pub(super) const TWO_STAGES_FROM: usize = QUARTERS * BLOCK_COLS;

/// What [`forward`] and then [`backward`] multiply a row of `len` values by.
pub(super) fn gain(len: usize) -> f32 {
    (if len < TWO_STAGES_FROM { BLOCK_COLS } else { QUARTERS * BLOCK_COLS }) as f32
}

/// Transforms `values` times their scales into `out`, whose length they are padded to with zeros.
/// `scales(at)` loads those from column `at` on.
#[inline(always)]
pub(super) fn forward<S: Simd>(
    s: S,
    values: &[f32],
    scales: impl Fn(usize) -> S::F32,
    out: &mut [f32],
) {
    let (whole, rest) = values.as_chunks::<BLOCK_COLS>();
    let mut padded = [0.0; BLOCK_COLS];
    if !rest.is_empty() {
        padded[..rest.len()].copy_from_slice(rest);
    }
    for (block, out) in out.as_chunks_mut::<BLOCK_COLS>().0.iter_mut().enumerate() {
        let values = whole.get(block).unwrap_or(&padded);
        mix_block(
            s,
            #[inline(always)]
            |at| s.mul(s.load(&values[at..]), scales(block * BLOCK_COLS + at)),
            #[inline(always)]
            |at, mixed| s.store(mixed, &mut out[at..]),
        );
    }
    mix_quarters(s, out);
}

/// The transpose of [`forward`]: transforms `values` in place, and then scales them.
#[inline(always)]
pub(super) fn backward<S: Simd>(s: S, values: &mut [f32], scales: impl Fn(usize) -> S::F32) {
    mix_quarters(s, values);
    for (block, out) in values.as_chunks_mut::<BLOCK_COLS>().0.iter_mut().enumerate() {
        let values = *out;
        mix_block(
            s,
            #[inline(always)]
            |at| s.load(&values[at..]),
            #[inline(always)]
            |at, mixed| s.store(s.mul(mixed, scales(block * BLOCK_COLS + at)), &mut out[at..]),
        );
    }
}

/// Six rounds of sums and differences, of values that lie 1, 2, 4, … 32 apart.
#[inline(always)]
fn mix_block<S: Simd>(s: S, load: impl Fn(usize) -> S::F32, mut store: impl FnMut(usize, S::F32)) {
    let count = BLOCK_COLS / S::LANES;
    let mut vectors = [s.splat(0.0); BLOCK_COLS];
    for index in 0..count {
        vectors[index] = mix_lanes(s, load(index * S::LANES));
    }
    const ROUNDS: usize = BLOCK_COLS.ilog2() as usize;
    unroll!(for round in 0..ROUNDS {
        let distance = (1 << round) / S::LANES;
        for pair in 0..if distance > 0 { count / 2 } else { 0 } {
            let first = pair + pair / distance * distance;
            let second = first + distance;
            [vectors[first], vectors[second]] = butterfly(s, vectors[first], vectors[second]);
        }
    });
    for index in 0..count {
        store(index * S::LANES, vectors[index]);
    }
}

/// The rounds within one vector.
#[inline(always)]
fn mix_lanes<S: Simd>(s: S, mut vector: S::F32) -> S::F32 {
    const ROUNDS: usize = MAX_LANES.ilog2() as usize;
    const SIGNS: [[f32; MAX_LANES]; ROUNDS] = {
        let mut signs = [[1.0; MAX_LANES]; ROUNDS];
        let mut index = 0;
        while index < ROUNDS * MAX_LANES {
            let round = index / MAX_LANES;
            let lane = index % MAX_LANES;
            if lane >> round & 1 == 1 {
                signs[round][lane] = -1.0;
            }
            index += 1;
        }
        signs
    };
    unroll!(for round in 0..ROUNDS {
        if 1 << round < S::LANES {
            // A product with ±1 is exact, so it does not matter whether this is fused.
            vector = s.mul_add(vector, s.load(&SIGNS[round]), s.swap_lanes(vector, 1 << round));
        }
    });
    vector
}

#[inline(always)]
fn mix_quarters<S: Simd>(s: S, values: &mut [f32]) {
    if values.len() < TWO_STAGES_FROM {
        return;
    }
    let quarter = values.len() / QUARTERS;
    let (left, right) = values.split_at_mut(2 * quarter);
    let (first, second) = left.split_at_mut(quarter);
    let (third, fourth) = right.split_at_mut(quarter);
    let left = first.chunks_exact_mut(S::LANES).zip(second.chunks_exact_mut(S::LANES));
    let right = third.chunks_exact_mut(S::LANES).zip(fourth.chunks_exact_mut(S::LANES));
    for ((first, second), (third, fourth)) in left.zip(right) {
        let [left_sum, left_difference] = butterfly(s, s.load(first), s.load(second));
        let [right_sum, right_difference] = butterfly(s, s.load(third), s.load(fourth));
        s.store(s.add(left_sum, right_sum), first);
        s.store(s.add(left_difference, right_difference), second);
        s.store(s.sub(left_sum, right_sum), third);
        s.store(s.sub(left_difference, right_difference), fourth);
    }
}

#[inline(always)]
fn butterfly<S: Simd>(s: S, a: S::F32, b: S::F32) -> [S::F32; 2] {
    [s.add(a, b), s.sub(a, b)]
}
