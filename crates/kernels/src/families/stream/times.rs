//! A model of the time that each route takes in each arithmetic.

use super::gemv::PASS;
use crate::Precision;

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
    pub(super) most_gemv_inputs: usize,
}

/// Where the codec's own integers can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Integers {
    Nowhere,
    /// The rows start at odd places in their groups, so a GEMM has to round them anew.
    GemvOnly,
    BothRoutes,
}

/// A time for one block of weights. All are fitted to measurements with AVX-512 and AVX2, in
/// nanoseconds on one CPU, and only their ratios count. To fit them anew, force each way in turn and
/// time it at every batch up to 64, on short and on long rows. `cargo xtask bench-peers` then shows
/// whether a precision is behind a more exact one anywhere. Rounding is priced a little high, because
/// it slows more than f32 does when another thread shares the core.
pub(super) type Time = f32;

/// What an outlier takes in each pass of a GEMV, for a whole row of weights.
pub(super) const OUTLIER: Time = 1.2;
/// The share of the columns that are expected to be outliers for 8 bits. A GEMM hardly
/// feels them.
pub(super) const USUAL_OUTLIER_COLUMNS: f32 = 1.0 / 256.0;

impl Circumstances {
    pub(super) fn blocks_in_a_row(self) -> f32 {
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

    /// What a second part of the batch takes to read the weights again.
    pub(super) fn second_part_time(self) -> Time {
        if self.is_plain_avx2() { 0.5 } else { 2.0 }
    }

    /// Whether a GEMV has this arithmetic, and can gain by it.
    fn has_gemv(self, precision: Precision) -> bool {
        match precision {
            Precision::Exact => true,
            _ if self.integers == Integers::Nowhere => false,
            // With one lane, all that integers can save is turning stored bytes into floats.
            Precision::Fast => self.lanes > 1 || !self.converts_tables,
            Precision::Int8 => self.lanes > 1,
        }
    }

    /// Without outliers, if the route can take the batch in this arithmetic.
    pub(super) fn gemv_time(self, batch: usize, precision: Precision) -> Option<Time> {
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
            Precision::Fast if self.is_plain_avx2() => 0.43,
            Precision::Fast if self.pairs_bytes => 0.48,
            Precision::Fast => 0.32,
            Precision::Int8 if self.is_plain_avx2() => 0.29,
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
        (batch <= self.most_gemv_inputs && self.has_gemv(precision)).then_some(time)
    }

    pub(super) fn gemm_time(self, batch: usize, precision: Precision) -> Time {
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
}
