//! The best grids that blocks can store: an f16 unit, times a small integer for each group.

use std::array::from_fn;
use std::ops::Range;

use half::f16;

use super::groups::{Each, GROUPS, Grids, Groups, inverse};
use super::ladder::Ladder;
use super::search::{best_grids, least_squares, plain_grids, rough_grids};
use super::steps::Steps;
use crate::ggml::layout::BlockLayout;

/// Where one group is far larger than the others, those have small multiples and are rounded
/// coarsely. Units that are a little larger give them a second chance.
const SLACK: f32 = 1.0 / 16.0;
/// With no more than these, a unit that is too large leaves most groups without a scale.
const FEW_MULTIPLES: usize = 16;
/// Feedback may call for larger scales than the plain ones, and a ladder that is turned over does too. Units
/// leave this much room for that, if the multiples have a sign and if they have none.
const ROOM_WITH_SIGNS: f32 = 3.0 / 16.0;
const ROOM: f32 = 1.0 / 16.0;

/// The scales of 16 groups, or their negated offsets. The groups of a block have the same unit.
#[derive(Clone, Copy, Default)]
pub(super) struct Factors {
    /// Each is an f16.
    pub(super) units: Each,
    /// Each is one of the type's [`Steps`].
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

    /// Gives one `group` what another has in `source`.
    pub(super) fn copy(&mut self, group: usize, source: &Self, source_group: usize) {
        let pairs = [
            (&mut self.scales, &source.scales),
            (&mut self.negated_offsets, &source.negated_offsets),
        ];
        for (factors, source) in pairs {
            factors.units[group] = source.units[source_group];
            factors.multiples[group] = source.multiples[source_group];
        }
    }

    /// With units that suit the largest of the `wanted` grids in each block.
    fn near(layout: &BlockLayout, wanted: &Grids, slack: f32) -> Self {
        let near = |wanted: &Each| Factors::near(wanted, layout, slack);
        let offsets = layout.has_offsets().then(|| near(&wanted.offsets.map(|offset| -offset)));
        Self { scales: near(&wanted.scales), negated_offsets: offsets.unwrap_or_default() }
    }
}

/// The magnitude up to which any values fit.
pub(super) fn largest_value(layout: &BlockLayout) -> f32 {
    let largest_scale = f16::MAX.to_f32_const() * Steps::of(layout).greatest;
    if layout.has_offsets() { largest_scale } else { largest_scale * Ladder::of(layout).greatest }
}

fn nearest_f16(value: f32) -> f32 {
    let largest = f16::MAX.to_f32_const();
    f16::from_f32_const(value.clamp(-largest, largest)).to_f32_const()
}

/// The best header so far, with each group's error.
struct Best<'a> {
    groups: &'a Groups<'a>,
    header: Header,
    errors: Each,
}

impl<'a> Best<'a> {
    fn new(groups: &'a Groups<'a>, header: Header) -> Self {
        Self { groups, header, errors: groups.try_grids(&header.grids()).ee }
    }

    fn near(groups: &'a Groups<'a>, wanted: &Grids, slack: f32) -> Self {
        Self::new(groups, Header::near(groups.layout, wanted, slack))
    }

    /// Takes over each run of `len` groups that `other` suits better.
    fn merge(&mut self, other: &Self, len: usize) {
        for run in runs(len) {
            let error = |best: &Self| best.errors[run.clone()].iter().sum::<f32>();
            if error(other) < error(self) {
                for group in run {
                    self.errors[group] = other.errors[group];
                    self.header.copy(group, &other.header, group);
                }
            }
        }
    }

    fn try_neighbours(&mut self, wanted: &Grids) {
        if self.groups.layout.has_offsets() {
            self.try_neighbouring_grids(wanted);
        } else {
            self.try_neighbouring_scales();
        }
    }

    /// Rounding a scale moves it off the bottom of its dip, and then a neighbour may be better.
    fn try_neighbouring_scales(&mut self) {
        let centre = self.header;
        let range = Steps::of(self.groups.layout);
        // A lattice's steps are coarse, and its trials slow.
        let steps = if self.groups.layout.is_lattice() { 2 } else { 6 };
        for step in [-1, 1, -2, 2, -3, 3].into_iter().take(steps) {
            let header = Header { scales: centre.scales.moved(step, range), ..centre };
            self.merge(&Self::new(self.groups, header), 1);
        }
    }

