//! Encoding with error feedback, in which each group gets its scale only when its turn comes.
//!
//! Feedback moves the values that a group should hold, so a scale that was chosen beforehand no longer
//! suits them.
//!
//! ```text
//! choose each block's units, from the weights as they are
//! for each group of columns, the most important first, with a band's rows side by side:
//!     add to its weights their shares of the errors so far
//!     search for its scale and offset, trying each with the feedback within the group
//! ```

use packmat_simd::{Extras, Kernel, Simd, Target};

use super::groups::{Chosen, Each, GROUPS, Groups, Shares};
use super::header::{self, Header};
use super::write::{self, Stored};
use super::{lattice, search};
use crate::Error;
use crate::feedback::{Grouping, OrderedMoments, SIDE, Square, Task};
use crate::ggml::Ggml;
use crate::ggml::layout::{BlockLayout, SPAN};

/// An encoder of one of ggml's types, for rows that meet the same inputs.
pub struct CalibratedEncoder {
    codec: Ggml,
    layout: &'static BlockLayout,
    /// The columns, in the order that they are rounded.
    order: Vec<usize>,
    /// What an error costs in each column of the matrix.
    importance: Vec<f32>,
    /// For each 64 columns of the order, a square for each 64 up to those. `[j][k]` is the share that
    /// column `k` takes of the error in column `j`.
    shares: Vec<Vec<Square>>,
}

/// Up to 64 rows on their way.
struct Band<'a> {
    rows: &'a [f32],
    /// One for each 16 groups of `rows`.
    headers: Vec<Header>,
    stored: Stored,
}

impl CalibratedEncoder {
    /// The rows that are encoded side by side.
    pub const BAND_ROWS: usize = SIDE;

