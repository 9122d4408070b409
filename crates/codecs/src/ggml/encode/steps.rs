//! The multiples of its block's unit that a group can have as its scale.

use packmat_simd::ROUNDER;

use crate::ggml::layout::{BlockLayout, Scales};

/// Evenly spaced numbers.
#[derive(Clone, Copy)]
pub(super) struct Steps {
    pub(super) least: f32,
    pub(super) greatest: f32,
    pub(super) step: f32,
}

impl Steps {
    pub(super) fn of(layout: &BlockLayout) -> Self {
        let Scales::Multiples { multiples, .. } = layout.scales else {
            return Self { least: 1.0, greatest: 1.0, step: 1.0 };
        };
        let [least, greatest] = multiples.range().map(|end| end as f32 / multiples.divisor());
        Self { least, greatest, step: (1 << multiples.lowest_bit()) as f32 / multiples.divisor() }
    }

    pub(super) fn count(self) -> usize {
        self.number(self.greatest) as usize + 1
    }

    /// The one of greatest magnitude, brought nearer to 0 by the share `slack`.
    pub(super) fn end(self, slack: f32) -> f32 {
        (1.0 - slack) * if -self.least > self.greatest { self.least } else { self.greatest }
    }

    /// How many steps the nearest to `x` lies above the least.
    pub(super) fn number(self, x: f32) -> f32 {
        (x.clamp(self.least, self.greatest) - self.least) / self.step + ROUNDER - ROUNDER
    }

    pub(super) fn nearest(self, x: f32) -> f32 {
        self.least + self.number(x) * self.step
    }

    pub(super) fn moved(self, multiple: f32, steps: i8) -> f32 {
        (multiple + f32::from(steps) * self.step).clamp(self.least, self.greatest)
    }
}
