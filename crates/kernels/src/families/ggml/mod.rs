//! Products with weights in ggml's block types, as they are stored.
//!
//! The lanes of a vector are rows of the weights, which are transposed in registers as they are
//! read. Inputs are broadcast four bytes at a time. So a *span* of 32 columns takes eight products
//! of bytes and one multiplication by the rows' scales, and nothing is summed across lanes. Only one
//! kernel differs: in `gemv/along_rows`, the lanes are neighbouring spans of one row.
//!
//! The weights are never rounded again. An input, which is one row of the batch, becomes a sum of
//! *terms*: 32 bytes with one step. It has one for each span under `int8`, two under `fast` and three
//! when exact, and one more for each outlier. Every precision therefore runs the same loop:
//!
//! ```text
//! write the inputs as terms, sorted by span                                 terms
//! for a few vectors of rows at a time, and each span:
//!     few terms:  unpack the span into registers                            gemv
//!     many terms: unpack it into the cache, with its neighbours             gemm
//!     for each of the span's terms:
//!         its total += (levels · its bytes) * the rows' scales * its step   microkernel
//!     add up the totals of each input                                       totals
//! ```

mod columns;
mod gemm;
mod gemv;
mod microkernel;
mod padding;
mod prefetch;
mod rounding;
mod scheme;
mod term;
mod terms;
mod totals;

use std::ops::Range;

use packmat_codecs::ggml::GgmlMatrix;
use packmat_simd::Target;
use term::{Lanes, SLOTS};
pub(super) use terms::Terms;

use super::{Epilogue, Family, InputPanel, Plan, Request, Route, Unsuited};
use crate::Rows;
use crate::ranges::even_part_len;

/// The panels of terms that are made at a time. They are enough to repay unpacking the weights.
const MOST_PANELS: usize = 4;

/// What a term depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Form {
    group_len: usize,
    fills_bytes: bool,
    /// What the sums must make up for. Types with offsets have none, and need the inputs' sums instead.
    bias: Option<u8>,
    /// These decide the order of the terms' bytes in a GEMV.
    registers_to_go_across: Option<usize>,
    is_lattice: bool,
}

impl Family for GgmlMatrix<'_> {
    fn form(&self) -> super::Form {
        let layout = self.layout();
        super::Form::Ggml(Form {
            group_len: layout.group_len,
            fills_bytes: layout.fills_bytes(),
            bias: (!layout.has_offsets()).then(|| layout.bias(0)),
            registers_to_go_across: gemv::registers_to_go_across(self.codec()),
            is_lattice: layout.is_lattice(),
        })
    }

    fn part_len(&self, request: Request) -> usize {
        even_part_len(request.batch, MOST_PANELS * (SLOTS / request.precision.planes()))
    }

    fn plan(&self, Request { target, precision, batch }: Request) -> Plan {
        let (route, row_multiple) = if gemv::is_faster(self, target, batch * precision.planes()) {
            (Route::Gemv, gemv::ROWS)
        } else {
            (Route::Gemm, gemm::VECTORS * target.lanes())
        };
        Plan {
            target,
            precision,
            batch,
            route,
            panel_inputs: even_part_len(batch, SLOTS / precision.planes()),
            row_multiple,
            keeps_infinities: false,
        }
    }

    fn cost(&self, request: Request, rows: Range<usize>) -> usize {
        // Further terms cost a quarter of the first, which pays for loading and unpacking.
        let terms = request.batch * request.precision.planes();
        (rows.len() * self.shape()[1]).saturating_mul(terms.div_ceil(4))
    }

    fn pack(&self, plan: &Plan, x: Rows<'_>, panel: &mut InputPanel) -> Result<(), Unsuited> {
        let slots = plan.batch * plan.precision.planes();
        let lanes = |outliers| match plan.route {
            Route::Gemv => gemv::lanes(self, plan.target, slots, outliers),
            Route::Gemm => Lanes::Rows,
        };
        panel.ggml.pack(plan.target, self.layout(), lanes, plan.precision, x);
        Ok(())
    }

    fn multiply(
        &self,
        plan: &Plan,
        panels: &[InputPanel],
        rows: Range<usize>,
        epilogue: Epilogue<'_>,
    ) {
        match plan.route {
            Route::Gemv => gemv::multiply(self, plan, &panels[0].ggml, rows, epilogue),
            Route::Gemm => gemm::multiply(self, plan, panels, rows, epilogue),
        }
    }

    fn decode(&self, target: Target, rows: Range<usize>, out: &mut [f32]) {
        GgmlMatrix::decode(self, target, rows.start * self.shape()[1], out)
            .expect("the rows exist");
    }
}