    /// From the mean of `x·xᵀ` over the inputs, row-major `[cols, cols]`. `run` is that of
    /// [`Factorisation::finish`](crate::feedback::Factorisation::finish). It takes `2 · cols²` bytes.
    pub fn new<E: From<Error>>(
        codec: Ggml,
        target: Target,
        moments: &[f32],
        cols: usize,
        run: impl FnMut(Vec<Task<'_>>) -> Result<(), E>,
    ) -> Result<Self, E> {
        codec.check_written()?;
        codec.check_cols(cols)?;
        let layout = codec.layout()?;
        let run_len = if layout.is_lattice() { lattice::RUN_LEN } else { 1 };
        let grouping = Grouping { group_len: layout.group_len, run_len };
        let moments = OrderedMoments::new(target, moments, cols, grouping)?;
        let feedback = moments.feedback(target, run)?;
        let importance = moments.importance(&feedback);
        let shares = feedback.into_transposed_shares();
        Ok(Self { codec, layout, order: moments.order, importance, shares })
    }

    /// Encodes whole rows. A value that the type cannot hold is an error.
    pub fn encode(&self, target: Target, rows: &[f32], out: &mut [u8]) -> Result<(), Error> {
        let cols = self.order.len();
        Error::check_rows(cols, rows.len())?;
        self.codec.check_values(target, rows, out)?;
        let band_len = SIDE * cols.max(1);
        for (rows, out) in rows.chunks(band_len).zip(out.chunks_mut(self.codec.bytes_for(band_len)))
        {
            let mut band = self.band_with_units(target, rows);
            let mut errors: Vec<Square> = Vec::new();
            for block in 0..self.shares.len() {
                let mut offsets = Square::ZERO;
                for (shares, errors) in self.shares[block].iter().zip(&errors) {
                    offsets.add_products(target, shares, errors);
                }
                errors.push(self.round_block(target, &mut band, block, offsets));
            }
            write::blocks(self.layout, &band.headers, &band.stored, out);
        }
        Ok(())
    }

    fn band_with_units<'a>(&self, target: Target, rows: &'a [f32]) -> Band<'a> {
        let layout = self.layout;
        let len = GROUPS * layout.group_len;
        let importance = self.importance.iter().copied().cycle();
        let importance = Vec::from_iter(importance.take(self.importance.len() + len));
        let header = |start: usize| {
            if layout.groups() == 1 {
                return Header::default();
            }
            let importance = &importance[start % self.importance.len()..];
            let groups = Groups::new(target, layout, &rows[start..], Some(importance));
            header::with_room(&groups, &search::rough_grids(&groups))
        };
        let headers = (0..rows.len()).step_by(len).map(header).collect();
        Band { rows, headers, stored: Stored::new(layout, rows.len()) }
    }

    /// Rounds 64 columns of the order, and gives their errors. `offsets` are their shares of the errors
    /// in the earlier ones. Both have a column in each row of the square.
    fn round_block(
        &self,
        target: Target,
        band: &mut Band<'_>,
        block: usize,
        mut offsets: Square,
    ) -> Square {
        let len = self.layout.group_len;
        let shares = &self.shares[block][block];
        let mut errors = Square::ZERO;
        let cols = self.order[block * SIDE..].chunks(len).take(SIDE / len);
        for (first, cols) in (0..).step_by(len).zip(cols) {
            target.run(SettleOffsets {
                shares,
                errors: &errors,
                offsets: &mut offsets,
                first,
                len,
            });
            let mut within: Shares = [[0.0; SPAN]; SPAN];
            for (k, within) in within[..len].iter_mut().enumerate() {
                (0..k).for_each(|j| within[j] = shares[first + j][first + k]);
            }
            let group = Group { cols, within: &within, offsets: &offsets[first..first + len] };
            for row in (0..band.rows.len() / self.order.len()).step_by(GROUPS) {
                self.round_group(target, band, &group, row, &mut errors[first..first + len]);
            }
        }
        errors
    }

    /// For up to 16 rows from `first_row` on.
    fn round_group(
        &self,
        target: Target,
        band: &mut Band<'_>,
        group: &Group<'_>,
        first_row: usize,
        errors: &mut [[f32; SIDE]],
    ) {
        let (layout, row_len) = (self.layout, self.order.len());
        let row_starts = (first_row * row_len..band.rows.len()).step_by(row_len).take(GROUPS);
        // Which header has a row's group, and where.
        let place = |row_start: usize| {
            let index = (row_start + group.cols[0]) / layout.group_len;
            (index / GROUPS, index % GROUPS)
        };
        let mut aims = [Each::default(); SPAN];
        let mut costs = aims;
        let mut units = Header::default();
        for (lane, start) in row_starts.clone().enumerate() {
            let (header, at) = place(start);
            units.copy(lane, &band.headers[header], at);
            for (index, col) in group.cols.iter().enumerate() {
                aims[index][lane] = band.rows[start + col] + group.offsets[index][first_row + lane];
            }
        }
        costs.iter_mut().zip(group.cols).for_each(|(costs, &col)| costs.fill(self.importance[col]));

        let groups = Groups::side_by_side(target, layout, aims, costs, Some(group.within));
        let best = header::best_with_units(&groups, &units);
        let mut chosen = Chosen::default();
        groups.round(&best.grids(), &mut chosen);
        for (lane, start) in row_starts.enumerate() {
            let (header, at) = place(start);
            band.headers[header].copy(at, &best, lane);
            for (index, col) in group.cols.iter().enumerate() {
                band.stored.set(start + col, &chosen, index, lane);
                errors[index][first_row + lane] =
                    chosen.errors[index][lane] - group.offsets[index][first_row + lane];
            }
        }
    }
}

/// The columns that share a scale, in the order that they are rounded.
struct Group<'a> {
    cols: &'a [usize],
    within: &'a Shares,
    /// For each column, what is added to each row's weight.
    offsets: &'a [[f32; SIDE]],
}

/// Completes the offsets of the `len` columns from `first` on, with their shares of the errors so far
/// in their own square. A column that moves by its offset has an error too, and the later ones of its
/// group take their shares of that. So a group that meets all its aims costs nothing.
struct SettleOffsets<'a> {
    shares: &'a Square,
    errors: &'a Square,
    offsets: &'a mut Square,
    first: usize,
    len: usize,
}

impl Kernel for SettleOffsets<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { shares, errors, offsets, first, len } = self;
        for k in first..first + len {
            let mut sums = offsets[k];
            for j in 0..k {
                let (share, errors) = if j < first {
                    (shares[j][k], &errors[j])
                } else {
                    (-shares[j][k], &offsets[j])
                };
                for row in 0..SIDE {
                    sums[row] += share * errors[row];
                }
            }
            offsets[k] = sums;
        }
    }
}
