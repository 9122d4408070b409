//! Encoding a matrix, in pieces that the caller reads and shares among its threads.
//!
//! ```text
//! Survey     reads all rows once, for the size of each column
//! Columns    chooses from that the kept columns and the column scales
//! Feedback   comes from the statistics of the inputs, transformed as the inputs will be
//! BandEncoder    transforms a band of 64 rows, and searches for its numbers
//! ```

mod band;
mod columns;
mod diagonal;
mod moments;
mod paths;
mod scales;
mod search;

use half::{bf16, f16};
use packmat_simd::Target;

pub use self::columns::{Columns, LARGEST_WEIGHT, Survey};
use super::{BUNDLE_ROWS, LINE_BYTES, Line, SEQUENCES, Trellis, TrellisGeometry, levels};
use crate::feedback::{Feedback, SIDE};

/// Encodes the rows of one matrix. The bytes are the same on every target.
pub struct BandEncoder<'a> {
    /// The width.
    pub codec: Trellis,
    /// What was chosen for the matrix's columns.
    pub columns: &'a Columns,
    /// Without it, the encoder minimises the error of the scaled weights themselves.
    pub feedback: Option<&'a Feedback>,
}

/// Some whole bundles' share of the first two parts of a matrix's bytes.
pub struct EncodedBand {
    /// The lines.
    pub numbers: Vec<u8>,
    /// The row scales and the kept weights.
    pub row_data: Vec<u8>,
}

impl EncodedBand {
    /// Multiplies a `row` by `factor`, as nearly as bf16 allows. Its `kept` columns stay as they are.
    pub fn rescale(&mut self, row: usize, kept: usize, factor: f32) {
        let place = row / BUNDLE_ROWS * (1 + kept) * BUNDLE_ROWS + row % BUNDLE_ROWS;
        let scale = &mut self.row_data.as_chunks_mut().0[place];
        *scale = bf16::from_f32(bf16::from_le_bytes(*scale).to_f32() * factor).to_le_bytes();
    }

    /// Makes its `row` the row `place` of a matrix whose `bytes` have that `geometry`.
    pub fn copy_row(&self, row: usize, geometry: TrellisGeometry, place: usize, bytes: &mut [u8]) {
        let (numbers, row_data) = bytes.split_at_mut(geometry.part_bytes()[0]);
        // In both parts, a bundle is some lines in which each of its rows has a few bytes.
        let copy = |from: &[u8], to: &mut [u8], lines: usize, len: usize| {
            let start = |row: usize, line: usize| {
                ((row / BUNDLE_ROWS * lines + line) * BUNDLE_ROWS + row % BUNDLE_ROWS) * len
            };
            for line in 0..lines {
                to[start(place, line)..][..len].copy_from_slice(&from[start(row, line)..][..len]);
            }
        };
        copy(&self.numbers, numbers, geometry.bundle_lines(), SEQUENCES);
        copy(&self.row_data, row_data, 1 + geometry.kept, size_of::<f16>());
    }
}

impl BandEncoder<'_> {
    /// The rows that are encoded side by side.
    pub const BAND_ROWS: usize = SIDE;

    /// Encodes from 1 to [`BAND_ROWS`](Self::BAND_ROWS) rows, which are those that the survey has
    /// read or lie near them.
    pub fn encode(&self, target: Target, rows: &[f32]) -> EncodedBand {
        let Self { codec, columns, feedback } = *self;
        let geometry = columns.geometry(codec, rows.len() / columns.len());
        let weights = band::transformed(target, rows, columns.len(), &columns.reciprocals());
        let (scales, chosen) =
            scales::search(target, levels::of(codec.bits()), feedback, &weights, geometry.rows);

        let mut numbers = vec![[0; LINE_BYTES]; geometry.bundles() * geometry.bundle_lines()];
        for (bundle, lines) in numbers.chunks_mut(geometry.bundle_lines()).enumerate() {
            write_numbers(geometry, &chosen, bundle * BUNDLE_ROWS, lines);
        }
        let mut row_data = Vec::new();
        for (rows, scales) in
            rows.chunks(BUNDLE_ROWS * columns.len()).zip(scales.chunks(BUNDLE_ROWS))
        {
            row_data.extend(scales.iter().flat_map(|scale| scale.to_le_bytes()));
            for kept in columns.kept() {
                let weight = |row| rows.get(row * columns.len() + kept.col).unwrap_or(&0.0);
                let largest = f16::MAX.to_f32_const();
                let held = |row| (weight(row) / kept.factor).clamp(-largest, largest);
                let half = |row| f16::from_f32_const(held(row)).to_le_bytes();
                row_data.extend((0..BUNDLE_ROWS).flat_map(half));
            }
        }
        EncodedBand { numbers: numbers.into_flattened(), row_data }
    }
}

/// Writes the numbers of one bundle. `chosen` has the levels of the band's rows for each column.
fn write_numbers(
    geometry: TrellisGeometry,
    chosen: &[[u8; SIDE]],
    first_row: usize,
    lines: &mut [Line],
) {
    let bits = geometry.codec.bits();
    let levels = levels::of(bits);
    let mut number_of_level = [0; 256];
    for (index, level) in levels.table::<64>().into_iter().enumerate() {
        number_of_level[usize::from(level)] = (index % levels.numbers()) as u16;
    }
    for (sequence, columns) in chosen.chunks(geometry.steps()).enumerate() {
        for row in 0..BUNDLE_ROWS.min(geometry.rows - first_row) {
            let mut pending = 0u16;
            for (step, column) in columns.iter().enumerate() {
                pending = pending << bits | number_of_level[usize::from(column[first_row + row])];
                let end = (step + 1) * bits;
                if end % 8 < bits {
                    lines[end / 8 - 1][SEQUENCES * row + sequence] = (pending >> (end % 8)) as u8;
                }
            }
        }
    }
}
