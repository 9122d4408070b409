//! Where a product's inputs come from. A family gets them as rows of f32, one panel at a time.

use std::ops::Range;

use packmat_simd::Target;

use super::convolution::Patches;
use crate::Rows;
use crate::float::FloatType;
use crate::rows::AnyRows;
use crate::scratch::with_scratch;
use crate::slices::CACHE_LINE;

/// All the inputs of a call.
pub(super) enum Source<'a> {
    Rows(AnyRows<'a>),
    /// Input `i` is row `choices[i] / choices_per_row`.
    Gathered {
        rows: AnyRows<'a>,
        choices: &'a [u32],
        choices_per_row: usize,
    },
    Patches(Patches<'a>),
}

/// Some of them, which are multiplied as one batch.
#[derive(Clone)]
pub(super) struct Inputs<'a> {
    pub(super) source: &'a Source<'a>,
    pub(super) range: Range<usize>,
}

impl Source<'_> {
    fn width(&self) -> usize {
        match self {
            Self::Rows(rows) | Self::Gathered { rows, .. } => rows.shape()[1],
            Self::Patches(patches) => patches.width(),
        }
    }

    /// The caller's row that an input is, unless it is a patch.
    fn row_of(&self, input: usize) -> usize {
        match self {
            Self::Gathered { choices, choices_per_row, .. } => {
                choices[input] as usize / choices_per_row
            }
            Self::Rows(_) | Self::Patches(_) => input,
        }
    }
}

impl Inputs<'_> {
    pub(super) fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether two batches of one call hold the same inputs, as those of one token's experts do.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        let row_of = |input| self.source.row_of(input);
        self.range == other.range
            || self.range.clone().map(row_of).eq(other.range.clone().map(row_of))
    }

    /// Shows `work` some of these inputs, in place if they are evenly spaced rows of f32.
    pub(super) fn with_f32<R>(
        &self,
        target: Target,
        inputs: Range<usize>,
        work: impl FnOnce(Rows<'_>) -> R,
    ) -> R {
        let inputs = self.range.start + inputs.start..self.range.start + inputs.end;
        if let Some(rows) = self.in_place(inputs.clone()) {
            return work(rows);
        }
        let width = self.source.width();
        // An odd number of cache lines, so that the rows fall into different sets of the cache.
        let line = CACHE_LINE / size_of::<f32>();
        let stride = (width.div_ceil(line) | 1) * line;
        with_scratch(inputs.len() * stride, |values| {
            self.copy(target, inputs.clone(), values, stride);
            work(Rows::fitting(values, [inputs.len(), width], stride))
        })
    }

    fn in_place(&self, inputs: Range<usize>) -> Option<Rows<'_>> {
        let (rows, first) = match self.source {
            Source::Rows(rows) => (rows, inputs.start),
            Source::Gathered { rows, .. } if inputs.len() == 1 => {
                (rows, self.source.row_of(inputs.start))
            }
            _ => return None,
        };
        (rows.float == FloatType::F32).then(|| rows.typed().slice(first..first + inputs.len()))
    }

    fn copy(&self, target: Target, inputs: Range<usize>, out: &mut [f32], stride: usize) {
        match self.source {
            Source::Rows(rows) | Source::Gathered { rows, .. } => {
                for (input, out) in inputs.zip(out.chunks_mut(stride)) {
                    let row = rows.bytes.row(self.source.row_of(input));
                    rows.float.widen(target, row, &mut out[..self.source.width()]);
                }
            }
            Source::Patches(patches) => patches.copy(inputs, out, stride),
        }
    }
}
