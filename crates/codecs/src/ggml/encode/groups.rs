//! Sixteen groups side by side, and what it would cost to round them to some grids.

use std::array::from_fn;

use packmat_simd::{Extras, Kernel, Simd, Target};

use super::ladder::Ladder;
use super::lattice::TryLattice;
use crate::ggml::layout::{BlockLayout, Numbers, SPAN};

/// Whole blocks of every type that is written, and whole vectors on every target.
pub(super) const GROUPS: usize = 16;

/// A number for each group.
pub(super) type Each = [f32; GROUPS];

/// The values that each group can hold: `scale * level + offset`.
#[derive(Clone, Copy, Default)]
pub(super) struct Grids {
    pub(super) scales: Each,
    pub(super) offsets: Each,
}

/// `[k][j]` is the share that a group's value `k` takes of the error in its earlier value `j`.
pub(super) type Shares = [[f32; SPAN]; SPAN];

/// What divides by a scale. A group without one gets the level nearest to 0.
pub(super) fn inverse(scale: f32) -> f32 {
    if scale.is_normal() { scale.recip() } else { 0.0 }
}

#[inline(always)]
pub(super) fn inverses(scales: &Each) -> Each {
    let mut inverses = *scales;
    for scale in &mut inverses {
        *scale = inverse(*scale);
    }
    inverses
}

/// Weighted sums over each group, of its values' levels `l` and errors `e`. With feedback, an error
/// includes its shares of those before it.
#[derive(Clone, Copy, Default)]
pub(super) struct Trial {
    pub(super) ee: Each,
    pub(super) el: Each,
    pub(super) ll: Each,
    /// These two are summed only for types with offsets.
    pub(super) e: Each,
    pub(super) l: Each,
}

impl Trial {
    /// Adds one value of some groups to their `sums`, which are in the order of the fields.
    #[inline(always)]
    pub(super) fn add<S: Simd, const HAS_OFFSETS: bool>(
        s: S,
        [ee, el, ll, e, l]: &mut [S::F32; 5],
        weight: S::F32,
        error: S::F32,
        level: S::F32,
    ) {
        let weighted_error = s.mul(weight, error);
        let weighted_level = s.mul(weight, level);
        *ee = s.add(*ee, s.mul(weighted_error, error));
        *el = s.add(*el, s.mul(weighted_error, level));
        *ll = s.add(*ll, s.mul(weighted_level, level));
        if HAS_OFFSETS {
            *e = s.add(*e, weighted_error);
            *l = s.add(*l, weighted_level);
        }
    }

    #[inline(always)]
    pub(super) fn store<S: Simd>(&mut self, s: S, [ee, el, ll, e, l]: [S::F32; 5], lane: usize) {
        s.store(ee, &mut self.ee[lane..]);
        s.store(el, &mut self.el[lane..]);
        s.store(ll, &mut self.ll[lane..]);
        s.store(e, &mut self.e[lane..]);
        s.store(l, &mut self.l[lane..]);
    }
}

/// What each value of each group has become.
#[derive(Default)]
pub(super) struct Chosen {
    pub(super) levels: [Each; SPAN],
    /// The value, less what is held for it.
    pub(super) errors: [Each; SPAN],
    /// For a lattice, the entry that the level is a part of.
    pub(super) entries: [[u16; GROUPS]; SPAN],
}

pub(super) struct Groups<'a> {
    target: Target,
    pub(super) layout: &'static BlockLayout,
    pub(super) ladder: Ladder,
    pub(super) values: [Each; SPAN],
    /// What a squared error costs in each value.
    pub(super) weights: [Each; SPAN],
    shares: Option<&'a Shares>,
    pub(super) total_weights: Each,
    pub(super) least: Each,
    pub(super) greatest: Each,
}

impl<'a> Groups<'a> {
    /// The first 16 groups of `values`. Any that are missing hold zeros.
    pub(super) fn new(
        target: Target,
        layout: &'static BlockLayout,
        values: &[f32],
        importance: Option<&[f32]>,
    ) -> Self {
        let transposed = |all: &[f32]| {
            let mut transposed = [[0.0; GROUPS]; SPAN];
            for (group, values) in all.chunks_exact(layout.group_len).take(GROUPS).enumerate() {
                transposed.iter_mut().zip(values).for_each(|(each, &value)| each[group] = value);
            }
            transposed
        };
        let weights = importance.map_or([[1.0; GROUPS]; SPAN], transposed);
        Self::side_by_side(target, layout, transposed(values), weights, None)
    }

