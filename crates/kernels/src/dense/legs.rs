//! Choosing the route and the arithmetic for each row of a batch.
//!
//! A precision permits an arithmetic, and never demands it. The choice goes by a model of the
//! time that each way takes, and the more exact arithmetics are always among the candidates. So no
//! precision is slower than a more exact one, unless its operands turn out not to suit it.

use std::ops::Range;

use super::fused::{MAX_BATCH, PASS};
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

/// What the choice depends on, besides the batch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Circumstances {
    pub(super) lanes: usize,
    /// Whether the target takes three instructions for a multiply-add of bytes.
    pub(super) pairs_bytes: bool,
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

/// A time for one block of weights. All are fitted to measurements with AVX-512 and AVX2, in
/// nanoseconds on one CPU, and only their ratios count. To fit them anew, force each way in turn and
/// time it at every batch up to 64, on short and on long rows. `cargo xtask bench-peers` then shows
/// whether a precision is behind a more exact one anywhere. Rounding is priced a little high, because
/// it slows more than f32 does when another thread shares the core.
type Time = f32;

/// What an outlier takes in each pass of the fused route, for a whole row of weights.
const OUTLIER: Time = 1.2;
/// The share of the columns that are expected to be outliers for 8 bits. The blocked route hardly
/// feels them.
const OUTLIER_SHARE: f32 = 1.0 / 256.0;

impl Circumstances {
    fn blocks_in_a_row(self) -> f32 {
        self.cols as f32 / (4 * self.lanes) as f32
    }

    /// Whether f32 has a multiply-add of its own while integers have none, so that they gain little.
    fn favours_floats(self) -> bool {
        self.pairs_bytes && self.lanes >= 8
    }

    /// AVX2 without VNNI has times of its own, because rounding starts to pay latest there.
    fn is_plain_avx2(self) -> bool {
        self.pairs_bytes && self.lanes == 8
    }

    /// What a second leg takes to read the weights again.
    fn second_leg_time(self) -> Time {
        if self.is_plain_avx2() { 0.5 } else { 2.0 }
    }

    /// Whether the fused route has this arithmetic, and can gain by it.
    fn fuses(self, precision: Precision) -> bool {
        match precision {
            Precision::Exact => true,
            _ if self.integers == Integers::Nowhere => false,
            // With one lane, all that integers can save is turning stored bytes into floats.
            Precision::Fast => self.lanes > 1 || !self.converts_tables,
            Precision::Int8 => self.lanes > 1,
        }
    }

    /// Without outliers, if the route can take the batch in this arithmetic.
    fn fused_time(self, batch: usize, precision: Precision) -> Option<Time> {
        let decoding = match precision {
            Precision::Exact => 0.95,
            Precision::Fast if self.converts_tables => 0.7,
            Precision::Int8 if self.converts_tables => 0.4,
            Precision::Fast | Precision::Int8 => 0.3,
        };
        let multiplying = match precision {
            Precision::Exact if self.converts_tables => 0.47,
            Precision::Exact => 0.54,
            Precision::Fast if self.favours_floats() && self.converts_tables => 0.58,
            Precision::Fast if self.pairs_bytes => 0.48,
            Precision::Fast => 0.32,
            Precision::Int8 if self.pairs_bytes => 0.34,
            Precision::Int8 => 0.2,
        };
        // Starting a row and adding up its lanes have fixed costs, which short rows feel.
        let starting = match precision {
            _ if !self.converts_tables => 1.8,
            Precision::Exact => 2.5,
            Precision::Fast => 7.0,
            Precision::Int8 => 4.0,
        };
        let finishing = match precision {
            Precision::Exact => 0.4,
            Precision::Fast => 0.75,
            Precision::Int8 => 0.9,
        };
        let pass = decoding + starting / self.blocks_in_a_row();
        let input = multiplying + finishing / self.blocks_in_a_row();
        let time = batch.div_ceil(PASS) as f32 * pass + batch as f32 * input;
        (batch <= MAX_BATCH && self.fuses(precision)).then_some(time)
    }

    fn blocked_time(self, batch: usize, precision: Precision) -> Time {
        // Each row of a panel has a fixed cost too.
        let row = if self.converts_tables { 20.0 } else { 6.0 };
        let starting = if self.is_plain_avx2() { 2.0 * row } else { row } / self.blocks_in_a_row();
        let filling = match (precision, self.integers) {
            (Precision::Exact, _) => 4.6,
            (Precision::Fast, Integers::BothRoutes) => 2.5 + starting,
            (Precision::Int8, Integers::BothRoutes) => 1.3 + starting,
            (Precision::Fast, _) => 8.2 + starting,
            (Precision::Int8, _) => 7.4 + starting,
        };
        let lane = match precision {
            Precision::Exact => 0.55,
            Precision::Fast if self.favours_floats() => 0.41,
            Precision::Fast if self.pairs_bytes => 0.35,
            Precision::Fast => 0.31,
            Precision::Int8 if self.is_plain_avx2() => 0.38,
            Precision::Int8 if self.pairs_bytes => 0.31,
            Precision::Int8 => 0.18,
        };
        filling + batch.next_multiple_of(self.lanes) as f32 * lane
    }

    fn fused_leg(self, batch: Range<usize>, allowed: Precision) -> Option<(Leg, Time)> {
        let time = |precision| self.fused_time(batch.len(), precision);
        let (precision, least) = quickest(allowed, time)?;
        let next = precision.more_exact().and_then(|allowed| quickest(allowed, time));
        let saved = next.map_or(0.0, |(_, time)| time - least) * self.blocks_in_a_row();
        let outlier = batch.len().div_ceil(PASS) as f32 * OUTLIER;
        let most_outliers = (saved / outlier) as usize;
        let usual_outliers =
            if precision == Precision::Int8 { self.cols as f32 * OUTLIER_SHARE } else { 0.0 };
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
        let scalar = Circumstances { lanes: 1, ..wide };
        assert_eq!(ways(256, scalar), [(0..256, true, Precision::Exact)]);
        let routes: Vec<_> =
            plan(33, Precision::Exact, wide).map(|leg| (leg.batch, leg.route)).collect();
        assert_eq!(routes, [(0..32, Route::Blocked), (32..33, Route::Fused { most_outliers: 0 })]);
    }
}
