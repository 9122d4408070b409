//! The levels that a value can take, and the numbers that stand for them.

use packmat_simd::{ROUNDER, Simd};

use crate::ggml::layout::{BlockLayout, Levels};

/// The levels that an encoder uses. Of a lattice's, it knows only the ends.
#[derive(Clone, Copy)]
pub(super) struct Ladder {
    pub(super) least: f32,
    pub(super) greatest: f32,
    /// In rising order. Without one, every integer between the ends is a level.
    pub(super) table: Option<[f32; 16]>,
    /// The number of the level 0, if there is no table.
    zero: u8,
}

impl Ladder {
    pub(super) fn of(layout: &BlockLayout) -> Self {
        let [least, greatest] = layout.range().map(|level| level as f32);
        let table = match layout.levels {
            Levels::Table(table) => Some(table.map(f32::from)),
            _ => None,
        };
        let zero = if let Levels::Above(zero) = layout.levels { zero } else { 0 };
        // Some kernels negate a byte, which they cannot do for -128.
        Self { least: least.max(-127.0), greatest, table, zero }
    }

    /// The level nearest to each lane of `x`.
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

    /// The number of the level nearest to `x`.
    #[inline(always)]
    pub(super) fn nearest_number(&self, x: f32) -> u8 {
        let Some(table) = &self.table else {
            let above = if x > self.least { x } else { self.least };
            let rounded = if above < self.greatest { above } else { self.greatest } + ROUNDER;
            return (rounded.to_bits() as u8).wrapping_add(self.zero);
        };
        let mut number = 0;
        for rung in 1..table.len() {
            number += u32::from(x > (table[rung - 1] + table[rung]) / 2.0);
        }
        number as u8
    }
}