    pub(super) fn side_by_side(
        target: Target,
        layout: &'static BlockLayout,
        values: [Each; SPAN],
        weights: [Each; SPAN],
        shares: Option<&'a Shares>,
    ) -> Self {
        let len = layout.group_len;
        Self {
            target,
            layout,
            ladder: Ladder::of(layout),
            total_weights: fold(&weights[..len], |a, b| a + b),
            least: fold(&values[..len], |a, b| if b < a { b } else { a }),
            greatest: fold(&values[..len], |a, b| if b > a { b } else { a }),
            values,
            weights,
            shares,
        }
    }

    /// What it would cost to round each group to its grid.
    pub(super) fn try_grids(&self, grids: &Grids) -> Trial {
        if self.shares.is_some() || self.layout.is_lattice() {
            self.round(grids, &mut Chosen::default())
        } else if self.layout.has_offsets() {
            self.target.run(TryGrids::<true, _> { groups: self, grids, record: () })
        } else {
            self.target.run(TryGrids::<false, _> { groups: self, grids, record: () })
        }
    }

    /// The same, with a record of what each value becomes.
    pub(super) fn round(&self, grids: &Grids, chosen: &mut Chosen) -> Trial {
        match &self.layout.numbers {
            Numbers::Lattice(lattice) => {
                self.target.run(TryLattice { groups: self, grids, lattice, chosen })
            }
            _ => self.target.run(TryGrids::<true, _> { groups: self, grids, record: chosen }),
        }
    }

    /// The shares that value `index` takes of the `errors` in those before it, from `lane` on.
    #[inline(always)]
    pub(super) fn shares_of<S: Simd>(
        &self,
        s: S,
        index: usize,
        errors: &[Each; SPAN],
        lane: usize,
    ) -> S::F32 {
        let mut sum = s.splat(0.0);
        let Some(shares) = self.shares else { return sum };
        for (&share, errors) in shares[index][..index].iter().zip(errors) {
            sum = s.add(sum, s.mul(s.splat(share), s.load(&errors[lane..])));
        }
        sum
    }
}

fn fold(all: &[Each], merge: impl Fn(f32, f32) -> f32) -> Each {
    all[1..].iter().fold(all[0], |so_far, each| from_fn(|group| merge(so_far[group], each[group])))
}

/// Where a trial keeps what it has chosen. Feedback needs that, and a plain trial is quicker without.
trait Record {
    fn chosen(&mut self) -> Option<&mut Chosen>;
}

impl Record for () {
    #[inline(always)]
    fn chosen(&mut self) -> Option<&mut Chosen> {
        None
    }
}

impl Record for &mut Chosen {
    #[inline(always)]
    fn chosen(&mut self) -> Option<&mut Chosen> {
        Some(self)
    }
}

/// Rounds each value, with its shares of the errors before it, to the nearest level of its group's grid.
struct TryGrids<'a, const HAS_OFFSETS: bool, R> {
    groups: &'a Groups<'a>,
    grids: &'a Grids,
    record: R,
}

impl<const HAS_OFFSETS: bool, R: Record> Kernel for TryGrids<'_, HAS_OFFSETS, R> {
    type Output = Trial;
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Trial {
        let Self { groups, grids, mut record } = self;
        let inverses = inverses(&grids.scales);
        let mut trial = Trial::default();
        for lane in (0..GROUPS).step_by(S::LANES) {
            let scale = s.load(&grids.scales[lane..]);
            let offset = s.load(&grids.offsets[lane..]);
            let inverse = s.load(&inverses[lane..]);
            let mut sums = [s.splat(0.0); 5];
            for index in 0..groups.layout.group_len.min(SPAN) {
                let value = s.load(&groups.values[index][lane..]);
                let aim = match record.chosen() {
                    Some(chosen) => s.add(value, groups.shares_of(s, index, &chosen.errors, lane)),
                    None => value,
                };
                let above = if HAS_OFFSETS { s.sub(aim, offset) } else { aim };
                let level = groups.ladder.nearest(s, s.mul(above, inverse));
                let held = s.mul(scale, level);
                let held = if HAS_OFFSETS { s.add(held, offset) } else { held };
                if let Some(chosen) = record.chosen() {
                    s.store(level, &mut chosen.levels[index][lane..]);
                    s.store(s.sub(value, held), &mut chosen.errors[index][lane..]);
                }
                let weight = s.load(&groups.weights[index][lane..]);
                Trial::add::<S, HAS_OFFSETS>(s, &mut sums, weight, s.sub(aim, held), level);
            }
            trial.store(s, sums, lane);
        }
        trial
    }
}
