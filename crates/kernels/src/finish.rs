//! What happens to the sums of a product.

use packmat_simd::{Columns, Simd, Target};

use crate::activation::{Activation, relu};

/// A bias and an activation, in two stages. The cheap one, the bias and ReLU, can be inlined where a
/// result is written. Any other activation is a kernel of its own, for a run of written results.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Finish<'a> {
    pub(crate) bias: Option<&'a [f32]>,
    pub(crate) activation: Option<Activation>,
}

impl Finish<'_> {
    /// Both stages, for whole rows of the output.
    pub(crate) fn apply(self, target: Target, mut out: Columns<'_, f32>) {
        (0..out.rows()).for_each(|row| self.apply_cheap_stage(0, out.row(row)));
        self.apply_costly_stage(target, out);
    }

    /// `row` starts at column `first` of the output.
    #[inline(always)]
    pub(crate) fn apply_cheap_stage(self, first: usize, row: &mut [f32]) {
        if let Some(bias) = self.bias {
            row.iter_mut().zip(&bias[first..]).for_each(|(y, bias)| *y += bias);
        }
        if self.activation == Some(Activation::Relu) {
            relu(row);
        }
    }

    /// Stores whole vectors of results, from column `first` on, with the cheap stage applied. To read
    /// them back in narrower parts would wait until the stores have reached the cache.
    #[inline(always)]
    pub(crate) fn store<S: Simd>(
        self,
        s: S,
        first: usize,
        results: &mut [S::F32],
        out: &mut [f32],
    ) {
        let len = results.len() * S::LANES;
        if let Some(bias) = self.bias {
            let bias = &bias[first..][..len];
            for v in 0..results.len() {
                results[v] = s.add(results[v], s.load(&bias[v * S::LANES..]));
            }
        }
        if self.activation == Some(Activation::Relu) {
            for v in 0..results.len() {
                results[v] = s.max(s.splat(0.0), results[v]);
            }
        }
        let out = &mut out[..len];
        for v in 0..results.len() {
            s.store(results[v], &mut out[v * S::LANES..]);
        }
    }

    pub(crate) fn apply_costly_stage(self, target: Target, mut out: Columns<'_, f32>) {
        if let Some(activation) = self.activation.filter(|&kind| kind != Activation::Relu) {
            (0..out.rows()).for_each(|row| activation.apply(target, out.row(row)));
        }
    }
}
