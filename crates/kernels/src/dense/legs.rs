//! Choosing the route and the arithmetic for each row of a batch.
//!
//! A precision permits an arithmetic, and never demands it. The choice goes by a model of the
//! time that each way takes, and the more exact arithmetics are always among the candidates. So no
//! precision is slower than a more exact one.

use std::ops::Range;

use super::fused::{MAX_BATCH, PASS};
use crate::Precision;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    Fused,
    Blocked,
}

/// Some rows of the batch, and how they are multiplied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Leg {
    pub(super) batch: Range<usize>,
    pub(super) route: Route,
    pub(super) precision: Precision,
}

/// What the choice depends on, besides the batch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Circumstances {
    pub(super) lanes: usize,
    /// Whether the target multiplies bytes faster than 16-bit integers.
    pub(super) has_byte_products: bool,
    pub(super) integers: Integers,
    /// Whether the codec has to convert a table in each group before it has integers.
    pub(super) converts_tables: bool,
    pub(super) cols: usize,
}

/// Where the codec's own integers can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Integers {
    Nowhere,
    /// The rows start at odd places in their groups, so the blocked route has to round them anew.
    FusedOnly,
    BothRoutes,
}

/// Relative times for one weight, fitted to measurements with AVX-512 and AVX2.
struct Costs {
    /// In the fused route: each pass over the weights, and each input.
    pass: f32,
    fused_input: f32,
    /// In the blocked route: filling the panels, and each lane.
    fill: f32,
    blocked_input: f32,
}

/// What a second leg costs for reading the weights again.
const SECOND_LEG: f32 = 2.0;

impl Circumstances {
    fn blocks_in_a_row(self) -> f32 {
        self.cols as f32 / (4 * self.lanes) as f32
    }

    /// Whether the fused route has a use for this arithmetic.
    fn fuses(self, precision: Precision) -> bool {
        match precision {
            Precision::Exact => true,
            // In so short a row, converting its tables takes what 16 bits would save.
            Precision::Fast if self.converts_tables && self.blocks_in_a_row() < 8.0 => false,
            Precision::Fast | Precision::Int8 => self.integers != Integers::Nowhere,
        }
    }

    fn costs(self, precision: Precision) -> Costs {
        // Each row of a panel has a fixed cost, which short rows feel.
        let per_row = if self.converts_tables { 17.0 } else { 5.0 } / self.blocks_in_a_row();
        let fill = |copying: f32| match self.integers {
            Integers::BothRoutes => copying + per_row,
            Integers::FusedOnly | Integers::Nowhere => 8.3,
        };
        match precision {
            Precision::Exact => {
                Costs { pass: 1.0, fused_input: 0.52, fill: 4.8, blocked_input: 0.59 }
            }
            Precision::Fast => {
                Costs { pass: 0.8, fused_input: 0.45, fill: fill(3.0), blocked_input: 0.34 }
            }
            Precision::Int8 => {
                let blocked_input = if self.has_byte_products { 0.2 } else { 0.48 };
                Costs { pass: 0.7, fused_input: 0.38, fill: fill(2.0), blocked_input }
            }
        }
    }

    /// The time of a leg, if it can be run.
    fn cost(self, batch: usize, route: Route, precision: Precision) -> Option<f32> {
        let costs = self.costs(precision);
        match route {
            Route::Fused => {
                let cost =
                    batch.div_ceil(PASS) as f32 * costs.pass + batch as f32 * costs.fused_input;
                (self.fuses(precision) && batch <= MAX_BATCH).then_some(cost)
            }
            Route::Blocked => {
                Some(costs.fill + batch.next_multiple_of(self.lanes) as f32 * costs.blocked_input)
            }
        }
    }

    /// The quickest leg by `route`. Of two that take the same time, it is the more exact.
    fn quickest(self, batch: Range<usize>, route: Route, allowed: Precision) -> Option<(Leg, f32)> {
        let count = Precision::ALL.iter().position(|&precision| precision == allowed)? + 1;
        let timed =
            |&precision: &Precision| Some((precision, self.cost(batch.len(), route, precision)?));
        let (precision, cost) =
            Precision::ALL[..count].iter().filter_map(timed).min_by(|a, b| a.1.total_cmp(&b.1))?;
        Some((Leg { batch, route, precision }, cost))
    }
}

