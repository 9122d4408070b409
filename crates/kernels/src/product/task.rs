//! What a thread does at a time: one batch with some rows of one product.

use std::ops::Range;

use super::destination::{Destination, Writing};
use super::epilogue::Epilogue;
use super::inputs::Inputs;
use super::output::Factors;
use super::packing::{Key, OwnPanels, SharedPanels};
use crate::families::{InputPanel, Plan};
use crate::ranges::parts;
use crate::scratch::with_scratch;
use crate::{Product, Rows, RowsMut};

/// The results of a gate that are held at a time, which stay in the second-level cache.
const GATES: usize = 1 << 15;

pub(super) struct Task<'a> {
    inputs: Inputs<'a>,
    factors: Factors<'a>,
    key: Key,
    rows: Range<usize>,
    destination: Destination<'a>,
}

/// Where a thread finds the packed inputs of its tasks.
pub(super) struct Panels<'a> {
    pub(super) shared: &'a SharedPanels,
    pub(super) own: &'a mut OwnPanels,
}

impl<'a> Task<'a> {
    /// The task of all rows.
    pub(super) fn new(
        inputs: Inputs<'a>,
        factors: Factors<'a>,
        destination: Destination<'a>,
    ) -> Self {
        let key = Key::of(&factors.product, inputs.len());
        Self { inputs, factors, key, rows: 0..factors.rows(), destination }
    }

    pub(super) fn inputs(&self) -> &Inputs<'a> {
        &self.inputs
    }

    pub(super) fn cost(&self) -> usize {
        self.factors.cost(self.inputs.len(), self.rows.clone())
    }

    /// The first rows that cost about so much, and the others if there are any.
    pub(super) fn split(self, cost: usize) -> (Self, Option<Self>) {
        let multiple = self.key.plan.row_multiple;
        let end_of = |units: usize| self.rows.start + units * multiple;
        let cost_of = |units| {
            self.factors.cost(self.inputs.len(), self.rows.start..end_of(units).min(self.rows.end))
        };
        // Rows need not cost the same, since those of a sparse layer differ.
        let [mut too_few, mut enough] = [0, self.rows.len().div_ceil(multiple)];
        while enough - too_few > 1 {
            let middle = too_few.midpoint(enough);
            *if cost_of(middle) >= cost { &mut enough } else { &mut too_few } = middle;
        }
        let fewer_are_nearer = too_few > 0 && cost_of(too_few).midpoint(cost_of(enough)) > cost;
        let end = end_of(if fewer_are_nearer { too_few } else { enough });
        if end >= self.rows.end {
            return (self, None);
        }
        let Self { inputs, factors, key, rows, destination } = self;
        let (first, rest) = destination.split_at_row(end - rows.start);
        (
            Self {
                inputs: inputs.clone(),
                factors,
                key,
                rows: rows.start..end,
                destination: first,
            },
            Some(Self { inputs, factors, key, rows: end..rows.end, destination: rest }),
        )
    }

    pub(super) fn run(self, panels: &mut Panels<'_>) {
        let Self { inputs, factors: Factors { product, gate }, key, rows, mut destination } = self;
        let Some(gate) = gate else {
            return panels.multiply(&product, key, &inputs, rows, None, destination);
        };
        let batch = inputs.len();
        let gate_key = Key::of(&gate, batch);
        let most_rows =
            (GATES / batch).max(1).next_multiple_of(key.plan.row_multiple).min(rows.len());
        with_scratch(batch * most_rows, |gates| {
            for rows in parts(rows, most_rows) {
                let shape = [batch, rows.len()];
                let for_gates =
                    Destination::new(RowsMut::fitting(gates, shape, most_rows), Writing::Over);
                panels.multiply(&gate, gate_key, &inputs, rows.clone(), None, for_gates);
                let own;
                (own, destination) = destination.split_at_row(rows.len());
                let gates = Rows::fitting(gates, shape, most_rows);
                panels.multiply(&product, key, &inputs, rows, Some(gates), own);
            }
        });
    }
}

impl Panels<'_> {
    fn multiply(
        &mut self,
        product: &Product<'_>,
        key: Key,
        inputs: &Inputs<'_>,
        rows: Range<usize>,
        gates: Option<Rows<'_>>,
        destination: Destination<'_>,
    ) {
        let multiply = |plan: &Plan, panels: &[InputPanel]| {
            let mut epilogue =
                Epilogue { product, plan, inputs, first_row: rows.start, gates, destination };
            product
                .weights
                .family()
                .multiply(plan, panels, rows, &mut |tile| epilogue.finish(tile));
        };
        if let Some(shared) = self.shared.get(key, product, inputs) {
            multiply(&key.plan, &shared[..key.plan.panels()]);
        } else {
            let (plan, own) = self.own.get(key, product, inputs);
            multiply(&plan, own);
        }
    }
}
