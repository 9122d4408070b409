//! A codec's kernels, as a table by arithmetic and route. Here run-time choices become types.

use std::ops::Range;

use packmat_codecs::vector::{Decoder, Geometry, StreamFormat, WithFormat};
use packmat_simd::Target;
use packmat_tensor::Codec;

use super::arithmetic::{Arithmetic, Bytes, Floats, Shorts};
use super::operand::Operand;
use super::times::{Circumstances, Integers};
use super::{gemm, gemv};
use crate::families::{Epilogue, InputPanel, Plan, Request, Route, Unsuited};
use crate::{Precision, Rows};

type Pack = fn(&Routes, &Operand<'_>, &Plan, Rows<'_>, &mut InputPanel) -> Result<(), Unsuited>;
type Multiply = fn(&Operand<'_>, &Plan, &[InputPanel], Range<usize>, Epilogue<'_>);

pub(super) struct Routes {
    pub(super) geometry: Geometry,
    has_integers: bool,
    converts_tables: bool,
    /// In the order of [`Precision::ALL`].
    arithmetics: [(Pack, Multiply); 3],
}

impl Routes {
    pub(super) fn of(codec: Codec) -> &'static Self {
        struct Table;
        impl WithFormat for Table {
            type Output = &'static Routes;
            fn call<F: StreamFormat>(self) -> Self::Output {
                const { &Routes::new::<F>() }
            }
        }
        codec.with_format(Table)
    }

    pub(super) const fn new<F: StreamFormat>() -> Self {
        Self {
            geometry: F::GEOMETRY,
            has_integers: F::Bytes::EXISTS,
            converts_tables: F::Bytes::DIGESTS,
            arithmetics: [
                (pack::<Floats, F>, multiply::<Floats, F>),
                (pack::<Shorts, F>, multiply::<Shorts, F>),
                (pack::<Bytes, F>, multiply::<Bytes, F>),
            ],
        }
    }

    fn circumstances(&self, weights: &Operand<'_>, target: Target) -> Circumstances {
        Circumstances {
            lanes: target.lanes(),
            pairs_bytes: target.pairs_bytes(),
            converts_tables: self.converts_tables,
            cols: weights.cols,
            most_gemv_inputs: gemv::most_inputs(weights, self.geometry, target),
            integers: match gemm::segment_within_groups(weights, self.geometry) {
                _ if !self.has_integers => Integers::Nowhere,
                None => Integers::GemvOnly,
                Some(_) => Integers::BothRoutes,
            },
        }
    }

    pub(super) fn part_len(&self, weights: &Operand<'_>, request: Request) -> usize {
        let Request { target, precision, batch } = request;
        if batch <= target.lanes() {
            return batch;
        }
        let part = gemm::part_len(weights.cols, request);
        if part < batch {
            part
        } else {
            self.circumstances(weights, target).first_part(batch, precision)
        }
    }

    pub(super) fn plan(&self, weights: &Operand<'_>, request: Request) -> Plan {
        let Request { target, precision, batch } = request;
        let (route, precision) = self.circumstances(weights, target).quickest_way(batch, precision);
        self.plan_for(weights, route, Request { precision, ..request })
    }

    /// The plan for exactly that route and precision.
    pub(super) fn plan_for(&self, weights: &Operand<'_>, route: Route, request: Request) -> Plan {
        let Request { target, precision, batch } = request;
        let (panel_inputs, row_multiple, blanks_neighbours) = match route {
            Route::Gemv => {
                let schedule = gemv::Schedule::new(*weights, self.geometry, target, batch);
                (batch, schedule.row_multiple(), schedule.reads_other_groups())
            }
            Route::Gemm => (gemm::panel_inputs(target), gemm::ROW_MULTIPLE, false),
        };
        // A zero input does not blank a neighbour's NaN.
        let keeps_infinities = precision == Precision::Exact && !blanks_neighbours;
        Plan { target, precision, batch, route, panel_inputs, row_multiple, keeps_infinities }
    }

    pub(super) fn pack(
        &self,
        weights: &Operand<'_>,
        plan: &Plan,
        x: Rows<'_>,
        panel: &mut InputPanel,
    ) -> Result<(), Unsuited> {
        let (pack, _) = self.arithmetics[plan.precision as usize];
        pack(self, weights, plan, x, panel)
    }

    pub(super) fn multiply(
        &self,
        weights: &Operand<'_>,
        plan: &Plan,
        panels: &[InputPanel],
        rows: Range<usize>,
        epilogue: Epilogue<'_>,
    ) {
        let (_, multiply) = self.arithmetics[plan.precision as usize];
        multiply(weights, plan, panels, rows, epilogue);
    }
}

fn pack<A: Arithmetic, F: StreamFormat>(
    routes: &Routes,
    weights: &Operand<'_>,
    plan: &Plan,
    x: Rows<'_>,
    panel: &mut InputPanel,
) -> Result<(), Unsuited> {
    if plan.route == Route::Gemm {
        gemm::pack::<A>(weights, gemm::Source::of::<A, F>(), plan, x, &mut panel.stream_gemm)
    } else if const { A::Decoder::<F>::EXISTS } {
        let most_outliers =
            || routes.circumstances(weights, plan.target).most_outliers(plan.batch, plan.precision);
        panel.stream_gemv.pack::<A, F>(weights, plan, most_outliers, x)
    } else {
        Err(Unsuited)
    }
}

fn multiply<A: Arithmetic, F: StreamFormat>(
    weights: &Operand<'_>,
    plan: &Plan,
    panels: &[InputPanel],
    rows: Range<usize>,
    epilogue: Epilogue<'_>,
) {
    if plan.route == Route::Gemm {
        gemm::multiply::<A>(weights, gemm::Source::of::<A, F>(), plan, panels, rows, epilogue);
    } else if const { A::Decoder::<F>::EXISTS } {
        gemv::multiply::<A, F>(weights, plan, &panels[0].stream_gemv, rows, epilogue);
    }
}
