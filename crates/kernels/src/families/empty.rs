//! Weights without columns, whose sums are all 0. It spares the other families that case.

use std::ops::Range;

use packmat_simd::Target;

use super::tile::in_wide_tiles;
use super::{Epilogue, Family, Form, InputPanel, Plan, Request, Route, Unsuited};
use crate::Rows;

pub(crate) struct NoColumns;

impl Family for NoColumns {
    fn form(&self) -> Form {
        Form::Floats
    }

    fn part_len(&self, request: Request) -> usize {
        request.batch.min(256)
    }

    fn plan(&self, Request { target, precision, batch }: Request) -> Plan {
        let route = Route::Gemv;
        Plan {
            target,
            precision,
            batch,
            route,
            panel_inputs: batch,
            row_multiple: 1,
            keeps_infinities: true,
        }
    }

    fn cost(&self, _: Request, _: Range<usize>) -> usize {
        0
    }

    fn pack(&self, _: &Plan, _: Rows<'_>, _: &mut InputPanel) -> Result<(), Unsuited> {
        Ok(())
    }

    fn multiply(&self, plan: &Plan, _: &[InputPanel], rows: Range<usize>, epilogue: Epilogue<'_>) {
        in_wide_tiles(plan, rows, epilogue, &mut |tile| tile.sums.fill(0.0));
    }

    fn decode(&self, _: Target, _: Range<usize>, _: &mut [f32]) {}
}
