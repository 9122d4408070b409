//! The best grids that blocks can store: an f16 unit, times a small integer for each group.

use std::array::from_fn;
use std::ops::Range;

use half::f16;
use packmat_simd::ROUNDER;

use super::groups::{Each, GROUPS, Grids, Groups, Ladder, inverse};
use super::search::{best_grids, least_squares, with_extreme_at};
use crate::ggml::layout::{BlockLayout, Scales};

/// Where one group is far larger than the others, those have small multiples and are rounded
/// coarsely. Units that are a little larger give them a second chance.
const SLACK: f32 = 4.0;

/// The scales of 16 groups, or their negated offsets. The groups of a block have the same unit.
#[derive(Clone, Copy, Default)]
pub(super) struct Factors {
    /// Each is an f16.
    pub(super) units: Each,
    /// Each is an integer.
    pub(super) multiples: Each,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Header {
    pub(super) scales: Factors,
    pub(super) negated_offsets: Factors,
}

impl Header {
    pub(super) fn grids(&self) -> Grids {
        let Self { scales, negated_offsets: offsets } = self;
        Grids {
            scales: from_fn(|group| scales.units[group] * scales.multiples[group]),
            offsets: from_fn(|group| -offsets.units[group] * offsets.multiples[group]),
        }
    }
}

/// The least multiple and the greatest.
fn multiples(layout: &BlockLayout) -> [f32; 2] {
    match layout.scales {
        Scales::Multiples { multiples, .. } => multiples.range().map(|end| end as f32),
        _ => [1.0; 2],
    }
}

/// The magnitude up to which any values fit.
pub(super) fn largest_value(layout: &BlockLayout) -> f32 {
    let [_, greatest_multiple] = multiples(layout);
    let largest_scale = f16::MAX.to_f32_const() * greatest_multiple;
    if layout.has_offsets() { largest_scale } else { largest_scale * Ladder::of(layout).greatest }
}

fn nearest_f16(value: f32) -> f32 {
    let largest = f16::MAX.to_f32_const();
    f16::from_f32_const(value.clamp(-largest, largest)).to_f32_const()
}

/// The best header so far, with each group's error.
struct Best<'a> {
    groups: &'a Groups,
    header: Header,
    errors: Each,
}

impl<'a> Best<'a> {
    fn new(groups: &'a Groups, header: Header) -> Self {
        Self { groups, header, errors: groups.try_grids(&header.grids()).ee }
    }

    fn near(groups: &'a Groups, wanted: &Grids, slack: f32) -> Self {
        let near = |wanted: &Each| Factors::near(wanted, groups.layout, slack);
        let offsets =
            groups.layout.has_offsets().then(|| near(&wanted.offsets.map(|offset| -offset)));
        Self::new(
            groups,
            Header { scales: near(&wanted.scales), negated_offsets: offsets.unwrap_or_default() },
        )
    }

    /// Takes over each run of `len` groups that `other` suits better.
    fn merge(&mut self, other: &Self, len: usize) {
        for run in runs(len) {
            let error = |best: &Self| best.errors[run.clone()].iter().sum::<f32>();
            if error(other) < error(self) {
                for group in run {
                    self.errors[group] = other.errors[group];
                    self.header.scales.copy(&other.header.scales, group);
                    self.header.negated_offsets.copy(&other.header.negated_offsets, group);
                }
            }
        }
    }

    /// Rounding a scale moves it off the bottom of its dip, and then a neighbour may be better.
    fn try_neighbouring_scales(&mut self) {
        let centre = self.header;
        let range = multiples(self.groups.layout);
        for step in [-1, 1, -2, 2, -3, 3] {
            let header = Header { scales: centre.scales.moved(step, range), ..centre };
            self.merge(&Self::new(self.groups, header), 1);
        }
    }

    /// The same with offsets. Each scale tries those that keep the middle of its grid about where
    /// `wanted` has it.
    fn try_neighbouring_grids(&mut self, wanted: &Grids) {
        let centre = self.header;
        let range = multiples(self.groups.layout);
        let middle_level = self.groups.ladder.greatest / 2.0;
        for scale_step in -1..=1 {
            let scales = centre.scales.moved(scale_step, range);
            let negated_offsets = centre.negated_offsets.nearest_to(range, |group| {
                let scale = scales.units[group] * scales.multiples[group];
                (scale - wanted.scales[group]) * middle_level - wanted.offsets[group]
            });
            for offset_step in -1..=1 {
                let header =
                    Header { scales, negated_offsets: negated_offsets.moved(offset_step, range) };
                self.merge(&Self::new(self.groups, header), 1);
            }
        }
    }

