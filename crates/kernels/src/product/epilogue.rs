//! From a tile of sums to results: the one epilogue of all families.
//!
//! A tile is in the cache, so each step is a short pass of its own. The sums are checked before anything
//! is stored, which lets results be added to the caller's buffer with no copy of it.

use packmat_simd::{Extras, Kernel, Simd};

use super::destination::{Destination, add};
use super::fallback;
use super::inputs::Inputs;
use crate::families::{Plan, Tile};
use crate::slices::{combine, map};
use crate::{Activation, Product, Rows};

pub(super) struct Epilogue<'a> {
    pub(super) product: &'a Product<'a>,
    pub(super) plan: &'a Plan,
    pub(super) inputs: &'a Inputs<'a>,
    /// The row of the weights that `gates` and `destination` start with.
    pub(super) first_row: usize,
    /// For each input, what its results are multiplied by.
    pub(super) gates: Option<Rows<'a>>,
    pub(super) destination: Destination<'a>,
}

impl Epilogue<'_> {
    pub(super) fn finish(&mut self, tile: Tile<'_>) {
        self.product.target.run(Finish { epilogue: self, tile });
    }
}

struct Finish<'a, 'e, 't> {
    epilogue: &'a mut Epilogue<'e>,
    tile: Tile<'t>,
}

impl Kernel for Finish<'_, '_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { epilogue, mut tile } = self;
        let Epilogue { product, plan, inputs, first_row, gates, .. } = *epilogue;
        if !plan.keeps_infinities && !is_finite(s, &mut tile) {
            fallback::replace_non_finite(product, inputs, &mut tile);
        }
        let rows = tile.rows.clone();
        if let Some(bias) = product.bias {
            for (_, sums) in tile.each_input() {
                add(s, sums, &bias[rows.clone()]);
            }
        }
        if let Some(activation) = product.activation {
            activate(s, product, activation, &mut tile);
        }
        if let Some(gates) = gates {
            for (input, results) in tile.each_input() {
                combine(
                    s,
                    results,
                    &gates.row(input)[rows.start - first_row..rows.end - first_row],
                    #[inline(always)]
                    |result, gate| s.mul(gate, result),
                );
            }
        }
        epilogue.destination.store(s, product.target, tile, first_row);
    }
}

#[inline(always)]
fn is_finite<S: Simd>(s: S, tile: &mut Tile<'_>) -> bool {
    // As integers, magnitudes keep their order, and infinity and NaN are the greatest.
    let mut largest = s.splat_u32(0);
    for sums in tile.runs() {
        let vectors = sums.chunks_exact(S::LANES);
        if !vectors.remainder().is_empty() {
            largest = s.max_i32(largest, s.as_int(s.abs(s.load_padded(vectors.remainder(), 0.0))));
        }
        for vector in vectors {
            largest = s.max_i32(largest, s.as_int(s.abs(s.load(vector))));
        }
    }
    !s.sum(s.mul(s.as_f32(largest), s.splat(0.0))).is_nan()
}

#[inline(always)]
fn activate<S: Simd>(s: S, product: &Product<'_>, activation: Activation, tile: &mut Tile<'_>) {
    for sums in tile.runs() {
        if activation == Activation::Relu {
            map(
                s,
                sums,
                #[inline(always)]
                |sum| s.max(s.splat(0.0), sum),
            );
        } else {
            activation.apply(product.target, sums);
        }
    }
}