/// One or two legs that cover `batch` rows, in no arithmetic coarser than `allowed`.
pub(super) fn plan(
    batch: usize,
    allowed: Precision,
    circumstances: Circumstances,
) -> impl Iterator<Item = Leg> {
    let quickest = |batch, route| circumstances.quickest(batch, route, allowed);
    let whole = |route| quickest(0..batch, route).map(|(leg, cost)| ([Some(leg), None], cost));
    // The blocked route pays for whole vectors of inputs, so a few more are better off fused.
    let split = || {
        let vectors = batch - batch % circumstances.lanes;
        let (first, first_cost) = quickest(0..vectors, Route::Blocked)?;
        let (rest, rest_cost) = quickest(vectors..batch, Route::Fused)?;
        Some(([Some(first), Some(rest)], first_cost + SECOND_LEG + rest_cost))
    };
    let candidates = [whole(Route::Fused), whole(Route::Blocked), split()];
    let best = candidates.into_iter().flatten().min_by(|a, b| a.1.total_cmp(&b.1));
    best.into_iter().flat_map(|(legs, _)| legs).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all_circumstances() -> Vec<Circumstances> {
        let mut all = Vec::new();
        for (lanes, has_byte_products) in [(1, false), (4, true), (8, false), (16, true)] {
            for integers in [Integers::Nowhere, Integers::FusedOnly, Integers::BothRoutes] {
                for (cols, converts_tables) in [(384, true), (384, false), (4096, true)] {
                    all.push(Circumstances {
                        lanes,
                        has_byte_products,
                        integers,
                        converts_tables,
                        cols,
                    });
                }
            }
        }
        all
    }

    #[test]
    fn legs_cover_the_batch_in_a_permitted_arithmetic() {
        for circumstances in all_circumstances() {
            for (coarseness, &allowed) in Precision::ALL.iter().enumerate() {
                for batch in 1..70 {
                    let mut done = 0;
                    for leg in plan(batch, allowed, circumstances) {
                        assert!(leg.batch.start == done && !leg.batch.is_empty());
                        assert!(Precision::ALL[..=coarseness].contains(&leg.precision));
                        if leg.route == Route::Fused {
                            assert!(leg.batch.len() <= MAX_BATCH);
                            assert!(
                                circumstances.integers != Integers::Nowhere
                                    || leg.precision == Precision::Exact
                            );
                        }
                        done = leg.batch.end;
                    }
                    assert_eq!(done, batch, "{circumstances:?}");
                }
            }
        }
    }

    #[test]
    fn the_usual_batches_take_the_expected_way() {
        let wide = Circumstances {
            lanes: 16,
            has_byte_products: true,
            integers: Integers::BothRoutes,
            converts_tables: false,
            cols: 2304,
        };
        let ways = |batch, circumstances| -> Vec<_> {
            plan(batch, Precision::Int8, circumstances)
                .map(|leg| (leg.batch, leg.route, leg.precision))
                .collect()
        };
        assert_eq!(ways(1, wide), [(0..1, Route::Fused, Precision::Int8)]);
        assert_eq!(ways(256, wide), [(0..256, Route::Blocked, Precision::Int8)]);
        let floats = Circumstances { integers: Integers::Nowhere, ..wide };
        assert_eq!(ways(4, floats), [(0..4, Route::Fused, Precision::Exact)]);
        let old = Circumstances { lanes: 8, has_byte_products: false, ..wide };
        assert_eq!(ways(256, old), [(0..256, Route::Blocked, Precision::Fast)]);
        let routes: Vec<_> =
            plan(33, Precision::Exact, wide).map(|leg| (leg.batch, leg.route)).collect();
        assert_eq!(routes, [(0..32, Route::Blocked), (32..33, Route::Fused)]);
    }
}
