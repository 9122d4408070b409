//! Giving each value a level of its group's grid.

use packmat_simd::{Extras, Kernel, ROUNDER, Simd, Target};

use super::groups::{GROUPS, Ladder, inverse};
use super::header::Header;
use crate::feedback::LevelChooser;
use crate::ggml::layout::{BlockLayout, Levels};

#[derive(Clone, Copy)]
struct Grid {
    scale: f32,
    inverse: f32,
    offset: f32,
}

pub(super) struct Rounding<'a> {
    values: &'a [f32],
    grids: Vec<Grid>,
    group_len: usize,
    ladder: Ladder,
    /// The number of the level 0, on a ladder without a table.
    zero: u8,
    numbers: Vec<u8>,
}

impl<'a> Rounding<'a> {
    pub(super) fn new(layout: &BlockLayout, values: &'a [f32], headers: &[Header]) -> Self {
        let grids = headers.iter().map(Header::grids).flat_map(|grids| {
            (0..GROUPS).map(move |group| Grid {
                scale: grids.scales[group],
                inverse: inverse(grids.scales[group]),
                offset: grids.offsets[group],
            })
        });
        Self {
            values,
            grids: grids.collect(),
            group_len: layout.group_len,
            ladder: Ladder::of(layout),
            zero: if let Levels::Above(zero) = layout.levels { zero } else { 0 },
            numbers: vec![0; values.len()],
        }
    }

    pub(super) fn numbers(&self) -> &[u8] {
        &self.numbers
    }
}

/// The number of the level nearest to `x`, and that level.
#[inline(always)]
fn nearest_integer(ladder: &Ladder, zero: u8, x: f32) -> (u8, f32) {
    let above = if x > ladder.least { x } else { ladder.least };
    let rounded = if above < ladder.greatest { above } else { ladder.greatest } + ROUNDER;
    ((rounded.to_bits() as u8).wrapping_add(zero), rounded - ROUNDER)
}

/// The same on a ladder with a table.
#[inline(always)]
fn nearest_in_table(table: &[f32; 16], x: f32) -> (u8, f32) {
    let mut number = 0;
    for rung in 1..table.len() {
        number += u32::from(x > (table[rung - 1] + table[rung]) / 2.0);
    }
    (number as u8, table[number as usize % table.len()])
}

impl LevelChooser for Rounding<'_> {
    #[inline(always)]
    fn round(&mut self, at: usize, offset: f32) -> f32 {
        let grid = self.grids[at >> self.group_len.trailing_zeros()];
        let x = (self.values[at] + offset - grid.offset) * grid.inverse;
        let (number, level) = match &self.ladder.table {
            Some(table) => nearest_in_table(table, x),
            None => nearest_integer(&self.ladder, self.zero, x),
        };
        self.numbers[at] = number;
        self.values[at] - (grid.scale * level + grid.offset)
    }

    fn round_each(&mut self, target: Target) {
        target.run(self);
    }
}

impl Kernel for &mut Rounding<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        /// The shortest group. With a constant length, the compiler vectorises the loops.
        const RUN: usize = 16;
        let Rounding { values, ladder, zero, group_len, .. } = *self;
        let runs = values.as_chunks::<RUN>().0.iter().zip(self.numbers.as_chunks_mut::<RUN>().0);
        for (run, (values, numbers)) in runs.enumerate() {
            let grid = self.grids[(run * RUN) >> group_len.trailing_zeros()];
            let mut scaled = *values;
            for x in &mut scaled {
                *x = (*x - grid.offset) * grid.inverse;
            }
            for index in 0..RUN {
                (numbers[index], _) = match &ladder.table {
                    Some(table) => nearest_in_table(table, scaled[index]),
                    None => nearest_integer(&ladder, zero, scaled[index]),
                };
            }
        }
    }
}
