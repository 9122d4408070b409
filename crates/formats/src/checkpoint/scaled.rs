//! Multiplying FP8 values by their scales.
//!
//! The scales form a coarser grid over the same dimensions: along each, a run of values shares one.
//! That covers one scale for the tensor, one for each row, and one for each block.

use packmat_tensor::{DType, Entry};

use crate::Error;

/// The side of a block where no config gives it.
const USUAL_BLOCK: usize = 128;

#[derive(Clone, Copy)]
struct Axis {
    values: usize,
    scales: usize,
    /// The values that share a scale. The last run may be shorter.
    run: usize,
}

struct Scales {
    entry: Entry,
    /// All but the last dimension, outermost first.
    rows: Vec<Axis>,
    cols: Axis,
}

/// The real values of `weights` as f32, on demand. `block` is what the config gives.
pub(super) fn decode(
    weights: &Entry,
    scales: Option<&Entry>,
    block: Option<[usize; 2]>,
) -> Result<Entry, Error> {
    // What is computed from them has no checksum of its own.
    [weights].into_iter().chain(scales).try_for_each(Entry::verify_checksum)?;
    scales.into_iter().try_for_each(Entry::expect_untransposed)?;
    let scales = scales.map(|scales| Scales::new(weights, scales, block)).transpose()?;
    let source = weights.clone();
    Entry::computed(weights.name(), DType::F32, weights.shape().clone(), move |start, out| {
        let mut values = [0.0; 4096];
        for (start, out) in
            (start..).step_by(values.len()).zip(out.chunks_mut(size_of_val(&values)))
        {
            let values = &mut values[..out.len() / size_of::<f32>()];
            source.read_f32(start, values)?;
            scales.iter().try_for_each(|scales| scales.apply(start, values))?;
            out.copy_from_slice(bytemuck::cast_slice(values));
        }
        Ok(())
    })
}

impl Scales {
    fn new(weights: &Entry, scales: &Entry, block: Option<[usize; 2]>) -> Result<Self, Error> {
        let misfit = || {
            let message = format!(
                "its shape is {}, which the scales {:?} of {} {} do not fit",
                weights.shape(),
                scales.name(),
                scales.dtype(),
                scales.shape()
            );
            weights.locate(Error::invalid(message))
        };
        let entry = match (scales.dtype(), scales.stored()) {
            // Bytes are exponents.
            (DType::UInt8, Some(bytes)) => {
                Entry::from_bytes(scales.name(), DType::F8E8M0, scales.shape(), bytes.clone())?
            }
            _ if scales.is_numeric() => scales.clone(),
            _ => return Err(misfit()),
        };

        let rank = weights.shape().len().max(1);
        let side =
            |entry: &Entry, dimension: usize| entry.shape().get(dimension).copied().unwrap_or(1);
        let axis = |dimension: usize| {
            let from_config =
                block.and_then(|block| block.get((dimension + 2).checked_sub(rank)?).copied());
            Axis::new(side(weights, dimension), side(scales, dimension), from_config)
        };
        let mut rows = (0..rank).map(axis).collect::<Option<Vec<_>>>().ok_or_else(misfit)?;
        let all_used =
            rows.iter().map(|axis| axis.scales).product::<usize>() == scales.shape().count();
        let cols = rows.pop().filter(|_| all_used).ok_or_else(misfit)?;
        Ok(Self { entry, rows, cols })
    }

    /// Scales the values from position `start` on.
    fn apply(&self, mut start: usize, mut values: &mut [f32]) -> Result<(), Error> {
        while !values.is_empty() {
            let col = start % self.cols.values;
            let len =
                (self.cols.run - col % self.cols.run).min(self.cols.values - col).min(values.len());
            let mut scale = [0.0];
            self.entry.read_f32(
                self.first_of_row(start / self.cols.values) + col / self.cols.run,
                &mut scale,
            )?;
            let (run, rest) = values.split_at_mut(len);
            run.iter_mut().for_each(|value| *value *= scale[0]);
            start += len;
            values = rest;
        }
        Ok(())
    }

    fn first_of_row(&self, mut row: usize) -> usize {
        let mut first = 0;
        let mut stride = self.cols.scales;
        for axis in self.rows.iter().rev() {
            first += row % axis.values / axis.run * stride;
            row /= axis.values;
            stride *= axis.scales;
        }
        first
    }
}

impl Axis {
    /// With a short last run, several lengths can fit. They are tried from the likeliest on.
    fn new(values: usize, scales: usize, from_config: Option<usize>) -> Option<Self> {
        let even = values.div_ceil(scales.max(1));
        let exact = values.is_multiple_of(scales).then_some(even.max(1));
        let candidates = [from_config, Some(USUAL_BLOCK), exact, Some(even.next_power_of_two())];
        let run = candidates
            .into_iter()
            .flatten()
            .find(|&run| run > 0 && (values == 0 || values.div_ceil(run) == scales))?;
        Some(Self { values, scales, run })
    }
}
