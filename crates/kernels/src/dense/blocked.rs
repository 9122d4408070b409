//! Products for large batches, blocked for the caches.
//!
//! The vectors run along the batch. So it is the inputs that get transposed, once, while the
//! weights are only decoded, a [`Panel`] at a time, and then broadcast one by one. The inputs lie
//! in *strips* of two vectors of batch rows, and the last strip may be a single vector wide.

use std::ops::Range;

use packmat_simd::{Columns, Kernel, MAX_LANES, Simd};

use super::Job;
use super::panel::{self, DEPTH, MAX_HEIGHT, Panel};
use super::rounding::{Scale, pack_pairs, scale_by_norm};
use crate::Precision;
use crate::scratch::with_scratch;

/// One panel's depth of this many batch rows stays in a 512 KiB second-level cache.
const MAX_BATCH: usize = 256;
/// All the transposed inputs should stay in the third-level cache.
const MAX_INPUT_WORDS: usize = 2 << 20;
/// The rows of the weights whose sums are kept at a time: whole panels, and whole vectors.
const BAND: usize = 192;
/// Tasks start at a multiple of this, for the same reason.
const ROW_MULTIPLE: usize = 48;

/// How the columns are cut into panels.
#[derive(Clone, Copy)]
struct Slabs {
    cols: usize,
    /// The columns of each but the last.
    len: usize,
    /// 2 in the fast mode.
    values_per_word: usize,
    lanes: usize,
}

impl Slabs {
    fn new(job: &Job<'_>) -> Self {
        let (cols, values_per_word) =
            (job.weights.cols(), if job.precision == Precision::Fast { 2 } else { 1 });
        let len =
            cols.div_ceil(cols.div_ceil(DEPTH * values_per_word)).next_multiple_of(4 * MAX_LANES);
        Self { cols, len, values_per_word, lanes: job.target.lanes() }
    }

    #[inline(always)]
    fn count(self) -> usize {
        self.cols.div_ceil(self.len)
    }

    #[inline(always)]
    fn cols(self, slab: usize) -> Range<usize> {
        slab * self.len..self.cols.min((slab + 1) * self.len)
    }

    /// The words of a row that a panel multiplies.
    #[inline(always)]
    fn steps(self, slab: usize) -> usize {
        let cols = self.cols(slab).len();
        if self.values_per_word == 1 { cols } else { cols.next_multiple_of(2 * self.lanes) / 2 }
    }

    /// The words of a row that a slab has room for: its steps, and one for its unit.
    #[inline(always)]
    fn words(self) -> usize {
        self.len / self.values_per_word + 1
    }
}

pub(super) fn multiply(job: &Job<'_>, x: &[f32], y: &mut [f32]) {
    let (rows, cols, slabs) = (job.weights.rows(), job.weights.cols(), Slabs::new(job));
    let (batch, row_words) = (x.len() / cols, slabs.count() * slabs.words());
    let most = (MAX_INPUT_WORDS / row_words).clamp(1, MAX_BATCH);
    let part = batch.div_ceil(batch.div_ceil(most)).next_multiple_of(2 * slabs.lanes);
    for (x, y) in x.chunks(part * cols).zip(y.chunks_mut(part * rows)) {
        let width = (x.len() / cols).next_multiple_of(slabs.lanes);
        with_scratch(width * row_words, |inputs| {
            job.target.run(TransposeInputs { x, slabs, inputs });
            job.in_tasks(y, ROW_MULTIPLE, &|first, out| {
                multiply_rows(job, slabs, inputs, first, out)
            });
        });
    }
}

