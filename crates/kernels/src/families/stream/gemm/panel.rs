//! A few rows of weights in the form that the inner loop reads.

use packmat_codecs::vector::{Digest, MAX_FRAME_LEN};

use super::blocking::{GRID_LEN, MAX_DEPTH, MAX_HEIGHT};
use crate::scratch::Words;

/// Room on both sides of a row, in words of two values. Frames are copied whole, and those at
/// the ends of a depth range reach into it.
pub(super) const WORD_MARGIN: usize = MAX_FRAME_LEN / 2;
/// An odd number of cache lines, so that the rows fall into different sets of the cache.
pub(super) const ROW_WORDS: usize = (MAX_DEPTH + 2 * WORD_MARGIN) | 16;
/// The same margin in grids.
pub(super) const GRID_MARGIN: usize = MAX_FRAME_LEN / GRID_LEN;
pub(super) const MAX_GRIDS: usize = 4 * MAX_DEPTH / GRID_LEN;
pub(super) const ROW_GRIDS: usize = MAX_GRIDS + 2 * GRID_MARGIN;

/// One depth range of `N` rows.
#[repr(C, align(64))]
pub(super) struct PackedRows<const N: usize> {
    pub(super) words: [[f32; ROW_WORDS]; N],
    /// For integers, a [grid](packmat_codecs::vector::Grid) for each [`GRID_LEN`] columns. The
    /// first of a segment is the one that counts.
    pub(super) steps: [[f32; ROW_GRIDS]; N],
    pub(super) shifts: [[f32; ROW_GRIDS]; N],
}

impl<const N: usize> Default for PackedRows<N> {
    fn default() -> Self {
        Self { words: [[0.0; _]; N], steps: [[0.0; _]; N], shifts: [[0.0; _]; N] }
    }
}

/// Where the matrix runs out, its last row stands in.
#[derive(Default)]
pub(super) struct WeightPanel {
    pub(super) rows: PackedRows<MAX_HEIGHT>,
    /// For each of the depth range's outlier columns, its exact weight in each row.
    pub(super) columns: Vec<[f32; MAX_HEIGHT]>,
    /// Room for the digests of one row, four frames in each. No frame is shorter than a grid.
    pub(super) digests: [Digest; ROW_GRIDS / 4],
    /// Room for weights before they are rounded.
    pub(super) unrounded: Words,
}
