//! The statistics of the inputs, as they are once the inputs are scaled and transformed.

use packmat_simd::Target;

use super::diagonal::TransformedDiagonal;
use super::{Columns, band};
use crate::feedback::{FLOOR, Factorisation, SIDE, Square, median};
use crate::{Error, largest_magnitude};

/// This share of the mean is added to the diagonal. It outweighs the rounding errors of f32, which
/// could otherwise make sound statistics look indefinite.
const RIDGE: f64 = 1e-3;

impl Columns {
    /// Starts on the feedback. `read(i, row)` gives row `i` of the mean of `x·xᵀ` over the inputs,
    /// of which the diagonal is ignored. This takes `6 · cols²` bytes, and the result a third of that.
    pub fn factorisation<E: From<Error>>(
        &self,
        target: Target,
        read: impl FnMut(usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<Factorisation, E> {
        let half_done = self.transform_rows(target, read)?;
        let len = half_done.len() * SIDE;
        let ones = vec![1.0; len];
        let mut rows = vec![0.0; SIDE * len];
        let mut triangle = Vec::new();
        for block in 0..half_done.len() {
            for (index, row) in rows.chunks_mut(len).enumerate() {
                for (part, band) in row.as_chunks_mut().0.iter_mut().zip(&half_done) {
                    *part = band[block][index];
                }
            }
            let mut squares = band::transformed(target, &rows, len, &ones)[..=block].to_vec();
            squares.iter_mut().for_each(Square::transpose);
            triangle.push(squares.into_iter().map(Square::unless_zero).collect());
        }
        Ok(Factorisation::new(target, triangle))
    }

    /// The same for inputs of which only the mean squares are known. The transform correlates them,
    /// and the feedback then saves 7% of the error. This takes memory in proportion to the columns.
    pub fn factorisation_of_diagonal(&self, target: Target) -> Factorisation {
        let scales: Vec<f64> = self.scales().into_iter().map(f64::from).collect();
        let (diagonal, _) = self.normalised_diagonal(&scales);
        Factorisation::new(target, TransformedDiagonal::new(&diagonal).triangle())
    }

    /// The scaled statistics with each row transformed, in bands.
    fn transform_rows<E: From<Error>>(
        &self,
        target: Target,
        mut read: impl FnMut(usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<Vec<Vec<Square>>, E> {
        let scales: Vec<f64> = self.scales().into_iter().map(f64::from).collect();
        let len = scales.len();
        let (diagonal, mean) = self.normalised_diagonal(&scales);
        let ones = vec![1.0; len];
        let mut rows = vec![0.0; SIDE * len];
        let mut bands = Vec::new();
        for first in (0..len).step_by(SIDE) {
            rows.fill(0.0);
            for (i, row) in (first..).zip(rows.chunks_mut(len)) {
                if i < self.len() {
                    read(i, &mut row[..self.len()])?;
                }
                let factor = scales[i] / mean;
                for (moment, scale) in row.iter_mut().zip(&scales) {
                    *moment = (f64::from(*moment) * factor * scale) as f32;
                }
                row[i] = diagonal[i] as f32;
            }
            largest_magnitude(target, &rows).map_err(|_| Error::Statistics)?;
            bands.push(band::transformed(target, &rows, len, &ones));
        }
        Ok(bands)
    }

    /// The scaled diagonal over its mean, with the ridge; and that mean.
    fn normalised_diagonal(&self, scales: &[f64]) -> (Vec<f64>, f64) {
        let diagonal = self.scaled_diagonal(scales);
        let mean = diagonal.iter().sum::<f64>() / diagonal.len() as f64;
        (diagonal.iter().map(|term| term / mean + RIDGE).collect(), mean)
    }

    /// Errors in a column without a scale do no harm. They still get a small cost, or the feedback
    /// would push so much into them that the levels could not follow.
    fn scaled_diagonal(&self, scales: &[f64]) -> Vec<f64> {
        let mut diagonal: Vec<f64> =
            self.inputs.iter().zip(scales).map(|(input, scale)| input * scale * scale).collect();
        diagonal.resize(scales.len(), 0.0);
        let least = FLOOR * median(&diagonal).unwrap_or(1.0);
        diagonal.into_iter().map(|term| if term > 0.0 { term } else { least }).collect()
    }
}
