//! Each group's best grid, if its scale and offset could be any real numbers.
//!
//! The error is a jagged function of those, with a dip for each way to assign the levels. So the
//! search starts from many grids that put a group's extremes near the ends of the ladder. Each gives
//! an assignment, and least squares then finds the bottom of its dip.

use std::array::from_fn;

use super::groups::{Each, GROUPS, Grids, Groups, Trial};

/// How far past the end of the ladder a group's extreme is put, in rungs.
const OVERSHOOTS: [f32; 11] = [0.0, 0.3, -0.3, 0.6, -0.6, 0.9, -0.9, 1.3, -1.3, 1.8, -1.8];
/// With 8 bits, the best of more grids gains only a few tenths of a decibel.
const FEW_OVERSHOOTS: [f32; 4] = [0.0, -0.7, -1.4, -2.1];
/// The same for grids with offsets, whose two ends move independently.
const OVERSHOOTS_AT_BOTH_ENDS: [f32; 5] = [0.0, 0.4, -0.4, 0.8, -0.8];
/// Where a group's largest magnitude is put, as a share of a lattice's largest level.
const LATTICE_REACHES: [f32; 5] = [1.0, 1.15, 0.87, 1.3, 0.75];

/// The best grid so far for each group.
struct Best<'a> {
    groups: &'a Groups<'a>,
    grids: Grids,
    errors: Each,
}

impl<'a> Best<'a> {
    fn new(groups: &'a Groups<'a>) -> Self {
        Self { groups, grids: Grids::default(), errors: [f32::INFINITY; GROUPS] }
    }

    fn start_from(&mut self, grids: &Grids) {
        let trial = self.groups.try_grids(grids);
        for group in 0..GROUPS {
            let [scale, offset] = if self.groups.layout.has_offsets() {
                self.changes_to_both(&trial, group, grids.offsets[group])
            } else {
                [trial.el[group] / trial.ll[group].max(f32::MIN_POSITIVE), 0.0]
            };
            let error = trial.ee[group]
                + scale * (scale * trial.ll[group] - 2.0 * trial.el[group])
                + offset * (offset * self.groups.total_weights[group] - 2.0 * trial.e[group])
                + 2.0 * scale * offset * trial.l[group];
            if error < self.errors[group] {
                self.errors[group] = error;
                self.grids.scales[group] = grids.scales[group] + scale;
                self.grids.offsets[group] = grids.offsets[group] + offset;
            }
        }
    }

    /// The changes to the scale and the offset that suit the trial's levels best.
    fn changes_to_both(&self, trial: &Trial, group: usize, offset: f32) -> [f32; 2] {
        let Trial { el, ll, e, l, .. } = trial;
        let change = least_squares(
            [ll[group], l[group], self.groups.total_weights[group]],
            [el[group], e[group]],
        );
        let offset_change =
            change.map_or(0.0, |[_, offset]| offset).min(greatest_offset(self.groups) - offset);
        let scale_change =
            (el[group] - offset_change * l[group]) / ll[group].max(f32::MIN_POSITIVE);
        [scale_change, offset_change]
    }
}

/// An offset that is a multiple of its block's unit is never above 0.
fn greatest_offset(groups: &Groups<'_>) -> f32 {
    if groups.layout.groups() > 1 { 0.0 } else { f32::INFINITY }
}

/// Solves `[[aa, ab], [ab, bb]] · x = [ea, eb]`, unless its two columns are nearly parallel.
pub(super) fn least_squares([aa, ab, bb]: [f32; 3], [ea, eb]: [f32; 2]) -> Option<[f32; 2]> {
    let determinant = aa * bb - ab * ab;
    (determinant > 1e-5 * aa * bb)
        .then(|| [(ea * bb - eb * ab) / determinant, (eb * aa - ea * ab) / determinant])
}

/// The grid that puts each group's largest magnitude at `level`.
fn with_extreme_at(groups: &Groups<'_>, level: f32) -> Grids {
    let extreme = |group: usize| {
        let [least, greatest] = [groups.least[group], groups.greatest[group]];
        if -least > greatest { least } else { greatest }
    };
    Grids { scales: from_fn(|group| extreme(group) / level), ..Grids::default() }
}

/// The grid that puts each group's least value at one level and its greatest at another, as far as its offset can.
fn with_ends_at(groups: &Groups<'_>, [low, high]: [f32; 2]) -> Grids {
    let most = greatest_offset(groups);
    let least: Each = groups.least.map(|value| value.min(most));
    let scales: Each = from_fn(|group| (groups.greatest[group] - least[group]) / (high - low));
    Grids { scales, offsets: from_fn(|group| (least[group] - low * scales[group]).min(most)) }
}

/// The grid that puts each group's largest magnitude at that share of a lattice's largest level. The
/// signs are stored, so the scale needs none.
fn with_reach(groups: &Groups<'_>, reach: f32) -> Grids {
    let grids = with_extreme_at(groups, reach * groups.ladder.greatest);
    Grids { scales: grids.scales.map(f32::abs), ..grids }
}

/// The grid that just holds each group's extremes.
pub(super) fn plain_grids(groups: &Groups<'_>) -> Grids {
    if groups.layout.has_offsets() {
        with_ends_at(groups, [0.0, groups.ladder.greatest])
    } else if groups.layout.is_lattice() {
        with_reach(groups, 1.0)
    } else {
        with_extreme_at(groups, groups.ladder.least)
    }
}

/// The bottom of the dip that the plain grid lies in.
pub(super) fn rough_grids(groups: &Groups<'_>) -> Grids {
    let mut best = Best::new(groups);
    best.start_from(&plain_grids(groups));
    best.grids
}

pub(super) fn best_grids(groups: &Groups<'_>) -> Grids {
    let ladder = &groups.ladder;
    let mut best = Best::new(groups);
    if groups.layout.is_lattice() {
        for reach in LATTICE_REACHES {
            best.start_from(&with_reach(groups, reach));
        }
    } else if groups.layout.has_offsets() {
        for below in OVERSHOOTS_AT_BOTH_ENDS {
            for above in OVERSHOOTS_AT_BOTH_ENDS {
                best.start_from(&with_ends_at(groups, [-below, ladder.greatest + above]));
            }
        }
    } else if ladder.least == -ladder.greatest {
        for overshoot in FEW_OVERSHOOTS {
            best.start_from(&with_extreme_at(groups, ladder.least - overshoot));
        }
    } else {
        // A negative scale turns the ladder over, which may suit a group better.
        let rungs = ladder.table.map_or(ladder.greatest - ladder.least, |_| 15.0);
        let rung = (ladder.greatest - ladder.least) / rungs;
        for overshoot in OVERSHOOTS {
            best.start_from(&with_extreme_at(groups, ladder.least - overshoot * rung));
            best.start_from(&with_extreme_at(groups, ladder.greatest + overshoot * rung));
        }
    }
    let found = best.grids;
    best.start_from(&found);
    best.grids
}
