//! The inner loops of products, for each family of weights.
//!
//! The families differ in what the lanes of a vector hold: columns, inputs or rows of the weights. All
//! that surrounds their loops is the same, and is in [`product`](crate::product).
//!
//! | Word | Meaning |
//! | --- | --- |
//! | input | One row of the batch. A *row* alone is usually one of the weights. |
//! | GEMV | The route for a few inputs. Weights are decoded in registers, and never stored. |
//! | GEMM | The route for many inputs. Weights are decoded into a panel, which all inputs then meet. |
//! | panel | A few inputs, or a few rows, packed in the order in which a microkernel reads them. |
//! | microkernel | The innermost loop, whose sums stay in registers. |
//! | tile | A rectangle of sums: some inputs times some rows. |
//! | epilogue | What turns a finished tile into results. |

mod byte_matrices;
pub(crate) mod bytes;
mod empty;
#[cfg(feature = "gguf")]
pub(crate) mod ggml;
mod outliers;
mod passes;
mod planes;
pub(crate) mod sparse;
mod stream;
mod tile;
mod trellis;
mod untransposed;

use std::ops::Range;

pub(crate) use empty::NoColumns;
pub(crate) use outliers::Unsuited;
use packmat_simd::Target;
#[cfg(feature = "gguf")]
pub(crate) use stream::E4m3Rows;
pub(crate) use tile::{Epilogue, Tile};
pub(crate) use trellis::TrellisRows;
pub(crate) use untransposed::Untransposed;

use crate::scratch::Words;
use crate::{Precision, Rows};

/// A matrix, and the ways to multiply it. It is called through `dyn`, a few times for each task, and its
/// loops are compiled for each type and target. Ranges of rows and batches are never empty.
pub(crate) trait Family {
    /// Matrices with equal forms and equal plans can share their input panels.
    fn form(&self) -> Form;

    /// How many of the batch's inputs it would take first.
    fn part_len(&self, request: Request) -> usize;

    /// How it multiplies the whole batch, which is at most as long as [`part_len`](Self::part_len) allows.
    fn plan(&self, request: Request) -> Plan;

    /// The time that some rows take, in multiply-adds of bytes. It is rough, and only shares out work.
    fn cost(&self, request: Request, rows: Range<usize>) -> usize;

    /// Packs up to [`Plan::panel_inputs`] inputs. Only a plan that rounds can find them unsuited.
    fn pack(&self, plan: &Plan, x: Rows<'_>, panel: &mut InputPanel) -> Result<(), Unsuited>;

    /// Hands the epilogue the sum of each input with each of `rows`, once. No sum depends on the range.
    fn multiply(
        &self,
        plan: &Plan,
        panels: &[InputPanel],
        rows: Range<usize>,
        epilogue: Epilogue<'_>,
    );

    /// Fills `out` with the weights of some rows.
    fn decode(&self, target: Target, rows: Range<usize>, out: &mut [f32]);
}

/// What a family is asked to plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) target: Target,
    /// The coarsest that is permitted.
    pub(crate) precision: Precision,
    pub(crate) batch: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Gemv,
    Gemm,
}

/// How a family multiplies one batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub(crate) target: Target,
    /// It may be more exact than the one that was permitted.
    pub(crate) precision: Precision,
    pub(crate) batch: usize,
    pub(crate) route: Route,
    /// The inputs in each panel but the last.
    pub(crate) panel_inputs: usize,
    /// Ranges of rows that are multiples of this fill all of the microkernel's lanes.
    pub(crate) row_multiple: usize,
    /// Whether a sum that is not finite is what f32 arithmetic gives. If not, it says only that the
    /// operands were beyond the kernel, and the epilogue multiplies them another way.
    pub(crate) keeps_infinities: bool,
}

impl Plan {
    pub(crate) fn panels(&self) -> usize {
        self.batch.div_ceil(self.panel_inputs)
    }
}

/// All of a matrix that decides how its inputs are packed, besides its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Floats,
    Sparse,
    Stream(stream::Form),
    #[cfg(feature = "gguf")]
    Ggml(ggml::Form),
    Trellis(trellis::Form),
}

/// A few inputs, packed. Each family has a field, which keeps its memory from call to call.
#[derive(Default)]
pub(crate) struct InputPanel {
    /// For the families that need no more than a row of floats for each input.
    floats: Words,
    stream_gemv: stream::GemvInputs,
    stream_gemm: stream::GemmInputs,
    #[cfg(feature = "gguf")]
    ggml: ggml::Terms,
    trellis: trellis::Planes,
}
