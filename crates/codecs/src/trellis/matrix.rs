//! A checked view of a trellis-coded matrix, and decoding it to f32.

use std::fmt;
use std::ops::Range;

use half::{bf16, f16};
use packmat_simd::{Kernel, Simd, Target};

use super::layout::{Halves, KeptRecord};
use super::{BUNDLE_ROWS, Line, MIDDLE, Reader, SEQUENCES, TrellisGeometry, read_steps, transform};
use crate::Error;

/// The parts of a matrix's bytes. Any numbers and scales in them decode without a panic.
#[derive(Clone, Copy)]
pub struct TrellisMatrix<'a> {
    geometry: TrellisGeometry,
    lines: &'a [Line],
    row_data: &'a [Halves],
    column_scales: &'a [[u8; 2]],
    kept: &'a [KeptRecord],
}

/// What a bundle has for each of its rows, besides the numbers.
#[derive(Clone, Copy)]
pub struct RowData<'a> {
    scales: &'a Halves,
    kept: &'a [Halves],
}

impl<'a> TrellisMatrix<'a> {
    /// Views `bytes`, at any alignment. It checks their count, and the indices of the kept columns.
    pub fn new(geometry: TrellisGeometry, bytes: &'a [u8]) -> Result<Self, Error> {
        if bytes.len() != geometry.bytes() {
            let TrellisGeometry { codec, rows, cols, kept } = geometry;
            return Err(Error::TrellisSize { codec, rows, cols, kept, bytes: bytes.len() });
        }
        let [numbers, row_data, column_scales, _] = geometry.part_bytes();
        let (numbers, rest) = bytes.split_at(numbers);
        let (row_data, rest) = rest.split_at(row_data);
        let (column_scales, kept) = rest.split_at(column_scales);
        let matrix = Self {
            geometry,
            lines: numbers.as_chunks().0,
            row_data: row_data.as_chunks().0,
            column_scales: column_scales.as_chunks().0,
            kept: kept.as_chunks().0.as_chunks().0,
        };
        let indices = matrix.kept_columns().map(|(col, _)| col);
        if !indices.chain([geometry.cols]).is_sorted_by(|a, b| a < b) {
            return Err(Error::KeptColumns {});
        }
        Ok(matrix)
    }

    /// Its sizes.
    #[inline(always)]
    pub fn geometry(&self) -> TrellisGeometry {
        self.geometry
    }

    /// The numbers of a bundle.
    #[inline(always)]
    pub fn lines(&self, bundle: usize) -> &'a [Line] {
        let len = self.geometry.bundle_lines();
        &self.lines[bundle * len..][..len]
    }

    /// The rest of a bundle.
    #[inline(always)]
    pub fn row_data(&self, bundle: usize) -> RowData<'a> {
        let halves = &self.row_data[bundle * (1 + self.kept.len())..];
        RowData { scales: &halves[0], kept: &halves[1..][..self.kept.len()] }
    }

    /// Asks for what a product reads first, all at once: the columns' scales, and the first lines.
    #[inline(always)]
    pub fn prefetch_for_product<S: Simd>(&self, s: S) {
        const FIRST_BYTES: usize = 2048;
        for offset in
            (0..size_of_val(self.column_scales).min(FIRST_BYTES)).step_by(size_of::<Line>())
        {
            s.prefetch(self.column_scales.as_flattened(), offset);
        }
        for offset in (0..FIRST_BYTES).step_by(size_of::<Line>()) {
            s.prefetch_far(self.lines.as_flattened(), offset);
        }
    }

    /// Scales and transforms one input, so that it can be multiplied with the levels. `out` has
    /// room for the padded columns.
    #[inline(always)]
    pub fn transform_input<S: Simd>(&self, s: S, input: &[f32], out: &mut [f32]) {
        transform::forward(
            s,
            input,
            #[inline(always)]
            |col| self.column_scales(s, col),
            out,
        );
    }

    #[inline(always)]
    fn column_scales<S: Simd>(&self, s: S, first: usize) -> S::F32 {
        load_bf16(s, self.column_scales[first..][..S::LANES].as_flattened())
    }

    /// The index of each kept column, and what its f16 weights are multiplied by.
    pub fn kept_columns(&self) -> impl Iterator<Item = (usize, f32)> + use<'a> {
        let parse = |&[col, factor]: &KeptRecord| {
            (u32::from_le_bytes(col) as usize, f32::from_le_bytes(factor))
        };
        self.kept.iter().map(parse)
    }

    /// Fills `out` with the weights from index `start` of the row-major order on. They are the
    /// same on every target.
    pub fn decode(&self, target: Target, start: usize, out: &mut [f32]) -> Result<(), Error> {
        let TrellisGeometry { rows, cols, .. } = self.geometry;
        let range = start..start.saturating_add(out.len());
        if range.end > rows.saturating_mul(cols) {
            return Err(Error::Range { range, len: rows.saturating_mul(cols) });
        }
        if !out.is_empty() {
            target.run(Decode { matrix: self, range, out });
        }
        Ok(())
    }
}

