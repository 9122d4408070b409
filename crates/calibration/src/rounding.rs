//! Rounding one matrix, or one expert of a stack.

use std::ops::Range;

use packmat_tensor::{InputFeedback, Progress, RowEncoder};

use crate::matrices::add;
use crate::shrinkage::Shrinkage;
use crate::{Fit, Result, RowFeedback, advance};

/// Rows without feedback among them are rounded so many at a time, which are whole runs of any encoder.
const ROWS_AT_A_TIME: usize = 1024;

/// Encodes `rows` with whatever is known of them. `progress` counts their values.
pub fn round(
    encoder: &mut RowEncoder<'_>,
    rows: Range<usize>,
    fit: Option<&Fit>,
    across_rows: Option<&RowFeedback>,
    progress: &dyn Progress,
) -> Result<()> {
    let [_, cols] = encoder.source().shape().rows_and_cols();
    let feedback =
        fit.map_or(Ok(InputFeedback::default()), |fit| encoder.feedback(&fit.moments, progress))?;
    let exact = encoder.exact_columns();
    let in_order = Vec::from_iter(0..rows.len());
    let stages = match across_rows {
        Some(across_rows) => Vec::from_iter(across_rows.stages()),
        None => Vec::from_iter(in_order.chunks(ROWS_AT_A_TIME)),
    };
    let mut errors = Vec::with_capacity(across_rows.map_or(0, |_| rows.len() * cols));
    for (index, stage) in stages.into_iter().enumerate() {
        let places = Vec::from_iter(stage.iter().map(|row| rows.start + row));
        let mut weights = encoder.read(&places)?;
        fit.map_or(Ok(()), |fit| fit.correct(stage, &mut weights))?;
        let mut aims = weights.clone();
        if let Some(across_rows) = across_rows {
            add(&mut aims, &across_rows.offsets(index, &errors, cols)?);
        }
        let shrinkage = fit
            .filter(|_| encoder.rescales())
            .map(|fit| Shrinkage::new(&aims, fit.moments.values()?, &exact))
            .transpose()?;
        let factor_for = |row: usize, values: &[f32]| {
            shrinkage.as_ref().map_or(1.0, |shrinkage| shrinkage.factor(row, values))
        };
        let held = encoder.encode(&places, &aims, &feedback, &factor_for)?;
        if across_rows.is_some() {
            errors.extend(weights.iter().zip(held).map(|(weight, held)| weight - held));
        }
        advance(progress, weights.len() as u64)?;
    }
    Ok(())
}