    /// The same with offsets. Each scale tries those that keep the middle of its grid about where
    /// `wanted` has it.
    fn try_neighbouring_grids(&mut self, wanted: &Grids) {
        let centre = self.header;
        let range = Steps::of(self.groups.layout);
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
        let range = Steps::of(layout);
        let end = range.end(slack);
        let mut factors = Self::default();
        for block in runs(layout.groups()) {
            let larger = |a: f32, b: f32| if b.abs() > a.abs() { b } else { a };
            let exact = wanted[block.clone()].iter().copied().fold(0.0, larger) / end;
            let mut unit = nearest_f16(exact);
            // A subnormal unit is coarse. Rounded down, it would leave the largest out of reach.
            if layout.groups() > 1
                && (exact.abs() - unit.abs()) * end.abs() > range.step * unit.abs()
            {
                unit =
                    nearest_f16(unit + f16::MIN_POSITIVE_SUBNORMAL.to_f32_const().copysign(exact));
            }
            factors.units[block].fill(unit);
        }
        factors.nearest_to(range, |group| wanted[group])
    }

    /// With the same units.
    fn nearest_to(self, range: Steps, wanted: impl Fn(usize) -> f32) -> Self {
        let multiple = |group: usize| range.nearest(wanted(group) * inverse(self.units[group]));
        Self { multiples: from_fn(multiple), ..self }
    }

    fn moved(self, steps: i8, range: Steps) -> Self {
        Self { multiples: self.multiples.map(|multiple| range.moved(multiple, steps)), ..self }
    }

    fn add_to_unit(&mut self, block: Range<usize>, change: f32) {
        let unit = nearest_f16(self.units[block.start] + change);
        self.units[block].fill(unit);
    }
}

/// For groups that are neighbours, and so whole blocks.
pub(super) fn best(groups: &Groups<'_>) -> Header {
    let layout = groups.layout;
    let wanted = best_grids(groups);
    let around = |wanted: &Grids, slack: f32| {
        let mut best = Best::near(groups, wanted, slack);
        best.try_neighbours(wanted);
        best.refit_units();
        best
    };
    let has_multiples = layout.groups() > 1;
    let mut best =
        if has_multiples { around(&wanted, 0.0) } else { Best::near(groups, &wanted, 0.0) };
    if has_multiples && (layout.has_offsets() || layout.is_lattice()) {
        best.merge(&around(&wanted, SLACK), layout.groups());
        // An outlier's best grid may be several times as wide as its plain one, and so would be the unit.
        if layout.has_offsets() && Steps::of(layout).count() <= FEW_MULTIPLES {
            best.merge(&around(&rough_grids(groups), 0.0), layout.groups());
        }
    } else {
        // Values that lie on a grid already, or on few of its levels, may fit the plain one best.
        best.merge(&Best::near(groups, &plain_grids(groups), 0.0), layout.groups());
    }
    best.header
}

/// Units for groups that are neighbours, and whose multiples will be chosen with feedback.
pub(super) fn with_room(groups: &Groups<'_>, wanted: &Grids) -> Header {
    let has_signs = Steps::of(groups.layout).least < 0.0;
    Header::near(groups.layout, wanted, if has_signs { ROOM_WITH_SIGNS } else { ROOM })
}

/// For groups of different blocks. They keep those blocks' `units`, unless each is a whole block.
pub(super) fn best_with_units(groups: &Groups<'_>, units: &Header) -> Header {
    if groups.layout.groups() == 1 {
        return best(groups);
    }
    let wanted = best_grids(groups);
    let range = Steps::of(groups.layout);
    let nearest = Header {
        scales: units.scales.nearest_to(range, |group| wanted.scales[group]),
        negated_offsets: units.negated_offsets.nearest_to(range, |group| -wanted.offsets[group]),
    };
    let mut best = Best::new(groups, nearest);
    best.try_neighbours(&wanted);
    best.header
}