fn multiply_rows(
    job: &Job<'_>,
    slabs: Slabs,
    inputs: &[f32],
    first: usize,
    out: &mut Columns<'_, f32>,
) {
    let (width, height) =
        (out.rows().next_multiple_of(slabs.lanes), panel::height(job.target.registers()));
    let (fast, end) = (slabs.values_per_word == 2, first + out.width());
    with_scratch((MAX_HEIGHT + 2) * DEPTH + BAND * width, |scratch| {
        let (words, rest) = scratch.split_at_mut(MAX_HEIGHT * DEPTH);
        let (unrounded, sums) = rest.split_at_mut(2 * DEPTH);
        // Rows past the end of the matrix are multiplied too, and old subnormals would be slow.
        if out.width() < height {
            words.fill(0.0);
        }
        let unrounded = if fast { unrounded } else { &mut [] };
        let mut panel =
            Panel { words: words.as_chunks_mut().0, units: [0.0; MAX_HEIGHT], unrounded };
        for band in (first..end).step_by(BAND).map(|start| start..end.min(start + BAND)) {
            for (slab, inputs) in inputs.chunks(slabs.words() * width).enumerate() {
                for row in band.clone().step_by(height) {
                    panel.fill(job, row..band.end.min(row + height), slabs.cols(slab));
                    let next = match (row + height < band.end, slab + 1 < slabs.count()) {
                        (true, _) => Upcoming::new(job, row + height, slabs.cols(slab)),
                        (false, true) => Upcoming::new(job, band.start, slabs.cols(slab + 1)),
                        (false, false) => Upcoming::new(job, band.end, slabs.cols(0)),
                    };
                    let sums = &mut sums[(row - band.start) * width..][..height * width];
                    let work = PanelProduct {
                        panel: &panel,
                        inputs,
                        steps: slabs.steps(slab),
                        sums,
                        width,
                        first_slab: slab == 0,
                        next,
                    };
                    if fast {
                        job.target.run(Multiply::<true>(work))
                    } else {
                        job.target.run(Multiply::<false>(work))
                    }
                }
            }
            let (scale, cols) =
                (job.weights.stream().scale(), band.start - first..band.end - first);
            job.target.run(TransposeSums { sums, width, scale, cols, out });
        }
    });
}

/// Where the next panel's weights lie. They are fetched while this one is multiplied.
#[derive(Clone, Copy)]
struct Upcoming<'a> {
    bytes: &'a [u8],
    start: usize,
    /// The bytes of 256 rows, which are a whole number even where one row's are not.
    stride_256: usize,
    lines: usize,
}

impl<'a> Upcoming<'a> {
    fn new(job: &Job<'a>, row: usize, cols: Range<usize>) -> Self {
        let ((bytes, origin), codec, stride) =
            (job.weights.stream().origin(), job.weights.codec(), job.weights.stride());
        let start = codec.stream_bytes(origin + row * stride + cols.start).saturating_sub(32);
        Self {
            bytes,
            start,
            stride_256: codec.stream_bytes(256 * stride),
            lines: codec.stream_bytes(cols.len()) / 64 + 2,
        }
    }

    #[inline(always)]
    fn fetch_row<S: Simd>(self, s: S, row: usize) {
        for line in 0..self.lines {
            s.prefetch_far(self.bytes, self.start + row * self.stride_256 / 256 + 64 * line);
        }
    }
}

struct PanelProduct<'a> {
    panel: &'a Panel<'a>,
    /// One slab: a unit for each batch row, then strip after strip.
    inputs: &'a [f32],
    steps: usize,
    /// A row of `width` for each row of the panel.
    sums: &'a mut [f32],
    width: usize,
    first_slab: bool,
    next: Upcoming<'a>,
}

struct Multiply<'a, const FAST: bool>(PanelProduct<'a>);

impl<const FAST: bool> Kernel for Multiply<'_, FAST> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if const { S::REGISTERS >= 32 } {
            self.0.all_strips::<S, FAST, { panel::height(32) }>(s);
        } else {
            self.0.all_strips::<S, FAST, { panel::height(16) }>(s);
        }
    }
}

impl PanelProduct<'_> {
    #[inline(always)]
    fn all_strips<S: Simd, const FAST: bool, const R: usize>(mut self, s: S) {
        for first in (0..self.width).step_by(2 * S::LANES) {
            if first + 2 * S::LANES <= self.width {
                self.strip::<S, FAST, R, 2>(s, first);
            } else {
                self.strip::<S, FAST, R, 1>(s, first);
            }
        }
    }

    /// Multiplies the panel's `R` rows with the `V` vectors of batch rows from `first` on.
    #[inline(always)]
    fn strip<S: Simd, const FAST: bool, const R: usize, const V: usize>(
        &mut self,
        s: S,
        first: usize,
    ) {
        let (steps, weights) = (self.steps.min(DEPTH), &self.panel.words[..R]);
        let inputs = &self.inputs[self.width + first * steps.next_multiple_of(S::LANES)..];
        let mut sums = [[s.splat(0.0); V]; R];
        // The first strip pauses once for each row that it fetches.
        let pauses = if first == 0 { R } else { 1 };
        let stretch = if first == 0 { steps.div_ceil(R) } else { steps };
        for pause in 0..pauses {
            if first == 0 {
                self.next.fetch_row(s, pause);
            }
            let range = steps.min(pause * stretch)..steps.min((pause + 1) * stretch);
            let inputs = inputs[range.start * V * S::LANES..range.end * V * S::LANES]
                .chunks_exact(V * S::LANES);
            for (step, inputs) in range.zip(inputs) {
                for r in 0..R {
                    let weight = s.splat(weights[r][step]);
                    for v in 0..V {
                        let (input, sum) = (s.load(&inputs[v * S::LANES..]), sums[r][v]);
                        sums[r][v] = if FAST {
                            s.as_f32(s.dot_i16(s.as_int(input), s.as_int(weight), s.as_int(sum)))
                        } else {
                            s.mul_add(input, weight, sum)
                        };
                    }
                }
            }
        }
        for r in 0..R {
            let totals = &mut self.sums[r * self.width + first..][..V * S::LANES];
            for v in 0..V {
                let (mut sum, total) = (sums[r][v], &mut totals[v * S::LANES..]);
                if FAST {
                    let input_units = s.load(&self.inputs[first + v * S::LANES..]);
                    sum = s.mul(
                        s.mul(s.i32_to_f32(s.as_int(sum)), s.splat(self.panel.units[r])),
                        input_units,
                    );
                }
                s.store(if self.first_slab { sum } else { s.add(sum, s.load(total)) }, total);
            }
        }
    }
}

