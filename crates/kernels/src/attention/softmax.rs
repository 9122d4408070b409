//! A softmax that meets its scores a page at a time.
//!
//! Each *share* is `2^(score - the largest score so far)`. When a larger one turns up, all that has
//! been gathered with the earlier shares *fades* by the difference.

use std::ops::Range;

use packmat_simd::Simd;

use super::block::{BLOCK_ROWS, PerRow};
use super::cache::PAGE_TOKENS;
use crate::activation::vector::exp2_of_negative;

/// The state of one row's softmax, or with arrays that of all rows of a block.
#[derive(Clone, Copy)]
pub(super) struct Softmax<T = f32> {
    pub(super) largest: T,
    /// The sum of all shares.
    pub(super) total: T,
}

impl Softmax {
    /// The largest score is finite from the start, so that a hidden token always gets the share 0.
    pub(super) const EMPTY: Self = Self { largest: f32::MIN, total: 0.0 };

    /// Takes one more score into the total. It gives the fading of the earlier shares.
    pub(super) fn add(&mut self, score: f32) -> f32 {
        let largest = self.largest.max(score);
        let [fading, share] = [self.largest, score].map(|own| (own - largest).exp2());
        *self = Self { largest, total: self.total * fading + share };
        fading
    }
}

impl Default for Softmax<PerRow> {
    fn default() -> Self {
        Self { largest: [Softmax::EMPTY.largest; _], total: [0.0; _] }
    }
}

impl Softmax<PerRow> {
    pub(super) fn of_row(&self, row: usize) -> Softmax {
        Softmax { largest: self.largest[row], total: self.total[row] }
    }

    /// Takes note of further scores, of which each row's largest is given. It gives the fading of the earlier
    /// shares, which the totals have then had, and the share of that score.
    #[inline(always)]
    pub(super) fn raise<S: Simd>(&mut self, s: S, rows: usize, scores: &PerRow) -> [PerRow; 2] {
        let [mut fadings, mut shares] = [[0.0; _]; 2];
        for row in (0..rows).step_by(S::LANES) {
            let [earlier, new] = [s.load(&self.largest[row..]), s.load(&scores[row..])];
            let largest = s.max(new, earlier);
            let [fading, share] =
                exp2_of_negative(s, [s.sub(earlier, largest), s.sub(new, largest)]);
            s.store(largest, &mut self.largest[row..]);
            s.store(s.mul(s.load(&self.total[row..]), fading), &mut self.total[row..]);
            s.store(fading, &mut fadings[row..]);
            s.store(share, &mut shares[row..]);
        }
        [fadings, shares]
    }
}

/// Each row's largest score in some columns, which are whole pairs of vectors. It is finite, like that of a [`Softmax`].
#[inline(always)]
pub(super) fn largest_of_rows<S: Simd>(
    s: S,
    scores: &[[f32; PAGE_TOKENS]],
    columns: Range<usize>,
) -> PerRow {
    let mut vectors = [s.splat(f32::MIN); BLOCK_ROWS];
    for (scores, vector) in scores.iter().zip(&mut vectors) {
        let mut largest = s.splat(f32::MIN);
        for pair in scores[columns.clone()].chunks_exact(2 * S::LANES) {
            largest = s.max(s.max(s.load(pair), s.load(&pair[S::LANES..])), largest);
        }
        *vector = largest;
    }
    fold_rows(
        s,
        scores.len(),
        &vectors,
        #[inline(always)]
        |a, b| s.max(a, b),
    )
}

/// The sum of the lanes of each of the first `rows` vectors.
#[inline(always)]
pub(super) fn sums_of_rows<S: Simd>(s: S, rows: usize, vectors: &[S::F32; BLOCK_ROWS]) -> PerRow {
    fold_rows(
        s,
        rows,
        vectors,
        #[inline(always)]
        |a, b| s.add(a, b),
    )
}

/// Joins the lanes of each of the first `rows` vectors by `merge`. That is faster for four at once.
#[inline(always)]
fn fold_rows<S: Simd>(
    s: S,
    rows: usize,
    vectors: &[S::F32; BLOCK_ROWS],
    merge: impl Fn(S::F32, S::F32) -> S::F32 + Copy,
) -> PerRow {
    let mut folded = [0.0; _];
    let fours = vectors.as_chunks::<4>().0.iter().zip(folded.as_chunks_mut().0);
    for (vectors, folded) in fours.take(rows.div_ceil(4)) {
        *folded = s.fold4(*vectors, merge);
    }
    folded
}
