//! Dense products: three arithmetics, each by two routes.
//!
//! A small batch is bound by memory or by decoding, so [`fused`] multiplies each block of weights
//! while it is still in registers. A large batch is bound by arithmetic, so [`blocked`] decodes a
//! few rows into the first-level cache once and reuses them for the whole batch.
//!
//! Throughout, an *input* is one row of the batch.
//!
//! ```text
//! for each leg of the batch, as `legs` plans them:
//!     multiply it by the leg's route, in the leg's arithmetic
//!     if its operands do not suit that: plan it again, in more exact arithmetics
//! ```

mod arithmetic;
mod blocked;
mod fused;
mod job;
mod legs;
mod rounding;
#[cfg(test)]
mod tests;
mod times;

use arithmetic::{Arithmetic, Bytes, Floats, Shorts};
use job::{Job, Weights};
use legs::{Leg, Route};
use packmat_codecs::vector::{Decoder, StreamFormat, WithFormat};
use packmat_simd::Target;
use packmat_tensor::Matrix;
use times::{Circumstances, Integers};

use crate::Precision;
use crate::finish::Finish;
use crate::outliers::Unsuited;

pub(crate) struct Multiply<'a> {
    pub(crate) target: Target,
    pub(crate) matrix: Matrix<'a>,
    pub(crate) precision: Precision,
    pub(crate) finish: Finish<'a>,
    pub(crate) x: &'a [f32],
    pub(crate) y: &'a mut [f32],
}

impl Multiply<'_> {
    /// The lengths have been checked, and none is zero.
    pub(crate) fn run(self) {
        self.matrix.codec().with_format(self);
    }
}

impl WithFormat for Multiply<'_> {
    type Output = ();

    fn call<F: StreamFormat>(self) {
        let Self { target, matrix, precision, finish, x, y } = self;
        let job = Job { target, weights: Weights::of(matrix), finish };
        multiply::<F>(&job, precision, x, y);
    }
}

fn multiply<F: StreamFormat>(job: &Job<'_>, precision: Precision, x: &[f32], y: &mut [f32]) {
    let Weights { rows, cols, .. } = job.weights;
    let circumstances = Circumstances {
        lanes: job.target.lanes(),
        pairs_bytes: job.target.pairs_bytes(),
        converts_tables: F::Bytes::DIGESTS,
        cols,
        integers: match blocked::segment_within_groups(&job.weights, F::GEOMETRY) {
            _ if !F::Bytes::EXISTS => Integers::Nowhere,
            None => Integers::FusedOnly,
            Some(_) => Integers::BothRoutes,
        },
    };
    for Leg { batch, route, precision } in legs::plan(x.len() / cols, precision, circumstances) {
        let x = &x[batch.start * cols..batch.end * cols];
        let y = &mut y[batch.start * rows..batch.end * rows];
        let outcome = match precision {
            Precision::Exact => by_route::<Floats, F>(job, route, x, y),
            Precision::Fast => by_route::<Shorts, F>(job, route, x, y),
            Precision::Int8 => by_route::<Bytes, F>(job, route, x, y),
        };
        if let (Err(Unsuited), Some(more_exact)) = (outcome, precision.more_exact()) {
            multiply::<F>(job, more_exact, x, y);
        }
    }
}

/// Only an arithmetic that rounds can fail.
fn by_route<A: Arithmetic, F: StreamFormat>(
    job: &Job<'_>,
    route: Route,
    x: &[f32],
    y: &mut [f32],
) -> Result<(), Unsuited> {
    match route {
        Route::Blocked => blocked::multiply::<A>(job, blocked::Source::of::<A, F>(), x, y),
        Route::Fused { most_outliers } => {
            if const { A::Decoder::<F>::EXISTS } {
                fused::multiply::<A, F>(job, most_outliers, x, y)
            } else {
                Err(Unsuited)
            }
        }
    }
}
