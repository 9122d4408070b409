//! Making up for the errors of some rows in the other rows of the same matrix.
//!
//! With `G` the mean of `g·gᵀ` over the gradients by a matrix's outputs, errors `e` in those outputs add about
//! `eᵀ·G·e / 2` to the divergence. So the errors of different rows can cancel, just as those of different
//! columns do. The rows are rounded in *stages*, and each stage aims at its weights plus its shares of the
//! errors in the stages before.

use std::path::Path;

use packmat_tensor::Progress;
use rayon::prelude::*;

use crate::factor::{damped, factorise};
use crate::matrices::{energy, times};
use crate::{Moments, Result, SetAside, advance};

/// The diagonal is raised by these shares of itself, the second for each row of a block per token seen.
const DAMPING: [f32; 2] = [0.25, 8.0];
/// The rows of a stage make up for none of each other's errors, so about a sixteenth of the gain is lost.
const STAGES: usize = 16;
/// A stage is whole vectors of rows. In a tall matrix, it is whole bands for two threads.
const VECTOR_ROWS: usize = 16;
const TWO_BANDS: usize = 128;

/// Sums over the gradients so far, within blocks of neighbouring rows.
pub struct OutputSums {
    rows: usize,
    block_len: usize,
    blocks: Vec<Moments>,
}

/// The blocks on the diagonal of `G`.
pub struct OutputMoments {
    block_len: usize,
    /// One after another. Only the last may be smaller.
    blocks: SetAside,
    damping: f32,
    /// What it costs to round each row, up to a factor.
    importance: Vec<f32>,
}

/// The order of a matrix's rows, and what each takes of the others' errors.
pub struct RowFeedback {
    order: Vec<usize>,
    stage_len: usize,
    /// For each row of the order, its share of the error in each row of the earlier stages.
    shares: Vec<Vec<f32>>,
}

impl OutputSums {
    /// Rows in different blocks are taken to be unrelated.
    pub fn new(rows: usize, block_len: usize) -> Self {
        let block = |first: usize| Moments::for_rounding(block_len.min(rows - first), 0);
        Self { rows, block_len, blocks: (0..rows).step_by(block_len).map(block).collect() }
    }

    /// Whole gradients, one after another. Each counts the same whatever its size, or a few large ones would
    /// decide.
    pub fn add(&mut self, gradients: &[f32]) -> Result<()> {
        let mut gradients = gradients.to_vec();
        gradients.par_chunks_mut(self.rows).for_each(|gradient| {
            let factor = energy(gradient).sqrt().max(f32::MIN_POSITIVE.into()).recip() as f32;
            gradient.iter_mut().for_each(|slope| *slope *= factor);
        });
        self.blocks.par_iter_mut().enumerate().try_for_each(|(index, block)| {
            let first = index * self.block_len;
            let own = gradients.chunks(self.rows).map(|gradient| &gradient[first..][..block.cols]);
            block.add(&Vec::from_iter(own).concat())
        })
    }

    /// The gradients are those of so many `tokens`. `row_sizes` are in proportion to the sum of each row's squared weights.
    /// The result lies in `folder`.
    pub fn finish(self, tokens: usize, row_sizes: &[f32], folder: &Path) -> Result<OutputMoments> {
        let [least, per_row] = DAMPING;
        let damping = least + per_row * self.block_len as f32 / tokens as f32;
        let (mut blocks, mut importance) = (Vec::new(), Vec::new());
        for block in self.blocks {
            let len = block.cols;
            let means = Moments::finish([block])?;
            importance.extend(means.iter().step_by(len + 1));
            blocks.extend(means);
        }
        importance.iter_mut().zip(row_sizes).for_each(|(importance, size)| *importance *= size);
        let blocks = SetAside::new(&blocks, folder)?;
        Ok(OutputMoments { block_len: self.block_len, blocks, damping, importance })
    }
}

impl OutputMoments {
    /// The rows of the matrix.
    pub fn rows(&self) -> usize {
        self.importance.len()
    }

    fn get(&self, a: usize, b: usize) -> f32 {
        let block = a / self.block_len;
        if block != b / self.block_len {
            return 0.0;
        }
        let len = self.block_len.min(self.rows() - block * self.block_len);
        self.blocks[block * self.block_len.pow(2) + a % self.block_len * len + b % self.block_len]
            .to_f32()
    }

    /// Each block's most important rows come first, so that the most others can make up for them. The blocks
    /// take turns, which spreads each over all the stages.
    fn order(&self, run_len: usize) -> Vec<usize> {
        let importance = |start: usize| self.importance[start..][..run_len].iter().sum::<f32>();
        let mut ranked = Vec::new();
        for first in (0..self.rows()).step_by(self.block_len) {
            let mut starts =
                Vec::from_iter((first..self.rows().min(first + self.block_len)).step_by(run_len));
            starts.sort_by(|&a, &b| importance(b).total_cmp(&importance(a)));
            ranked.extend(starts.into_iter().enumerate());
        }
        ranked.sort_unstable();
        ranked.into_iter().flat_map(|(_, start)| start..start + run_len).collect()
    }
}

impl RowFeedback {
    /// For an encoder that takes runs of `run_len` rows. There is none if those do not fit the blocks.
    pub fn new(
        moments: &OutputMoments,
        run_len: usize,
        progress: &dyn Progress,
    ) -> Result<Option<Self>> {
        let rows = moments.rows();
        if [VECTOR_ROWS, moments.block_len, rows].iter().any(|len| !len.is_multiple_of(run_len)) {
            return Ok(None);
        }
        let order = moments.order(run_len);
        let diagonal = damped(order.iter().map(|&row| moments.get(row, row)), moments.damping);
        let roots = Vec::from_iter(diagonal.into_iter().map(f32::sqrt));
        let factor = factorise(&roots, |a, b| moments.get(order[a], order[b]), progress)?;
        let share = |k: usize, j: usize| factor.share(k, j) * roots[j] / roots[k];

        let even = rows.div_ceil(STAGES);
        let stage_len =
            even.next_multiple_of(if 2 * even < TWO_BANDS { VECTOR_ROWS } else { TWO_BANDS });
        let mut shares = Vec::new();
        for first in (0..rows).step_by(stage_len) {
            let mut of_stage: Vec<f32> = Vec::new();
            for k in first..rows.min(first + stage_len) {
                let mut own = Vec::from_iter((0..first).map(|j| share(k, j)));
                // A row of the same stage moves by its shares, and that is an error too.
                for (j, theirs) in (first..k).zip(of_stage.chunks(first.max(1))) {
                    let share = share(k, j);
                    own.iter_mut().zip(theirs).for_each(|(own, theirs)| *own -= share * theirs);
                }
                of_stage.append(&mut own);
            }
            shares.push(of_stage);
            advance(progress, 0)?;
        }
        Ok(Some(Self { order, stage_len, shares }))
    }

    pub(crate) fn stages(&self) -> impl Iterator<Item = &[usize]> {
        self.order.chunks(self.stage_len)
    }

    /// What is added to the rows of a `stage`, given the `errors` of all the stages before. The first has none.
    pub(crate) fn offsets(&self, stage: usize, errors: &[f32], cols: usize) -> Result<Vec<f32>> {
        if stage == 0 { Ok(Vec::new()) } else { times(&self.shares[stage], errors, cols) }
    }
}
