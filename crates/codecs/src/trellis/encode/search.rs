//! Viterbi's search for the numbers, with error feedback along each path.
//!
//! ```text
//! for each column:
//!     for each of the four paths: target = weight + the shares of that path's earlier errors
//!     settle the column 64 back as the cheapest path has it, and drop the paths that disagree
//!     for each state: extend the cheaper of the two paths that lead to it
//! ```
//!
//! Paths nearly always agree 64 columns back, so they need to carry only that many errors.
//! The rows of a matrix are independent, and each lane searches for one.

use packmat_simd::{Extras, Kernel, Simd, Target};

use super::paths::{AllChoices, Choices, Paths, STATES, Step};
use crate::feedback::{Column, Feedback, SIDE, Square};
use crate::trellis::levels::Levels;
use crate::trellis::{MIDDLE, SEQUENCES};

/// What a search has found for the rows of a band.
pub(super) struct Found {
    /// By column.
    pub(super) levels: Vec<[u8; SIDE]>,
    /// What each row's errors cost, in the units of the levels.
    pub(super) costs: [f32; SIDE],
}

/// For the first `rows` rows of a band.
pub(super) fn run(
    target: Target,
    levels: &Levels,
    feedback: Option<&Feedback>,
    weights: &[Square],
    rows: usize,
) -> Found {
    let choices = &Choices::all(levels);
    let (errors, costs) = target.run(Search { target, choices, feedback, weights, rows });
    let columns = weights.iter().zip(&errors).flat_map(|(w, errors)| w.iter().zip(errors.iter()));
    // The cast rounds down, and the half makes that the nearest byte.
    let level = |weight: f32, error: f32| (weight - error + (MIDDLE + 0.5)) as u8;
    let levels = columns.map(|(w, errors)| std::array::from_fn(|row| level(w[row], errors[row])));
    Found { levels: levels.collect(), costs }
}

struct Search<'a> {
    target: Target,
    choices: &'a AllChoices,
    feedback: Option<&'a Feedback>,
    weights: &'a [Square],
    rows: usize,
}

impl Kernel for Search<'_> {
    /// Each weight less its level, and each row's cost.
    type Output = (Vec<Square>, [f32; SIDE]);
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Self::Output {
        let mut all_paths = vec![Paths::new(s); self.rows.div_ceil(S::LANES)];
        let mut errors = Vec::with_capacity(self.weights.len());
        for block in 0..self.weights.len() {
            let distant = match self.feedback {
                Some(feedback) => feedback.distant_shares(self.target, block, &errors),
                None => Square::ZERO,
            };
            let mut settled = Square::ZERO;
            for (vector, paths) in all_paths.iter_mut().enumerate() {
                self.search_block(s, paths, block, vector * S::LANES, &distant, &mut settled);
            }
            if block > 0 {
                errors.push(settled);
            }
        }
        let mut last = Square::ZERO;
        let mut costs = [0.0; SIDE];
        for (vector, paths) in all_paths.iter_mut().enumerate() {
            for place in 0..SIDE {
                s.store(paths.settle(s, place), &mut last[place][vector * S::LANES..]);
            }
            s.store(paths.settled_cost, &mut costs[vector * S::LANES..]);
        }
        errors.push(last);
        (errors, costs)
    }
}

impl Search<'_> {
    /// Extends the paths of the rows from `row` on through one block. That settles the errors of
    /// the block before.
    #[inline(always)]
    fn search_block<S: Simd>(
        &self,
        s: S,
        paths: &mut Paths<S>,
        block: usize,
        row: usize,
        distant: &Square,
        settled: &mut Square,
    ) {
        let sequence_len = self.weights.len() * SIDE / SEQUENCES;
        for place in 0..SIDE {
            let col = block * SIDE + place;
            if col.is_multiple_of(sequence_len) {
                paths.restart(s);
            }
            let weight = s.load(&self.weights[block][place][row..]);
            let mut step = Step { place, weight, targets: [weight; STATES], cost: 1.0 };
            if let Some(feedback) = self.feedback {
                let Column { cost, own_block, block_before } = feedback.column(col);
                let mut common = s.add(weight, s.load(&distant[place][row..]));
                for (&share, errors) in block_before.iter().zip(&settled[..place]) {
                    common = s.add(common, s.mul(s.splat(share), s.load(&errors[row..])));
                }
                step = Step { targets: [common; STATES], cost, ..step };
                paths.add_shares(s, block_before, place..SIDE, &mut step.targets);
                paths.add_shares(s, own_block, 0..place, &mut step.targets);
            }
            s.store(paths.settle(s, place), &mut settled[place][row..]);
            paths.extend(s, self.choices, &step);
        }
    }
}