struct TransposeInputs<'a> {
    x: &'a [f32],
    slabs: Slabs,
    inputs: &'a mut [f32],
}

impl Kernel for TransposeInputs<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { x, slabs, inputs } = self;
        let (batch, fast) = (x.len() / slabs.cols, slabs.values_per_word == 2);
        let width = batch.next_multiple_of(S::LANES);
        for (slab, inputs) in inputs.chunks_mut(slabs.words() * width).enumerate() {
            let (units, strips) = inputs.split_at_mut(width);
            let (cols, steps) = (slabs.cols(slab), slabs.steps(slab).next_multiple_of(S::LANES));
            for first in (0..width).step_by(S::LANES) {
                // Where the batch runs out, its last row stands in.
                let (mut rows, mut gains) = ([x; MAX_LANES], [0.0; MAX_LANES]);
                for m in 0..S::LANES {
                    rows[m] = &x[(first + m).min(batch - 1) * slabs.cols..][cols.clone()];
                    if fast {
                        Scale { gain: gains[m], unit: units[first + m] } =
                            scale_by_norm(s, rows[m]);
                    }
                }
                let strip = first / (2 * S::LANES) * 2 * S::LANES;
                let strip_width = (width - strip).min(2 * S::LANES);
                let to = &mut strips[strip * steps + first - strip..];
                for step in (0..steps).step_by(S::LANES) {
                    let (col, len) =
                        (step * slabs.values_per_word, S::LANES * slabs.values_per_word);
                    let (mut sources, mut col, padded) = (rows, col, &mut None);
                    if col + len > cols.len() {
                        let padded = padded.insert(padded_ends(&rows[..S::LANES], col));
                        for m in 0..S::LANES {
                            sources[m] = &padded[m];
                        }
                        col = 0;
                    }
                    let mut square = [s.splat(0.0); MAX_LANES];
                    for m in 0..S::LANES {
                        square[m] = if fast {
                            pack_pairs(s, &sources[m][col..], gains[m])
                        } else {
                            s.load(&sources[m][col..])
                        };
                    }
                    s.transpose(&mut square);
                    for i in 0..S::LANES {
                        s.store(square[i], &mut to[(step + i) * strip_width..]);
                    }
                }
            }
        }
    }
}

#[inline(never)]
fn padded_ends(rows: &[&[f32]], from: usize) -> [[f32; 2 * MAX_LANES]; MAX_LANES] {
    let mut padded = [[0.0; 2 * MAX_LANES]; MAX_LANES];
    for (padded, row) in padded.iter_mut().zip(rows) {
        padded[..row.len() - from].copy_from_slice(&row[from..]);
    }
    padded
}

struct TransposeSums<'a, 'b> {
    sums: &'a [f32],
    width: usize,
    scale: f32,
    cols: Range<usize>,
    out: &'a mut Columns<'b, f32>,
}

impl Kernel for TransposeSums<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for first in (0..self.width).step_by(S::LANES) {
            for col in (0..self.cols.len()).step_by(S::LANES) {
                let mut square = [s.splat(0.0); MAX_LANES];
                for i in 0..S::LANES {
                    square[i] = s.mul(
                        s.load(&self.sums[(col + i) * self.width + first..]),
                        s.splat(self.scale),
                    );
                }
                s.transpose(&mut square);
                for m in 0..S::LANES.min(self.out.rows() - first) {
                    s.store_partial(
                        square[m],
                        &mut self.out.row(first + m)[self.cols.start + col..self.cols.end],
                    );
                }
            }
        }
    }
}
