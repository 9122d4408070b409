//! Picking the rows of a tensor that a type is tried on.

use std::ops::Range;

use packmat_codecs::largest_magnitude;
use packmat_codecs::trellis::MOST_COLS;

use crate::pack::embedding::{QuietColumn, quiet_columns};
use crate::pieces::{fold_tasks, spread};
use crate::progress::Uncounted;
use crate::scratch::with_values;
use crate::{DType, Entry, Error, Progress, Target};

/// Shorter rows, such as those of a convolution, are taken several at a time.
const LEAST_ROW_LEN: usize = 128;
const SAMPLED_ROWS: usize = 32;
const MOST_SUSPECTS: usize = 16;
/// A value below this many times its row's ordinary size cannot ruin the row in any type.
const SUSPECT_FROM: f32 = 32.0;
/// What has less than this share of the typical size cannot change a sum in f32. Weight decay leaves
/// unused channels far below it.
const UNUSED_BELOW: f32 = f32::EPSILON / 2.0;
/// The sizes of faint rows and matrices, as shares of the typical size.
pub(super) const FAINT_ROWS: Range<f32> = UNUSED_BELOW..1.0 / 100.0;
/// A few rows or columns that are far smaller than the rest matter little, and real models have up to 3%
/// of them. Beyond this share they are a part of the tensor with a scale of its own.
pub(super) const MOST_FAINT_SHARE: f64 = 0.05;
/// A column with less than this share of its rows' size is faint. Whisper has matrices in which a quarter
/// of the columns are not quite so small, and need no care.
const FAINT_COLUMN_BELOW: f64 = 1.0 / 300.0;

/// The rows that show what a type would do to a whole tensor.
pub(super) struct PickedRows<'a> {
    pub(super) entry: &'a Entry,
    pub(super) row_len: usize,
    /// Rows from all over the tensor.
    pub(super) sample: Vec<usize>,
    /// The rows whose ordinary values share their scales with the largest outliers.
    pub(super) suspects: Vec<Suspect>,
    /// One row of each matrix of a stack whose values are far smaller than the others'.
    pub(super) of_faint_matrices: Vec<usize>,
    /// There are none unless they are many. Where a third of the columns are huge, these are the rest.
    pub(super) faint_columns: Vec<FaintColumn>,
    pub(super) quiet_columns: Vec<QuietColumn>,
    /// The ordinary size of a typical row.
    pub(super) typical_size: f32,
    pub(super) largest: f32,
}

pub(super) struct Suspect {
    pub(super) row: usize,
    /// How many times the row's ordinary size the outlier has.
    pub(super) ratio: f32,
}

pub(super) struct FaintColumn {
    pub(super) col: usize,
    /// The mean square of its values, each relative to its row's ordinary size.
    pub(super) relative_square: f64,
}

/// What a part of a tensor holds.
#[derive(Default)]
struct Peaks {
    largest: f32,
    /// The worst come first.
    suspects: Vec<Suspect>,
}

impl Peaks {
    fn merge(mut self, other: Self) -> Self {
        self.largest = self.largest.max(other.largest);
        if !other.suspects.is_empty() {
            self.suspects.extend(other.suspects);
            self.suspects.sort_by(|a, b| b.ratio.total_cmp(&a.ratio));
            self.suspects.truncate(MOST_SUSPECTS);
        }
        self
    }
}

impl<'a> PickedRows<'a> {
    /// There are none in a tensor that is empty or not finite, which is left to the encoder.
    pub(super) fn of(
        entry: &'a Entry,
        wanted: DType,
        progress: &dyn Progress,
    ) -> Result<Option<Self>, Error> {
        let count = entry.shape.count();
        if count == 0 {
            return Ok(None);
        }
        let [_, cols] = entry.shape.rows_and_cols();
        let row_len = LEAST_ROW_LEN.next_multiple_of(cols).min(MOST_COLS).min(count);
        let mut picked = Self {
            entry,
            row_len,
            sample: spread(count.div_ceil(row_len), SAMPLED_ROWS).collect(),
            suspects: Vec::new(),
            of_faint_matrices: Vec::new(),
            faint_columns: Vec::new(),
            quiet_columns: quiet_columns(entry)?,
            typical_size: 0.0,
            largest: 0.0,
        };
        let sizes = picked.sample.iter().map(|&row| Ok(ordinary_size(&picked.read(row)?)));
        picked.typical_size = upper_quartile(sizes.collect::<Result<_, Error>>()?);
        picked.of_faint_matrices = picked.rows_of_faint_matrices()?;
        picked.faint_columns = picked.many_faint_columns()?;

        let groups_straddle_rows = !row_len.is_multiple_of(wanted.group_len());
        let task = |range| picked.peaks(range, groups_straddle_rows);
        let Peaks { largest, suspects } =
            fold_tasks(count, &Uncounted(progress), task, Peaks::merge)?;
        Ok(largest.is_finite().then_some(Self { suspects, largest, ..picked }))
    }

