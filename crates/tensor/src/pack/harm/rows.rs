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

/// The rows that show what a type would do to a whole tensor.
pub(super) struct PickedRows<'a> {
    pub(super) entry: &'a Entry,
    pub(super) row_len: usize,
    /// Rows from all over the tensor.
    pub(super) sample: Vec<usize>,
    /// The rows whose ordinary values share their scales with the largest outliers.
    pub(super) suspects: Vec<Suspect>,
    pub(super) quiet_columns: Vec<QuietColumn>,
    /// The ordinary size of a typical row. In a smaller row, errors count against this.
    pub(super) typical_size: f32,
    pub(super) largest: f32,
}

pub(super) struct Suspect {
    pub(super) row: usize,
    /// How many times the row's ordinary size the outlier has.
    pub(super) ratio: f32,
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
            quiet_columns: quiet_columns(entry)?,
            typical_size: 0.0,
            largest: 0.0,
        };
        let sizes = picked.sample.iter().map(|&row| Ok(ordinary_size(&picked.read(row)?)));
        picked.typical_size = upper_quartile(sizes.collect::<Result<_, Error>>()?);

        let groups_straddle_rows = !row_len.is_multiple_of(wanted.group_len());
        let task = |range| picked.peaks(range, groups_straddle_rows);
        let Peaks { largest, suspects } =
            fold_tasks(count, &Uncounted(progress), task, Peaks::merge)?;
        Ok(largest.is_finite().then_some(Self { suspects, largest, ..picked }))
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
