//! Weights in a stream's codec, from `f32` to `nuq`: three arithmetics, each by two routes.
//!
//! A small batch is bound by memory or by decoding, so [`gemv`] multiplies each block of weights
//! while it is still in registers. A large batch is bound by arithmetic, so [`gemm`] decodes a
//! few rows into the first-level cache once and reuses them for the whole batch.

mod arithmetic;
mod choice;
#[cfg(feature = "gguf")]
mod e4m3;
mod gemm;
mod gemv;
mod operand;
mod rounding;
mod routes;
#[cfg(test)]
mod tests;
mod times;

use std::ops::Range;

#[cfg(feature = "gguf")]
pub(crate) use e4m3::E4m3Rows;
pub(super) use gemm::GemmInputs;
pub(super) use gemv::GemvInputs;
use operand::Operand;
use packmat_codecs::vector::MAX_BLOCK;
use packmat_simd::Target;
use packmat_tensor::{DType, Matrix};
use routes::Routes;

use super::{Epilogue, Family, InputPanel, Plan, Request, Unsuited};
use crate::Rows;

/// The inputs are laid out to match where the rows start in their groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Form {
    dtype: DType,
    origin_in_group: usize,
    stride_in_group: usize,
    /// With more rows, their places in a block repeat.
    rows: usize,
}

/// Weights that lie in a stream of some format.
trait InStream {
    fn operand(&self) -> Operand<'_>;
    fn routes(&self) -> &'static Routes;
    fn dtype(&self) -> DType;
    fn decode_row(&self, target: Target, row: usize, out: &mut [f32]);
}

impl InStream for Matrix<'_> {
    fn operand(&self) -> Operand<'_> {
        Operand::of(*self)
    }

    fn routes(&self) -> &'static Routes {
        Routes::of(self.codec())
    }

    fn dtype(&self) -> DType {
        self.codec().into()
    }

    fn decode_row(&self, target: Target, row: usize, out: &mut [f32]) {
        self.row(row).and_then(|row| Ok(row.decode(target, out)?)).expect("the row exists");
    }
}

impl<W: InStream> Family for W {
    fn form(&self) -> super::Form {
        let Operand { origin, stride, rows, .. } = self.operand();
        let geometry = self.routes().geometry;
        super::Form::Stream(Form {
            dtype: self.dtype(),
            origin_in_group: geometry.place_in_group(origin),
            stride_in_group: geometry.place_in_group(stride),
            rows: rows.min(MAX_BLOCK),
        })
    }

    fn part_len(&self, request: Request) -> usize {
        self.routes().part_len(&self.operand(), request)
    }

    fn plan(&self, request: Request) -> Plan {
        self.routes().plan(&self.operand(), request)
    }

    fn cost(&self, request: Request, rows: Range<usize>) -> usize {
        // Further inputs cost less than the first, which pays for loading and decoding.
        (rows.len() * self.operand().cols).saturating_mul(request.batch.div_ceil(3))
    }

    fn pack(&self, plan: &Plan, x: Rows<'_>, panel: &mut InputPanel) -> Result<(), Unsuited> {
        self.routes().pack(&self.operand(), plan, x, panel)
    }

    fn multiply(
        &self,
        plan: &Plan,
        panels: &[InputPanel],
        rows: Range<usize>,
        epilogue: Epilogue<'_>,
    ) {
        self.routes().multiply(&self.operand(), plan, panels, rows, epilogue);
    }

    fn decode(&self, target: Target, rows: Range<usize>, out: &mut [f32]) {
        for (row, out) in rows.zip(out.chunks_mut(self.operand().cols)) {
            self.decode_row(target, row, out);
        }
    }
}