    /// An even sample would miss one expert among hundreds. The faintest come first.
    fn rows_of_faint_matrices(&self) -> Result<Vec<usize>, Error> {
        /// A convolution's filters have a shorter side.
        const LEAST_SIDE: usize = 16;
        const ROWS_OF_A_MATRIX: usize = 3;
        let [matrices, rows @ (LEAST_SIDE..), cols @ (LEAST_SIDE..)] = self.entry.shape[..] else {
            return Ok(Vec::new());
        };
        let mut faint = Vec::new();
        for matrix in 0..matrices {
            // The rows at its ends may share their scales with the neighbours.
            let inner = (1..=ROWS_OF_A_MATRIX).map(|nth| nth * rows / (ROWS_OF_A_MATRIX + 1));
            let mut sized = Vec::new();
            for row in inner.map(|row| (matrix * rows + row) * cols / self.row_len) {
                sized.push((ordinary_size(&self.read(row)?) / self.typical_size, row));
            }
            let loudest = sized.into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
            faint.extend(loudest.filter(|(size, _)| FAINT_ROWS.contains(size)));
        }
        faint.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(faint.into_iter().take(MOST_SUSPECTS).map(|(_, row)| row).collect())
    }

    fn many_faint_columns(&self) -> Result<Vec<FaintColumn>, Error> {
        let mut squares = vec![0.0; self.judged_columns().len()];
        for &row in &self.sample {
            let values = self.read(row)?;
            let size = f64::from(ordinary_size(&values).max(self.typical_size));
            for (square, value) in squares.iter_mut().zip(values) {
                *square += (f64::from(value) / size).powi(2) / self.sample.len() as f64;
            }
        }
        let is_faint =
            |square: f64| (f64::from(UNUSED_BELOW)..FAINT_COLUMN_BELOW).contains(&square.sqrt());
        let faint = squares.into_iter().enumerate().filter(|&(_, square)| is_faint(square));
        let faint = Vec::from_iter(
            faint.map(|(col, relative_square)| FaintColumn { col, relative_square }),
        );
        let are_many = faint.len() as f64 > MOST_FAINT_SHARE * self.row_len as f64;
        Ok(if are_many { faint } else { Vec::new() })
    }

    /// The columns that the sample has enough rows to judge.
    pub(super) fn judged_columns(&self) -> Range<usize> {
        /// With fewer rows, a column's size and error are mostly chance.
        const ROWS_FOR_A_COLUMN: usize = 16;
        0..if self.sample.len() < ROWS_FOR_A_COLUMN { 0 } else { self.row_len }
    }

    fn peaks(&self, range: Range<usize>, groups_straddle_rows: bool) -> Result<Peaks, Error> {
        let peak_of =
            |values: &[f32]| largest_magnitude(Target::default(), values).unwrap_or(f32::INFINITY);
        let is_loud = |peak: f32| peak > SUSPECT_FROM * self.typical_size && peak.is_finite();
        with_values(range.len(), |values| {
            self.entry.read_f32(range.start, values)?;
            let mut peaks = Peaks { largest: peak_of(values), suspects: Vec::new() };
            if !is_loud(peaks.largest) {
                return Ok(peaks);
            }
            let rows = self.entry.shape.count().div_ceil(self.row_len);
            let reach = usize::from(groups_straddle_rows);
            for row in range.start / self.row_len..range.end.div_ceil(self.row_len) {
                let own = self.range(row);
                let part = own.start.max(range.start)..own.end.min(range.end);
                let peak = peak_of(&values[part.start - range.start..part.end - range.start]);
                let sharers = row.saturating_sub(reach)..rows.min(row + 1 + reach);
                for sharer in sharers.filter(|_| is_loud(peak)) {
                    let ratio = peak / ordinary_size(&self.read(sharer)?).max(self.typical_size);
                    peaks
                        .suspects
                        .extend((ratio > SUSPECT_FROM).then_some(Suspect { row: sharer, ratio }));
                }
            }
            Ok(peaks)
        })
    }

    pub(super) fn range(&self, row: usize) -> Range<usize> {
        row * self.row_len..self.entry.shape.count().min((row + 1) * self.row_len)
    }

    pub(super) fn read(&self, row: usize) -> Result<Vec<f32>, Error> {
        let range = self.range(row);
        let mut values = vec![0.0; range.len()];
        self.entry.read_f32(range.start, &mut values)?;
        Ok(values)
    }
}

/// About the deviation of values that are spread like a bell curve. Neither zeros, nor outliers, nor
/// the many tiny weights of unused channels sway it.
pub(super) fn ordinary_size(values: &[f32]) -> f32 {
    /// So many tell the size well enough.
    const ENOUGH: usize = 256;
    upper_quartile(spread(values.len(), ENOUGH).map(|at| values[at].abs()).collect())
}

/// Of those that are not 0.
fn upper_quartile(mut magnitudes: Vec<f32>) -> f32 {
    magnitudes.retain(|&magnitude| magnitude > 0.0);
    let Some(last) = magnitudes.len().checked_sub(1) else { return 0.0 };
    *magnitudes.select_nth_unstable_by(last * 3 / 4, f32::total_cmp).1
}
