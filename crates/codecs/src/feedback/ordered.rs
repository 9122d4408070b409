//! The moments of the inputs, damped and in the order in which a flat codec's columns are rounded.

use packmat_simd::Target;

use super::massive::{LimitedMoments, capped};
use super::{Factorisation, Feedback, Task, damped};
use crate::{Error, largest_magnitude};

/// Which columns must be rounded one after another.
#[derive(Clone, Copy)]
pub(crate) struct Grouping {
    /// So many neighbours share a scale, which is chosen when their turn comes.
    pub(crate) group_len: usize,
    /// So many are rounded at once, and keep their order.
    pub(crate) run_len: usize,
}

impl Grouping {
    pub(crate) const NONE: Self = Self { group_len: 1, run_len: 1 };

    /// The columns that matter most come first, so that the most others can make up for them.
    fn order(self, importance: &[f64]) -> Vec<usize> {
        let by_importance = |first: usize, count: usize, len: usize| {
            let total = |start: usize| importance[start..][..len].iter().sum::<f64>();
            let mut starts = Vec::from_iter((first..first + count).step_by(len));
            starts.sort_by(|&a, &b| total(b).total_cmp(&total(a)));
            starts
        };
        let groups = by_importance(0, importance.len(), self.group_len).into_iter();
        let runs = groups.flat_map(|group| by_importance(group, self.group_len, self.run_len));
        runs.flat_map(|run| run..run + self.run_len).collect()
    }
}

pub(crate) struct OrderedMoments<'a> {
    /// The columns, in the order that they are rounded.
    pub(crate) order: Vec<usize>,
    moments: LimitedMoments<'a>,
    diagonal: Vec<f64>,
    mean_of_diagonal: f64,
}

impl<'a> OrderedMoments<'a> {
    /// `moments` are the mean of `x·xᵀ`, row-major `[cols, cols]`.
    pub(crate) fn new(
        target: Target,
        moments: &'a [f32],
        cols: usize,
        grouping: Grouping,
    ) -> Result<Self, Error> {
        Error::check_length(cols.saturating_mul(cols), moments.len())?;
        largest_magnitude(target, moments).map_err(|_| Error::Statistics)?;
        if moments.iter().step_by(cols + 1).any(|&square| square < 0.0) {
            return Err(Error::Statistics);
        }
        let moments = LimitedMoments::new(moments, cols);
        let diagonal = damped(&moments.mean_squares())?;
        let order = grouping.order(&diagonal);
        Ok(Self { order, moments, mean_of_diagonal: mean(&diagonal), diagonal })
    }

    /// That of the columns at two places of the order, scaled so that the diagonal is near 1. The
    /// columns past the end share nothing.
    pub(crate) fn get(&self, a: usize, b: usize) -> f32 {
        match (self.order.get(a), self.order.get(b)) {
            (Some(&a), Some(&b)) if a == b => (self.diagonal[a] / self.mean_of_diagonal) as f32,
            (Some(&a), Some(&b)) => (self.moments.get(a, b) / self.mean_of_diagonal) as f32,
            _ => f32::from(a == b),
        }
    }

    /// See [`Factorisation::finish`].
    pub(crate) fn feedback<E: From<Error>>(
        &self,
        target: Target,
        run: impl FnMut(Vec<Task<'_>>) -> Result<(), E>,
    ) -> Result<Feedback, E> {
        let factorisation = Factorisation::of(target, self.order.len(), |a, b| self.get(a, b));
        Ok(factorisation.finish(run)?.into_feedback())
    }

    /// What an error costs in each column of the matrix, once `feedback` has made up for it.
    pub(crate) fn importance(&self, feedback: &Feedback) -> Vec<f32> {
        let mut costs = vec![0.0; self.order.len()];
        for (&col, &cost) in self.order.iter().zip(&feedback.costs) {
            costs[col] = cost.into();
        }
        relative_importance(&costs)
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// `costs` with the massive ones limited, and near 1 on average.
pub(super) fn relative_importance(costs: &[f64]) -> Vec<f32> {
    let costs = capped(costs);
    let mean = mean(&costs);
    costs.iter().map(|cost| (cost / mean) as f32).collect()
}
