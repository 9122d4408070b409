//! Choosing the route and the arithmetic for a batch.
//!
//! A precision permits an arithmetic, and never demands it. The choice goes by a model of the
//! time that each way takes, and the more exact arithmetics are always among the candidates. So no
//! precision is slower than a more exact one, unless its operands turn out not to suit it.

use super::gemv::PASS;
use super::times::{Circumstances, OUTLIER, Time, USUAL_OUTLIER_COLUMNS};
use crate::Precision;
use crate::families::Route;

impl Circumstances {
    /// The route and the arithmetic for a whole batch, in none that is coarser than `allowed`.
    pub(super) fn quickest_way(self, batch: usize, allowed: Precision) -> (Route, Precision) {
        let (precision, time) = self.by_gemm(batch, allowed);
        match self.by_gemv(batch, allowed) {
            Some((precision, by_gemv)) if by_gemv <= time => (Route::Gemv, precision),
            _ => (Route::Gemm, precision),
        }
    }

    /// The whole batch, or only its whole vectors of inputs. A GEMM pays for whole vectors, so a few more
    /// inputs are better off in a GEMV of their own.
    pub(super) fn first_part(self, batch: usize, allowed: Precision) -> usize {
        let rest = batch % self.lanes;
        let gemm_time = |batch| self.by_gemm(batch, allowed).1;
        let gemv_time =
            |batch| self.by_gemv(batch, allowed).map_or(Time::INFINITY, |(_, time)| time);
        if rest == 0 || rest == batch {
            return batch;
        }
        let in_two = gemm_time(batch - rest) + self.second_part_time() + gemv_time(rest);
        if in_two < gemm_time(batch).min(gemv_time(batch)) { batch - rest } else { batch }
    }

    /// With more outliers than these, a GEMV is faster in the next more exact arithmetic.
    pub(super) fn most_outliers(self, batch: usize, precision: Precision) -> usize {
        let time = |precision| self.gemv_time(batch, precision);
        let next = precision.more_exact().and_then(|allowed| quickest(allowed, time));
        let saved = next.zip(time(precision)).map_or(0.0, |((_, next), own)| next - own);
        (saved * self.blocks_in_a_row() / outlier_time(batch)) as usize
    }

    fn by_gemv(self, batch: usize, allowed: Precision) -> Option<(Precision, Time)> {
        let (precision, time) = quickest(allowed, |precision| self.gemv_time(batch, precision))?;
        let usual_outliers = if precision == Precision::Int8 {
            self.cols as f32 * USUAL_OUTLIER_COLUMNS
        } else {
            0.0
        };
        Some((precision, time + usual_outliers * outlier_time(batch) / self.blocks_in_a_row()))
    }

    fn by_gemm(self, batch: usize, allowed: Precision) -> (Precision, Time) {
        // With one lane, the compiler's own vectors make f32 the quickest.
        let allowed = if self.lanes == 1 { Precision::Exact } else { allowed };
        quickest(allowed, |precision| Some(self.gemm_time(batch, precision)))
            .expect("a GEMM takes any batch")
    }
}

fn outlier_time(batch: usize) -> Time {
    batch.div_ceil(PASS) as f32 * OUTLIER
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families::stream::times::Integers;

    const WIDE: Circumstances = Circumstances {
        lanes: 16,
        pairs_bytes: false,
        integers: Integers::BothRoutes,
        converts_tables: false,
        cols: 2304,
        most_gemv_inputs: 12,
    };

    #[test]
    fn a_way_is_permitted_and_exists() {
        for (lanes, pairs_bytes) in [(1, false), (4, false), (8, true), (16, false)] {
            for integers in [Integers::Nowhere, Integers::GemvOnly, Integers::BothRoutes] {
                for (cols, converts_tables) in [(384, true), (384, false), (4096, true)] {
                    check_ways(Circumstances {
                        lanes,
                        pairs_bytes,
                        integers,
                        converts_tables,
                        cols,
                        ..WIDE
                    });
                }
            }
        }
    }

    fn check_ways(circumstances: Circumstances) {
        for (coarseness, &allowed) in Precision::ALL.iter().enumerate() {
            for batch in 1..70 {
                assert!((1..=batch).contains(&circumstances.first_part(batch, allowed)));
                let (route, precision) = circumstances.quickest_way(batch, allowed);
                assert!(Precision::ALL[..=coarseness].contains(&precision));
                if route == Route::Gemv {
                    assert!(batch <= circumstances.most_gemv_inputs);
                    assert!(
                        circumstances.integers != Integers::Nowhere
                            || precision == Precision::Exact
                    );
                }
            }
        }
    }

    #[test]
    fn the_usual_batches_take_the_expected_way() {
        let way = |batch, circumstances: Circumstances| {
            circumstances.quickest_way(batch, Precision::Int8)
        };
        assert_eq!(way(1, WIDE), (Route::Gemv, Precision::Int8));
        assert_eq!(way(256, WIDE), (Route::Gemm, Precision::Int8));
        let floats = Circumstances { integers: Integers::Nowhere, ..WIDE };
        assert_eq!(way(4, floats), (Route::Gemv, Precision::Exact));
        let avx2_floats = Circumstances { lanes: 8, pairs_bytes: true, cols: 384, ..floats };
        assert_eq!(way(16, avx2_floats), (Route::Gemm, Precision::Exact));
        assert_eq!(way(32, avx2_floats), (Route::Gemm, Precision::Int8));
        // The fuzz targets rely on this, to reach the rounded arithmetics with small matrices.
        for precision in [Precision::Fast, Precision::Int8] {
            let narrow = Circumstances { cols: 100, ..avx2_floats };
            assert_eq!(narrow.quickest_way(96, precision), (Route::Gemm, precision));
        }
        assert_eq!(way(256, Circumstances { lanes: 1, ..WIDE }), (Route::Gemm, Precision::Exact));
        assert_eq!(WIDE.first_part(33, Precision::Exact), 32);
        assert_eq!(WIDE.first_part(47, Precision::Exact), 47);
    }
}