    /// Fits each block's units to its multiples and levels, by least squares.
    fn refit_units(&mut self) {
        let block_groups = self.groups.layout.groups();
        let trial = self.groups.try_grids(&self.header.grids());
        let mut header = self.header;
        let scales = header.scales.multiples;
        let offsets = header.negated_offsets.multiples;
        for block in runs(block_groups) {
            let sum = |term: &dyn Fn(usize) -> f32| block.clone().map(term).sum::<f32>();
            let aa = sum(&|g| scales[g] * scales[g] * trial.ll[g]);
            let ab = sum(&|g| -scales[g] * offsets[g] * trial.l[g]);
            let bb = sum(&|g| offsets[g] * offsets[g] * self.groups.total_weights[g]);
            let ea = sum(&|g| scales[g] * trial.el[g]);
            let eb = sum(&|g| -offsets[g] * trial.e[g]);
            let [scale_change, offset_change] =
                least_squares([aa, ab, bb], [ea, eb]).unwrap_or([ea * inverse(aa), 0.0]);
            header.scales.add_to_unit(block.clone(), scale_change);
            header.negated_offsets.add_to_unit(block, offset_change);
        }
        self.merge(&Self::new(self.groups, header), block_groups);
    }
}

fn runs(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..GROUPS).step_by(len).map(move |start| start..start + len)
}

impl Factors {
    /// The largest of each block gets the multiple of greatest magnitude, less `slack`.
    fn near(wanted: &Each, layout: &BlockLayout, slack: f32) -> Self {
        let range @ [least, greatest] = multiples(layout);
        let end = if -least > greatest { least + slack } else { greatest - slack };
        let mut factors = Self::default();
        for block in runs(layout.groups()) {
            let larger = |a: f32, b: f32| if b.abs() > a.abs() { b } else { a };
            let exact = wanted[block.clone()].iter().copied().fold(0.0, larger) / end;
            let mut unit = nearest_f16(exact);
            // A subnormal unit is coarse. Rounded down, it would leave the largest out of reach.
            if least < greatest && (exact.abs() - unit.abs()) * end.abs() > unit.abs() {
                unit =
                    nearest_f16(unit + f16::MIN_POSITIVE_SUBNORMAL.to_f32_const().copysign(exact));
            }
            factors.units[block].fill(unit);
        }
        factors.nearest_to(range, |group| wanted[group])
    }

    /// With the same units.
    fn nearest_to(self, [least, greatest]: [f32; 2], wanted: impl Fn(usize) -> f32) -> Self {
        let multiple =
            |group: usize| (wanted(group) * inverse(self.units[group])).clamp(least, greatest);
        Self { multiples: from_fn(|group| multiple(group) + ROUNDER - ROUNDER), ..self }
    }

    fn moved(self, step: i8, [least, greatest]: [f32; 2]) -> Self {
        let moved = |multiple: f32| (multiple + f32::from(step)).clamp(least, greatest);
        Self { multiples: self.multiples.map(moved), ..self }
    }

    fn add_to_unit(&mut self, block: Range<usize>, change: f32) {
        let unit = nearest_f16(self.units[block.start] + change);
        self.units[block].fill(unit);
    }

    fn copy(&mut self, other: &Self, group: usize) {
        self.units[group] = other.units[group];
        self.multiples[group] = other.multiples[group];
    }
}

pub(super) fn best(groups: &Groups) -> Header {
    let layout = groups.layout;
    let wanted = best_grids(groups);
    let with_slack = |slack: f32| {
        let mut best = Best::near(groups, &wanted, slack);
        if layout.has_offsets() {
            best.try_neighbouring_grids(&wanted);
        } else {
            best.try_neighbouring_scales();
        }
        best.refit_units();
        best
    };
    let mut best =
        if layout.groups() > 1 { with_slack(0.0) } else { Best::near(groups, &wanted, 0.0) };
    if layout.has_offsets() {
        best.merge(&with_slack(SLACK), layout.groups());
    } else {
        // Values that lie on a grid already, or on few of its levels, may fit the plain one best.
        let plain = with_extreme_at(groups, groups.ladder.least);
        best.merge(&Best::near(groups, &plain, 0.0), layout.groups());
    }
    best.header
}
