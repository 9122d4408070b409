//! Weights in a stream's codec, from `f32` to `nuq`: three arithmetics, each by two routes.
//!
//! A small batch is bound by memory or by decoding, so [`gemv`] multiplies each block of weights
//! while it is still in registers. A large batch is bound by arithmetic, so [`gemm`] decodes a
//! few rows into the first-level cache once and reuses them for the whole batch.

mod arithmetic;
mod choice;
mod gemm;
mod gemv;
mod operand;
mod rounding;
mod routes;
#[cfg(test)]
mod tests;
mod times;

use std::ops::Range;

pub(super) use gemm::GemmInputs;
pub(super) use gemv::GemvInputs;
use operand::Operand;
use packmat_codecs::vector::MAX_BLOCK;
use packmat_simd::Target;
use packmat_tensor::{Codec, Matrix};
use routes::Routes;

use super::{Epilogue, Family, InputPanel, Plan, Request, Unsuited};
use crate::Rows;

/// The inputs are laid out to match where the rows start in their groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Form {
    codec: Codec,
    origin_in_group: usize,
    stride_in_group: usize,
    /// With more rows, their places in a block repeat.
    rows: usize,
}

impl Family for Matrix<'_> {
    fn form(&self) -> super::Form {
        let Operand { origin, stride, rows, .. } = Operand::of(*self);
        let geometry = Routes::of(self.codec()).geometry;
        super::Form::Stream(Form {
            codec: self.codec(),
            origin_in_group: geometry.place_in_group(origin),
            stride_in_group: geometry.place_in_group(stride),
            rows: rows.min(MAX_BLOCK),
        })
    }

    fn part_len(&self, request: Request) -> usize {
        Routes::of(self.codec()).part_len(&Operand::of(*self), request)
    }

    fn plan(&self, request: Request) -> Plan {
        Routes::of(self.codec()).plan(&Operand::of(*self), request)
    }

    fn cost(&self, request: Request, rows: Range<usize>) -> usize {
        // Further inputs cost less than the first, which pays for loading and decoding.
        (rows.len() * self.cols()).saturating_mul(request.batch.div_ceil(3))
    }

    fn pack(&self, plan: &Plan, x: Rows<'_>, panel: &mut InputPanel) -> Result<(), Unsuited> {
        Routes::of(self.codec()).pack(&Operand::of(*self), plan, x, panel)
    }

    fn multiply(
        &self,
        plan: &Plan,
        panels: &[InputPanel],
        rows: Range<usize>,
        epilogue: Epilogue<'_>,
    ) {
        Routes::of(self.codec()).multiply(&Operand::of(*self), plan, panels, rows, epilogue);
    }

    fn decode(&self, target: Target, rows: Range<usize>, out: &mut [f32]) {
        for (row, out) in rows.zip(out.chunks_mut(self.cols())) {
            self.row(row).and_then(|row| Ok(row.decode(target, out)?)).expect("the row exists");
        }
    }
}