impl fmt::Debug for TrellisMatrix<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TrellisMatrix({:?})", self.geometry)
    }
}

impl RowData<'_> {
    /// The scales of the rows from `first` on.
    #[inline(always)]
    pub fn scales<S: Simd>(self, s: S, first: usize) -> S::F32 {
        load_bf16(s, &self.scales[2 * first..])
    }

    /// Adds to `sums`, which has a lane for each row, the kept weights times their columns' inputs.
    #[inline(always)]
    pub fn add_kept<S: Simd>(self, s: S, inputs: &[f32], sums: &mut [S::F32]) {
        for (weights, &input) in self.kept.iter().zip(inputs) {
            for v in 0..sums.len() {
                sums[v] =
                    s.mul_add(s.load_f16(&weights[2 * v * S::LANES..]), s.splat(input), sums[v]);
            }
        }
    }

    /// Asks for these bytes ahead of their use.
    #[inline(always)]
    pub fn prefetch<S: Simd>(self, s: S) {
        for offset in (0..size_of_val(self.kept) + size_of::<Halves>()).step_by(size_of::<Line>()) {
            s.prefetch(self.scales, offset);
        }
    }
}

#[inline(always)]
fn load_bf16<S: Simd>(s: S, from: &[u8]) -> S::F32 {
    s.as_f32(s.shl_u32(s.load_u16_as_u32(from), 16))
}

struct Decode<'a> {
    matrix: &'a TrellisMatrix<'a>,
    range: Range<usize>,
    out: &'a mut [f32],
}

impl Kernel for Decode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { matrix, range, out } = self;
        let geometry @ TrellisGeometry { codec, cols, .. } = matrix.geometry;
        let mut levels = vec![[s.splat_u8(0)]; geometry.steps()];
        let mut weights = vec![0.0; geometry.padded_cols()];
        let first_row = range.start / cols;
        for row in first_row..range.end.div_ceil(cols) {
            let bundle = row / BUNDLE_ROWS;
            if row == first_row || row % S::LANES == 0 {
                let vector = row / S::LANES;
                read_steps(
                    s,
                    codec,
                    &mut Reader::new(s),
                    matrix.lines(bundle),
                    vector,
                    &mut levels,
                );
            }
            levels_of_row(levels.as_flattened(), row % S::LANES, &mut weights);
            transform::backward(
                s,
                &mut weights,
                #[inline(always)]
                |col| matrix.column_scales(s, col),
            );
            scale_and_add_kept(matrix, row, &mut weights);

            let wanted = range.start.max(row * cols)..range.end.min((row + 1) * cols);
            out[wanted.start - range.start..][..wanted.len()]
                .copy_from_slice(&weights[wanted.start - row * cols..][..wanted.len()]);
        }
    }
}

#[inline(always)]
fn levels_of_row<V: bytemuck::Pod>(steps: &[V], lane: usize, out: &mut [f32]) {
    for (sequence, out) in out.chunks_exact_mut(steps.len()).enumerate() {
        for (levels, out) in steps.iter().zip(out) {
            *out = f32::from(bytemuck::bytes_of(levels)[SEQUENCES * lane + sequence]) - MIDDLE;
        }
    }
}

#[inline(always)]
fn scale_and_add_kept(matrix: &TrellisMatrix<'_>, row: usize, weights: &mut [f32]) {
    let data = matrix.row_data(row / BUNDLE_ROWS);
    let of_this_row = |halves: &Halves| halves.as_chunks().0[row % BUNDLE_ROWS];
    let scale = bf16::from_le_bytes(of_this_row(data.scales)).to_f32();
    for weight in &mut *weights {
        *weight *= scale;
    }
    for ((col, factor), halves) in matrix.kept_columns().zip(data.kept) {
        weights[col] += f16::from_le_bytes(of_this_row(halves)).to_f32_const() * factor;
    }
}
