//! Sixteen groups side by side, and what it would cost to round them to some grids.

use std::array::from_fn;

use packmat_simd::{Extras, Kernel, ROUNDER, Simd, Target};

use crate::ggml::layout::{BlockLayout, Levels, SPAN};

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

/// The levels that an encoder uses.
#[derive(Clone, Copy)]
pub(super) struct Ladder {
    pub(super) least: f32,
    pub(super) greatest: f32,
    /// In rising order. Without one, every integer between the ends is a level.
    pub(super) table: Option<[f32; 16]>,
}

impl Ladder {
    pub(super) fn of(layout: &BlockLayout) -> Self {
        let [least, greatest] = layout.range().map(|level| level as f32);
        let table = match layout.levels {
            Levels::Table(table) => Some(table.map(f32::from)),
            _ => None,
        };
        // Some kernels negate a byte, which they cannot do for -128.
        Self { least: least.max(-127.0), greatest, table }
    }

    #[inline(always)]
    pub(super) fn nearest<S: Simd>(&self, s: S, x: S::F32) -> S::F32 {
        let Some(table) = &self.table else {
            let within = s.min(s.max(x, s.splat(self.least)), s.splat(self.greatest));
            return s.sub(s.add(within, s.splat(ROUNDER)), s.splat(ROUNDER));
        };
        let mut level = s.splat(table[0]);
        for rung in 1..table.len() {
            let is_above = s.less(s.splat((table[rung - 1] + table[rung]) / 2.0), x);
            let rise = s.as_int(s.splat(table[rung] - table[rung - 1]));
            level = s.add(level, s.as_f32(s.and(is_above, rise)));
        }
        level
    }
}

/// What divides by a scale. A group without one gets the level nearest to 0.
pub(super) fn inverse(scale: f32) -> f32 {
    if scale.is_normal() { scale.recip() } else { 0.0 }
}

/// Weighted sums over each group, of its values' levels `l` and errors `e`.
#[derive(Clone, Copy, Default)]
pub(super) struct Trial {
    pub(super) ee: Each,
    pub(super) el: Each,
    pub(super) ll: Each,
    /// These two are summed only for types with offsets.
    pub(super) e: Each,
    pub(super) l: Each,
}

pub(super) struct Groups {
    target: Target,
    pub(super) layout: &'static BlockLayout,
    pub(super) ladder: Ladder,
    values: [Each; SPAN],
    weights: [Each; SPAN],
    pub(super) total_weights: Each,
    pub(super) least: Each,
    pub(super) greatest: Each,
}

impl Groups {
    /// The first 16 groups of `values`. Any that are missing hold zeros.
    pub(super) fn new(
        target: Target,
        layout: &'static BlockLayout,
        values: &[f32],
        importance: Option<&[f32]>,
    ) -> Self {
        let len = layout.group_len;
        let side_by_side = |all: &[f32]| {
            let mut transposed = [[0.0; GROUPS]; SPAN];
            for (group, values) in all.chunks_exact(len).take(GROUPS).enumerate() {
                transposed.iter_mut().zip(values).for_each(|(each, &value)| each[group] = value);
            }
            transposed
        };
        let fold = |all: &[Each], merge: fn(f32, f32) -> f32| {
            all[1..len].iter().fold(all[0], |so_far, each| from_fn(|g| merge(so_far[g], each[g])))
        };
        let values = side_by_side(values);
        let weights = importance.map_or([[1.0; GROUPS]; SPAN], side_by_side);
        Self {
            target,
            layout,
            ladder: Ladder::of(layout),
            total_weights: fold(&weights, |a, b| a + b),
            least: fold(&values, |a, b| if b < a { b } else { a }),
            greatest: fold(&values, |a, b| if b > a { b } else { a }),
            values,
            weights,
        }
    }

    /// Rounds each value to the nearest one on its group's grid.
    pub(super) fn try_grids(&self, grids: &Grids) -> Trial {
        if self.layout.has_offsets() {
            self.target.run(TryGrids::<true> { groups: self, grids })
        } else {
            self.target.run(TryGrids::<false> { groups: self, grids })
        }
    }
}

struct TryGrids<'a, const HAS_OFFSETS: bool> {
    groups: &'a Groups,
    grids: &'a Grids,
}

impl<const HAS_OFFSETS: bool> Kernel for TryGrids<'_, HAS_OFFSETS> {
    type Output = Trial;
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Trial {
        let Self { groups, grids } = self;
        let mut inverses = grids.scales;
        for scale in &mut inverses {
            *scale = inverse(*scale);
        }
        let mut trial = Trial::default();
        for first in (0..GROUPS).step_by(S::LANES) {
            let scale = s.load(&grids.scales[first..]);
            let offset = s.load(&grids.offsets[first..]);
            let inverse = s.load(&inverses[first..]);
            let [mut ee, mut el, mut ll, mut e, mut l] = [s.splat(0.0); 5];
            for index in 0..groups.layout.group_len.min(SPAN) {
                let value = s.load(&groups.values[index][first..]);
                let weight = s.load(&groups.weights[index][first..]);
                let above = if HAS_OFFSETS { s.sub(value, offset) } else { value };
                let level = groups.ladder.nearest(s, s.mul(above, inverse));
                let held = s.mul(scale, level);
                let error = s.sub(value, if HAS_OFFSETS { s.add(held, offset) } else { held });
                let weighted_error = s.mul(weight, error);
                let weighted_level = s.mul(weight, level);
                ee = s.add(ee, s.mul(weighted_error, error));
                el = s.add(el, s.mul(weighted_error, level));
                ll = s.add(ll, s.mul(weighted_level, level));
                if HAS_OFFSETS {
                    e = s.add(e, weighted_error);
                    l = s.add(l, weighted_level);
                }
            }
            s.store(ee, &mut trial.ee[first..]);
            s.store(el, &mut trial.el[first..]);
            s.store(ll, &mut trial.ll[first..]);
            s.store(e, &mut trial.e[first..]);
            s.store(l, &mut trial.l[first..]);
        }
        trial
    }
}
