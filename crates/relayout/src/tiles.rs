//! Layouts given as maps from coordinates to tiles.

use std::ops::Range;

use packmat_tensor::Shape;

use crate::error::require;
use crate::layout::Region;
use crate::{ElementSize, Error, Layout, MAX_REGIONS};

/// Maps for a tensor `[y, x, z]`. They count elements, and place `(y, x, z)` at
/// `tile_offset[y_tile[y] + x_tile[x]] + y_local[y] * row_size[x] + x_offset[x] + z`.
#[derive(Clone, Copy, Debug)]
pub struct TileMaps<'a> {
    /// For each y, its part of the tile number.
    pub y_tile: &'a [i32],
    /// For each x, its part of the tile number.
    pub x_tile: &'a [i32],
    /// Where each tile starts.
    pub tile_offset: &'a [i32],
    /// For each x, its offset within a row of its tile.
    pub x_offset: &'a [i32],
    /// For each y, its row within its tile.
    pub y_local: &'a [i32],
    /// For each x, the distance between the rows of its tile.
    pub row_size: &'a [i32],
}

impl Layout {
    /// A tiled buffer of `padded_bytes`, with `depth` elements along z.
    ///
    /// # Errors
    ///
    /// It fails if the maps differ in length, reach outside the buffer, or have more than
    /// [`MAX_REGIONS`] evenly spaced parts.
    pub fn tiled(
        maps: TileMaps<'_>,
        depth: usize,
        element: ElementSize,
        padded_bytes: usize,
    ) -> Result<Self, Error> {
        let TileMaps { y_tile, x_tile, tile_offset, x_offset, y_local, row_size } = maps;
        let height = y_tile.len();
        let width = x_tile.len();
        require!(
            y_local.len() == height && x_offset.len() == width && row_size.len() == width,
            "its maps differ in length"
        );
        let rows = even_runs(y_local, |y| (y_tile[y], 0));
        let cols = even_runs(x_offset, |x| (x_tile[x], row_size[x]));
        require!(
            rows.len().saturating_mul(cols.len()) <= MAX_REGIONS,
            "it has more than {MAX_REGIONS} evenly spaced parts"
        );

        let mut regions = Vec::new();
        for (ys, y_step) in &rows {
            for (xs, x_step) in &cols {
                let y = ys.start;
                let x = xs.start;
                let tile = i64::from(y_tile[y]) + i64::from(x_tile[x]);
                let Some(&tile_start) =
                    usize::try_from(tile).ok().and_then(|tile| tile_offset.get(tile))
                else {
                    return Err(Error::Layout(format!(
                        "tile {tile} is not among its {}",
                        tile_offset.len()
                    )));
                };
                let row_size = i128::from(row_size[x]);
                regions.push(Region {
                    start: vec![y, x, 0],
                    len: vec![ys.len(), xs.len(), depth],
                    strides: vec![y_step * row_size, *x_step, 1],
                    offset: i128::from(tile_start)
                        + i128::from(y_local[y]) * row_size
                        + i128::from(x_offset[x]),
                });
            }
        }
        Self::from_regions(Shape::new([height, width, depth])?, element, padded_bytes, regions)
    }
}

/// Cuts the coordinates into runs with one `key` and one step between their `offsets`.
fn even_runs(offsets: &[i32], key: impl Fn(usize) -> (i32, i32)) -> Vec<(Range<usize>, i128)> {
    let mut runs: Vec<(Range<usize>, i128)> = Vec::new();
    for at in 0..offsets.len() {
        let step = i128::from(offsets[at]) - i128::from(offsets[at.saturating_sub(1)]);
        match runs.last_mut() {
            Some((run, run_step))
                if key(at) == key(run.start) && (run.len() == 1 || step == *run_step) =>
            {
                (run.end, *run_step) = (at + 1, step);
            }
            _ => runs.push((at..at + 1, 0)),
        }
    }
    runs
}
