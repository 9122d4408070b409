//! Rounding the tensors that hold some matrices with the same inputs.

use std::collections::HashMap;
use std::collections::hash_map::Entry::Vacant;
use std::ops::Range;

use packmat_calibration::{Fits, OutputMoments, RowFeedback, round};
use packmat_tensor::{Calibration, EncodedTensor, PackPlan, Progress, RowEncoder};

use super::source::Stored;
use crate::Result;
use crate::parts::Matrix;

/// A tensor on its way.
struct Tensor<'a> {
    encoder: RowEncoder<'a>,
    /// The one whose rows it has, unless it has those of several.
    matrix: Option<&'a Matrix>,
    /// If it is only one expert of that.
    expert: Option<usize>,
}

/// `outputs` has the moments of the matrices' gradients by their names. `progress` counts the weights.
pub(super) fn round_stage(
    plan: &PackPlan<'_>,
    stored: Vec<Stored<'_>>,
    mut fits: Fits,
    outputs: &HashMap<String, OutputMoments>,
    progress: &dyn Progress,
) -> Result<Vec<EncodedTensor>> {
    let mut tensors = Vec::new();
    for Stored { name, matrices } in stored {
        let matrix = Some(matrices[0]).filter(|_| matrices.len() == 1);
        let expert = Calibration::stack_of(&name).map(|(_, expert)| expert);
        tensors.extend(plan.row_encoder(&name)?.map(|encoder| Tensor { encoder, matrix, expert }));
    }
    let experts = fits.experts();
    // All experts of a matrix share one.
    let mut row_feedback = HashMap::new();
    for expert in 0..experts {
        let is_needed = tensors.iter().any(|tensor| tensor.encoder.takes_calibration());
        let mut fit = is_needed.then(|| fits.take(expert, progress)).transpose()?;
        for tensor in &mut tensors {
            let Some((rows, is_of_expert)) = tensor.rows_for(expert, experts) else { continue };
            let Some(fit) =
                fit.as_mut().filter(|_| is_of_expert && tensor.encoder.takes_calibration())
            else {
                round(&mut tensor.encoder, rows, None, None, progress)?;
                continue;
            };
            let run_len = tensor.encoder.rows_per_run();
            let key = (tensor.matrix.map(|matrix| &matrix.name), run_len);
            if let Vacant(place) = row_feedback.entry(key) {
                let own =
                    key.0.and_then(|name| outputs.get(name)).filter(|own| own.rows() == rows.len());
                place.insert(own.map_or(Ok(None), |own| RowFeedback::new(own, run_len, progress))?);
            }
            fit.allow_for_scale(tensor.outer_scale(expert));
            round(&mut tensor.encoder, rows, Some(fit), row_feedback[&key].as_ref(), progress)?;
        }
    }
    Ok(tensors.into_iter().map(|tensor| tensor.encoder.finish()).collect())
}

impl Tensor<'_> {
    /// The rows that are rounded in an expert's turn, and whether they are only that expert's.
    fn rows_for(&self, expert: usize, experts: usize) -> Option<(Range<usize>, bool)> {
        let [rows, _] = self.encoder.source().shape().rows_and_cols();
        let each = rows / experts;
        match self.expert {
            Some(own) => (own == expert).then_some((0..rows, true)),
            None if experts == 1 || each.is_multiple_of(self.encoder.rows_per_run()) => {
                Some((expert * each..(expert + 1) * each, true))
            }
            // The groups of its codec span experts.
            None => (expert == 0).then_some((0..rows, false)),
        }
    }

    /// What the model multiplies an expert's rows by. A GGUF file may have that in a tensor of its own.
    fn outer_scale(&self, expert: usize) -> f32 {
        let Some(Matrix { tensors, .. }) = self.matrix else { return 1.0 };
        tensors.get(expert).unwrap_or(&tensors[0]).scale() / self.encoder.source().scale()
    }
}
