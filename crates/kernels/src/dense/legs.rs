//! Choosing the route and the arithmetic for each row of a batch.
//!
//! A precision permits an arithmetic, and never demands it. The choice goes by a model of the
//! time that each way takes, and the more exact arithmetics are always among the candidates. So no
//! precision is slower than a more exact one, unless its operands turn out not to suit it.

use std::ops::Range;

use super::fused::PASS;
use super::times::{Circumstances, OUTLIER, Time, USUAL_OUTLIER_COLUMNS};
use crate::Precision;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// With more outliers than these, the next more exact arithmetic is faster.
    Fused {
        most_outliers: usize,
    },
    Blocked,
}

/// Some rows of the batch, and how they are multiplied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Leg {
    pub(super) batch: Range<usize>,
    pub(super) route: Route,
    pub(super) precision: Precision,
}

impl Circumstances {
    fn fused_leg(self, batch: Range<usize>, allowed: Precision) -> Option<(Leg, Time)> {
        let time = |precision| self.fused_time(batch.len(), precision);
        let (precision, least) = quickest(allowed, time)?;
        let next = precision.more_exact().and_then(|allowed| quickest(allowed, time));
        let saved = next.map_or(0.0, |(_, time)| time - least) * self.blocks_in_a_row();
        let outlier = batch.len().div_ceil(PASS) as f32 * OUTLIER;
        let most_outliers = (saved / outlier) as usize;
        let usual_outliers = if precision == Precision::Int8 {
            self.cols as f32 * USUAL_OUTLIER_COLUMNS
        } else {
            0.0
        };
        let time = least + usual_outliers * outlier / self.blocks_in_a_row();
        Some((Leg { batch, route: Route::Fused { most_outliers }, precision }, time))
    }

    fn blocked_leg(self, batch: Range<usize>, allowed: Precision) -> Option<(Leg, Time)> {
        // With one lane, the compiler's own vectors make f32 the quickest.
        let allowed = if self.lanes == 1 { Precision::Exact } else { allowed };
        let time = |precision| Some(self.blocked_time(batch.len(), precision));
        let (precision, least) = quickest(allowed, time)?;
        Some((Leg { batch, route: Route::Blocked, precision }, least))
    }
}

/// The quickest of `allowed` and the more exact precisions. A tie goes to the more exact.
fn quickest(
    allowed: Precision,
    time: impl Fn(Precision) -> Option<Time>,
) -> Option<(Precision, Time)> {
    std::iter::successors(Some(allowed), |precision| precision.more_exact())
        .filter_map(|precision| Some((precision, time(precision)?)))
        .reduce(|best, other| if other.1 <= best.1 { other } else { best })
}

/// One or two legs that cover `batch` rows, in no arithmetic coarser than `allowed`.
pub(super) fn plan(
    batch: usize,
    allowed: Precision,
    circumstances: Circumstances,
) -> impl Iterator<Item = Leg> {
    let alone = |(leg, time)| ([Some(leg), None], time);
    // The blocked route pays for whole vectors of inputs, so a few more are better off fused.
    let split = || {
        let vectors = batch - batch % circumstances.lanes;
        if vectors == 0 || vectors == batch {
            return None;
        }
        let (first, first_time) = circumstances.blocked_leg(0..vectors, allowed)?;
        let (rest, rest_time) = circumstances.fused_leg(vectors..batch, allowed)?;
        let time = first_time + circumstances.second_leg_time() + rest_time;
        Some(([Some(first), Some(rest)], time))
    };
    let candidates = [
        circumstances.fused_leg(0..batch, allowed).map(alone),
        circumstances.blocked_leg(0..batch, allowed).map(alone),
        split(),
    ];
    let best = candidates.into_iter().flatten().min_by(|a, b| a.1.total_cmp(&b.1));
    best.into_iter().flat_map(|(legs, _)| legs).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dense::fused::MAX_BATCH;
    use crate::dense::times::Integers;

    fn all_circumstances() -> Vec<Circumstances> {
        let mut all = Vec::new();
        for (lanes, pairs_bytes) in [(1, false), (4, false), (8, true), (16, false)] {
            for integers in [Integers::Nowhere, Integers::FusedOnly, Integers::BothRoutes] {
                for (cols, converts_tables) in [(384, true), (384, false), (4096, true)] {
                    all.push(Circumstances { lanes, pairs_bytes, integers, converts_tables, cols });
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
                        if leg.route != Route::Blocked {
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
            pairs_bytes: false,
            integers: Integers::BothRoutes,
            converts_tables: false,
            cols: 2304,
        };
        let ways = |batch, circumstances| -> Vec<_> {
            plan(batch, Precision::Int8, circumstances)
                .map(|leg| (leg.batch, leg.route == Route::Blocked, leg.precision))
                .collect()
        };
        assert_eq!(ways(1, wide), [(0..1, false, Precision::Int8)]);
        assert_eq!(ways(256, wide), [(0..256, true, Precision::Int8)]);
        let floats = Circumstances { integers: Integers::Nowhere, ..wide };
        assert_eq!(ways(4, floats), [(0..4, false, Precision::Exact)]);
        let avx2_floats = Circumstances { lanes: 8, pairs_bytes: true, cols: 384, ..floats };
        assert_eq!(ways(16, avx2_floats), [(0..16, true, Precision::Exact)]);
        assert_eq!(ways(32, avx2_floats), [(0..32, true, Precision::Int8)]);
        // The fuzz targets rely on this, to reach the rounded arithmetics with small matrices.
        for precision in [Precision::Fast, Precision::Int8] {
            let leg = plan(96, precision, Circumstances { cols: 100, ..avx2_floats }).next();
            assert_eq!(leg, Some(Leg { batch: 0..96, route: Route::Blocked, precision }));
        }
        let scalar = Circumstances { lanes: 1, ..wide };
        assert_eq!(ways(256, scalar), [(0..256, true, Precision::Exact)]);
        let routes: Vec<_> =
            plan(33, Precision::Exact, wide).map(|leg| (leg.batch, leg.route)).collect();
        assert_eq!(routes, [(0..32, Route::Blocked), (32..33, Route::Fused { most_outliers: 0 })]);
    }
}
