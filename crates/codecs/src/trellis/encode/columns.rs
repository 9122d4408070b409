//! Which columns are kept in 16 bits, and how the others are scaled.

use half::bf16;

use crate::Error;
use crate::feedback::{damped, median};
use crate::trellis::{BLOCK_COLS, Trellis, TrellisGeometry};

/// Larger weights could overflow in the transform.
pub const LARGEST_WEIGHT: f32 = 1e30;
/// A column is kept if it adds this many times as much to the outputs as the median one. About
/// there, its 16 bits save as much error as they would if they were spread over the row.
const KEPT_FROM: f64 = 64.0;
const MOST_KEPT: usize = 32;
/// At most one column in this many is kept, which adds half a bit to each weight.
const COLS_PER_KEPT: usize = 32;
/// The largest weight of a kept column becomes this, which is high in the range of f16.
const LARGEST_HALF: f32 = 16384.0;
/// A row has one scale, which its largest weights set. So a column is also kept if one of its weights
/// has this many times the squares of all the ordinary weights in its row.
const DOMINATES_FROM: f64 = 4.0;

/// The sizes of a matrix's columns.
pub struct Survey {
    rows: usize,
    /// The sum of each column's squares, once each row has a mean square of 1.
    relative_squares: Vec<f64>,
    largest: Vec<f32>,
    /// The sum of all squares.
    squares: f64,
    /// The columns to keep whatever their inputs are.
    needs_keeping: Vec<bool>,
}

impl Survey {
    /// For rows of `cols` weights.
    pub fn new(cols: usize) -> Self {
        Self {
            rows: 0,
            relative_squares: vec![0.0; cols],
            largest: vec![0.0; cols],
            squares: 0.0,
            needs_keeping: vec![false; cols],
        }
    }

    /// Asks for a column to be kept in 16 bits.
    pub fn keep(&mut self, col: usize) {
        self.needs_keeping[col] = true;
    }

    /// Reads the next whole rows. It fails at a weight that the codecs cannot hold.
    pub fn add_rows(&mut self, rows: &[f32]) -> Result<(), Error> {
        let cols = self.largest.len();
        Error::check_each(rows, |weight| weight.abs() <= LARGEST_WEIGHT)
            .map_err(|error| error.offset_by(self.rows * cols))?;
        for row in rows.chunks(cols) {
            let squares: f64 = row.iter().copied().map(square).sum();
            let factor = if squares > 0.0 { cols as f64 / squares } else { 0.0 };
            for (col, &weight) in row.iter().enumerate() {
                self.relative_squares[col] += factor * square(weight);
                self.largest[col] = self.largest[col].max(weight.abs());
            }
            self.keep_dominating(row, squares);
            self.squares += squares;
            self.rows += 1;
        }
        Ok(())
    }

    /// `squares` is the sum of those of `row`.
    fn keep_dominating(&mut self, row: &[f32], squares: f64) {
        let most_ordinary = (squares / MOST_KEPT as f64).sqrt() as f32;
        let is_ordinary = |weight: &f32| weight.abs() <= most_ordinary;
        // Without an early exit, the common case is vectorised.
        if row.iter().fold(true, |all, weight| all & is_ordinary(weight)) {
            return;
        }
        let ordinary: f64 = row.iter().copied().filter(is_ordinary).map(square).sum();
        for (needs_keeping, &weight) in self.needs_keeping.iter_mut().zip(row) {
            *needs_keeping |= ordinary > 0.0 && square(weight) > DOMINATES_FROM * ordinary;
        }
    }
}

fn square(weight: f32) -> f64 {
    f64::from(weight) * f64::from(weight)
}

/// A column that is stored as f16 values times a factor.
#[derive(Clone)]
pub(super) struct Kept {
    pub(super) col: usize,
    pub(super) factor: f32,
}

/// All that is chosen for a matrix's columns. It does not depend on the width.
#[derive(Clone)]
pub struct Columns {
    kept: Vec<Kept>,
    /// Padded to whole blocks. It is 0 where the levels have nothing to hold.
    scales: Vec<bf16>,
    /// The mean square of each input, damped.
    pub(super) inputs: Vec<f64>,
    /// What the codec's relative error is a share of. It is less than `output` as far as the
    /// scales can favour the columns that matter.
    rounded_output: f64,
    output: f64,
}

impl Columns {
    /// `mean_squares` are those of the inputs, if they are known.
    pub fn new(survey: &Survey, mean_squares: Option<&[f32]>) -> Result<Self, Error> {
        let cols = survey.largest.len();
        let inputs = mean_squares.map_or(Ok(vec![1.0; cols]), damped)?;
        Error::check_length(cols, inputs.len())?;
        let mean = |sum: &f64| sum / survey.rows.max(1) as f64;
        let mut weights: Vec<f64> = survey.relative_squares.iter().map(mean).collect();
        let mut energies: Vec<f64> = inputs.iter().zip(&weights).map(|(x, w)| x * w).collect();

        let mut kept = Vec::new();
        for col in columns_to_keep(survey, &energies) {
            let factor = (survey.largest[col] / LARGEST_HALF).max(f32::MIN_POSITIVE);
            kept.push(Kept { col, factor });
            weights[col] = 0.0;
            energies[col] = 0.0;
        }
        let blocks = inputs.chunks(BLOCK_COLS).zip(weights.chunks(BLOCK_COLS)).enumerate();
        let scales = blocks.flat_map(|(block, (x, w))| block_scales(block, x, w)).collect();

        let mean_root = energies.iter().map(|energy| energy.sqrt()).sum::<f64>() / cols as f64;
        Ok(Self {
            kept,
            scales,
            inputs,
            rounded_output: survey.squares * mean_root * mean_root,
            output: survey.squares * energies.iter().sum::<f64>() / cols as f64,
        })
    }

