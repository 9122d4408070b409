//! A decoder for the trellis codecs that follows docs/codecs.md word for word, in f64.

use half::{bf16, f16};
use packmat_codecs::trellis::TrellisGeometry;

const TWICE_THE_POSITIVE_LEVELS: [&[u8]; 4] = [
    &[11, 41, 69, 121],
    &[5, 17, 27, 41, 53, 69, 91, 127],
    &[1, 7, 9, 15, 19, 25, 29, 35, 41, 47, 53, 61, 71, 83, 99, 125],
    &[
        1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31, 33, 35, 37, 39, 43, 45, 49, 53,
        57, 61, 65, 71, 77, 85, 95, 113,
    ],
];

pub(crate) fn sorted_levels(bits: usize) -> Vec<f64> {
    let positive = TWICE_THE_POSITIVE_LEVELS[bits - 2].iter().map(|&twice| f64::from(twice) / 2.0);
    positive.clone().rev().map(|level| -level).chain(positive).collect()
}

/// Whether the level after these numbers is negated.
pub(crate) fn is_negated_after(numbers: &[usize]) -> bool {
    numbers.iter().rev().step_by(2).filter(|&number| number % 2 == 1).count() % 2 == 1
}

pub(crate) fn hadamard(values: &[f64]) -> Vec<f64> {
    let sign = |i: usize, j: usize| if (i & j).count_ones() % 2 == 1 { -1.0 } else { 1.0 };
    let row = |i| values.iter().enumerate().map(|(j, value)| sign(i, j) * value).sum();
    (0..values.len()).map(row).collect()
}

/// The four parts of a matrix's bytes.
pub(crate) struct Parts<'a> {
    bits: usize,
    padded_cols: usize,
    kept: usize,
    numbers: &'a [u8],
    row_data: &'a [u8],
    column_scales: &'a [u8],
    kept_columns: &'a [u8],
}

impl<'a> Parts<'a> {
    pub(crate) fn new(
        TrellisGeometry { codec, rows, cols, kept }: TrellisGeometry,
        bytes: &'a [u8],
    ) -> Self {
        let bits = codec.bits();
        let bundles = rows.div_ceil(16);
        let padded_cols = cols.div_ceil(64) * 64;
        let (numbers, rest) = bytes.split_at(bundles * (padded_cols * bits / 32) * 64);
        let (row_data, rest) = rest.split_at(bundles * (1 + kept) * 16 * 2);
        let (column_scales, kept_columns) = rest.split_at(padded_cols * 2);
        assert_eq!(kept_columns.len(), kept * 8);
        Self { bits, padded_cols, kept, numbers, row_data, column_scales, kept_columns }
    }

    /// Steps 1 and 2.
    pub(crate) fn levels(&self, row: usize) -> Vec<f64> {
        let lines = self.padded_cols * self.bits / 32;
        let bundle = &self.numbers[row / 16 * lines * 64..][..lines * 64];
        let sorted = sorted_levels(self.bits);
        let mut levels = Vec::new();
        for sequence in 0..4 {
            let bytes = bundle.chunks(64).map(|line| line[4 * (row % 16) + sequence]);
            let stream: Vec<u8> =
                bytes.flat_map(|byte| (0..8).rev().map(move |bit| byte >> bit & 1)).collect();
            let mut numbers = Vec::new();
            for bits in stream.chunks(self.bits) {
                let number = bits.iter().fold(0, |number, &bit| 2 * number + usize::from(bit));
                let sign = if is_negated_after(&numbers) { -1.0 } else { 1.0 };
                levels.push(sign * sorted[2 * number]);
                numbers.push(number);
            }
        }
        levels
    }

    /// The row's entry in the `index`th sixteen of its bundle's row data.
    fn half(&self, row: usize, index: usize) -> [u8; 2] {
        self.row_data.as_chunks().0[(row / 16 * (1 + self.kept) + index) * 16 + row % 16]
    }

    pub(crate) fn row_scale(&self, row: usize) -> f64 {
        bf16::from_le_bytes(self.half(row, 0)).to_f64()
    }

    pub(crate) fn column_scale(&self, col: usize) -> f64 {
        bf16::from_le_bytes(self.column_scales.as_chunks().0[col]).to_f64()
    }

    /// A row with its padding.
    pub(crate) fn weights(&self, row: usize) -> Vec<f64> {
        let mut values = self.levels(row);
        let sequence_len = self.padded_cols / 4;
        if self.padded_cols >= 256 {
            for place in 0..sequence_len {
                let cols = [0, 1, 2, 3].map(|sequence| sequence * sequence_len + place);
                for (col, mixed) in cols.into_iter().zip(hadamard(&cols.map(|col| values[col]))) {
                    values[col] = mixed;
                }
            }
        }
        let mut weights: Vec<f64> = values.chunks(64).flat_map(hadamard).collect();
        for (col, weight) in weights.iter_mut().enumerate() {
            *weight *= self.column_scale(col) * self.row_scale(row);
        }
        let records: &[[[u8; 4]; 2]] = self.kept_columns.as_chunks().0.as_chunks().0;
        for (index, &[col, factor]) in records.iter().enumerate() {
            let weight = f16::from_le_bytes(self.half(row, 1 + index)).to_f64();
            weights[u32::from_le_bytes(col) as usize] +=
                weight * f64::from(f32::from_le_bytes(factor));
        }
        weights
    }
}