    /// The same scales, for the feedback of rows that meet inputs of their own, as an expert's do.
    pub fn for_inputs(&self, mean_squares: &[f32]) -> Result<Self, Error> {
        Error::check_length(self.len(), mean_squares.len())?;
        Ok(Self { inputs: damped(mean_squares)?, ..self.clone() })
    }

    /// That of `rows` rows with these columns.
    pub fn geometry(&self, codec: Trellis, rows: usize) -> TrellisGeometry {
        TrellisGeometry { codec, rows, cols: self.len(), kept: self.kept.len() }
    }

    /// An estimate of the squared error that `codec` adds to the outputs for one input, in all.
    pub fn output_error(&self, codec: Trellis) -> f64 {
        codec.relative_error() * self.rounded_output
    }

    /// An estimate of the squares of those outputs, in all, without the kept columns' part.
    pub fn output(&self) -> f64 {
        self.output
    }

    /// Those that are kept in 16 bits, in order.
    pub fn kept_indices(&self) -> impl ExactSizeIterator<Item = usize> {
        self.kept.iter().map(|kept| kept.col)
    }

    /// The last two parts of the matrix's bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let scales = self.scales.iter().flat_map(|scale| scale.to_le_bytes());
        let record = |kept: &Kept| [(kept.col as u32).to_le_bytes(), kept.factor.to_le_bytes()];
        scales.chain(self.kept.iter().flat_map(record).flatten()).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.inputs.len()
    }

    pub(super) fn kept(&self) -> &[Kept] {
        &self.kept
    }

    /// What the inputs are multiplied by.
    pub(super) fn scales(&self) -> Vec<f32> {
        self.scales.iter().map(|scale| scale.to_f32()).collect()
    }

    /// What the weights are multiplied by.
    pub(super) fn reciprocals(&self) -> Vec<f32> {
        let reciprocal = |scale: f32| if scale == 0.0 { 0.0 } else { scale.recip() };
        self.scales().into_iter().map(reciprocal).collect()
    }
}

/// The columns to keep, in order. Mixed with its neighbours, such a column would drown them: some
/// inputs of real models are a thousand times the usual size.
fn columns_to_keep(survey: &Survey, energies: &[f64]) -> Vec<usize> {
    let room = MOST_KEPT.min(energies.len().div_ceil(COLS_PER_KEPT));
    // Where there is no room for all of those, as in a sparse matrix, a few would not help.
    let needed = survey.needs_keeping.iter().filter(|&&needs| needs).count();
    let is_needed = |col: usize| needed <= room && survey.needs_keeping[col];
    let least = KEPT_FROM * median(energies).unwrap_or(0.0);
    let mut cols =
        Vec::from_iter((0..energies.len()).filter(|&col| is_needed(col) || energies[col] > least));
    cols.sort_by(|&a, &b| {
        is_needed(b).cmp(&is_needed(a)).then(energies[b].total_cmp(&energies[a]))
    });
    cols.truncate(room);
    cols.sort();
    cols
}

/// The scales of one block's columns, from the mean squares of their inputs and weights.
///
/// A column with a small scale is rounded finely, at the others' expense. Without feedback,
/// `(weights / inputs)^¼` would be best. The feedback itself favours the large inputs, and with it
/// `(weights³ / inputs)^⅛` loses 5% less.
fn block_scales(block: usize, inputs: &[f64], weights: &[f64]) -> [bf16; BLOCK_COLS] {
    /// This keeps the scales and their reciprocals far from the ends of f32's range.
    const LEAST_WEIGHT: f64 = 1e-12;
    let mut scales = [0f64; BLOCK_COLS];
    let mut scaled_squares = 0.0;
    for ((scale, &input), &weight) in scales.iter_mut().zip(inputs).zip(weights) {
        if weight > 0.0 {
            let weight = weight.max(LEAST_WEIGHT);
            *scale = (weight * weight * weight / input).sqrt().sqrt().sqrt();
            scaled_squares += weight / (*scale * *scale);
        }
    }
    // All blocks share the levels, so their scaled weights must have the same size.
    let size = (scaled_squares / BLOCK_COLS as f64).sqrt();
    let signs = scrambled(block as u64);
    std::array::from_fn(|col| {
        let scale = bf16::from_f32((scales[col] * size) as f32);
        if signs >> col & 1 == 1 { -scale } else { scale }
    })
}

/// Bits without a pattern. As signs, they keep a regular row, such as a constant one, from being
/// transformed into a single spike.
fn scrambled(seed: u64) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
    (0..3).fold(seed + 1, |bits, _| {
        let product = bits.wrapping_mul(GOLDEN_RATIO);
        product ^ product >> 29
    })
}
