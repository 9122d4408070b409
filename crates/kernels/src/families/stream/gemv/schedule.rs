//! Which rows a GEMV takes together, and in what order.

use std::ops::Range;

use packmat_codecs::vector::{Frame, Geometry, four};
use packmat_simd::{Core, Target};

use crate::families::passes::passes;
use crate::families::stream::operand::Operand;

/// The most inputs that one pass over the weights serves.
pub(in crate::families::stream) const PASS: usize = 4;
/// The rows of the weights in a tile.
pub(super) const TILE_ROWS: usize = 4;
/// The bytes of weights in a run. Later passes find them still in the second-level cache.
const RUN_BYTES: usize = 128 << 10;

/// Tiles that follow each other: tile `i` has the rows `firsts[r] + i * step`. All of a tile's
/// rows start at the same place in a group. Where the matrix runs out, its first row stands in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub(super) firsts: [usize; TILE_ROWS],
    pub(super) step: usize,
    pub(super) tiles: usize,
}

impl Run {
    pub(super) fn one_row(row: usize) -> Self {
        Self { firsts: [row; TILE_ROWS], step: 1, tiles: 1 }
    }
}

/// For each row of a tile, the weights from the group in which the run starts.
#[derive(Clone, Copy)]
pub(super) struct Streams<'a> {
    rows: [&'a [u8]; TILE_ROWS],
}

impl<'a> Streams<'a> {
    #[inline(always)]
    pub(super) fn new(weights: &Operand<'a>, geometry: Geometry, run: &Run) -> Self {
        Self {
            rows: run.firsts.map(|row| &weights.bytes[geometry.group_offset(weights.start(row))..]),
        }
    }

    /// The same, starting with that of `row`.
    #[inline(always)]
    pub(super) fn starting_with(self, row: usize) -> Self {
        Self {
            rows: four(
                #[inline(always)]
                |r| self.rows[(row + r) % TILE_ROWS],
            ),
        }
    }

    /// The bytes of the shortest.
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        let [a, b, c, d] = self.rows;
        a.len().min(b.len()).min(c.len().min(d.len()))
    }

    /// `len` bytes of each.
    #[inline(always)]
    pub(super) fn at(&self, offset: usize, len: usize) -> [&'a [u8]; TILE_ROWS] {
        // Cut to one length, they need one bounds check for all, and a loop cuts them only once.
        let shortest = self.len();
        four(
            #[inline(always)]
            |r| &self.rows[r][..shortest][offset..offset + len],
        )
    }
}

pub(in crate::families::stream) struct Schedule<'a> {
    weights: Operand<'a>,
    geometry: Geometry,
    frame: Frame,
    target: Target,
    batch: usize,
}

impl<'a> Schedule<'a> {
    pub(in crate::families::stream) fn new(
        weights: Operand<'a>,
        geometry: Geometry,
        target: Target,
        batch: usize,
    ) -> Self {
        Self { weights, geometry, frame: geometry.frame(target.lanes()), target, batch }
    }

    /// After this many rows, a row starts at the same place in a run of `len`, a power of two.
    fn period(&self, len: usize) -> usize {
        len >> self.weights.stride.trailing_zeros().min(len.ilog2())
    }

    /// A block starts at a multiple of this many values.
    fn block_alignment(&self) -> usize {
        (self.frame.len / self.frame.blocks).min(self.geometry.group_len())
    }

    /// Row `r` is of class `r % classes`.
    pub(super) fn classes(&self) -> usize {
        self.period(self.block_alignment())
    }

    /// The values of its first block that lie before a row of `class`.
    pub(super) fn shift(&self, class: usize) -> usize {
        self.weights.start(class) % self.block_alignment()
    }

    /// The inputs of each pass.
    pub(super) fn passes(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        passes(self.target, self.batch, PASS)
    }

    /// A task whose rows are a multiple of this has only full tiles.
    pub(in crate::families::stream) fn row_multiple(&self) -> usize {
        (TILE_ROWS * self.period(self.geometry.group_len())).max(16)
    }

    /// Those of `rows` that are of `class`.
    pub(super) fn rows_of(
        &self,
        class: usize,
        rows: Range<usize>,
    ) -> impl Iterator<Item = usize> + use<> {
        (self.first_of(class, rows.start)..rows.end).step_by(self.classes())
    }

    fn first_of(&self, class: usize, from: usize) -> usize {
        from + (class + self.classes() - from % self.classes()) % self.classes()
    }

    /// The rows from one of a tile's to the next, so that the tiles cover `rows`.
    ///
    /// Streams that are at the same place in their pages are read up to two fifths more slowly. A matrix of
    /// 2048 or 4096 rows often has those, so the distance may grow by a few rows. The last stream then ends
    /// early, which wastes up to a 32nd of the arithmetic.
    fn distance(&self, rows: usize) -> usize {
        const PAGE_BYTES: usize = 4096;
        const ENOUGH_BYTES: usize = 512;
        const MOST_TRIES: usize = 16;
        let period = self.period(self.geometry.group_len());
        let least = rows.div_ceil(TILE_ROWS).next_multiple_of(period);
        let lacking_bytes = |&distance: &usize| {
            // Only the remainder counts, so wrapping does no harm.
            let groups =
                distance.wrapping_mul(self.weights.stride) / self.geometry.group_len() % PAGE_BYTES;
            let bytes = groups * self.geometry.group_bytes();
            let places = (1..TILE_ROWS).map(|apart| apart * bytes % PAGE_BYTES);
            let nearest =
                places.map(|place| place.min(PAGE_BYTES - place)).fold(PAGE_BYTES, usize::min);
            ENOUGH_BYTES.saturating_sub(nearest)
        };
        let tried = (least..=least + least / 32).step_by(period).take(MOST_TRIES);
        tried.min_by_key(lacking_bytes).unwrap_or(least)
    }

    /// Those of `rows` that are of `class`, in runs of tiles.
    pub(super) fn runs(
        &self,
        class: usize,
        rows: Range<usize>,
    ) -> impl Iterator<Item = Run> + use<> {
        let step = self.classes();
        let distance = self.distance(rows.len());
        let tile_bytes = TILE_ROWS * self.geometry.stream_bytes(self.weights.cols);
        let most = if self.batch <= PASS { usize::MAX } else { (RUN_BYTES / tile_bytes).max(1) };
        let mut first = self.first_of(class, rows.start);
        std::iter::from_fn(move || {
            if first >= rows.end.min(rows.start + distance) {
                return None;
            }
            let firsts = std::array::from_fn(|r| {
                Some(first + r * distance).filter(|&row| row < rows.end).unwrap_or(first)
            });
            // A run ends where its first or its last row reaches the end of its share.
            let last = firsts.into_iter().fold(first, usize::max);
            let left = (rows.start + distance - first).min(rows.end - last);
            let tiles = left.div_ceil(step).min(most);
            first += tiles * step;
            Some(Run { firsts, step, tiles })
        })
    }

    /// The bytes of the frames that cover `row`. They may go past the end of the stream.
    pub(super) fn frame_bytes(&self, row: usize) -> Range<usize> {
        let start = self.weights.start(row);
        let values = self.geometry.place_in_group(start) + self.weights.cols;
        let offset = self.geometry.group_offset(start);
        offset..offset + values.div_ceil(self.frame.len) * self.frame.bytes
    }

    /// The bytes of the groups that cover `row`, as far as the stream has them.
    pub(super) fn own_bytes(&self, row: usize) -> Range<usize> {
        let start = self.weights.start(row);
        let last = self.geometry.group_offset(start + self.weights.cols - 1);
        let end = self.weights.bytes.len().min(last + self.geometry.group_bytes());
        self.geometry.group_offset(start)..end
    }

    /// Those of `rows` whose frames lie wholly in the stream, and the rest.
    pub(super) fn split_at_cut_frame(&self, rows: Range<usize>) -> (Range<usize>, Range<usize>) {
        // One row's frames can end after the next one's, but by less than a frame.
        let len = self.weights.bytes.len();
        let near_end = rows
            .clone()
            .rev()
            .take_while(|&row| self.frame_bytes(row).end + self.frame.bytes > len);
        let cut =
            near_end.filter(|&row| self.frame_bytes(row).end > len).last().unwrap_or(rows.end);
        (rows.start..cut, cut..rows.end)
    }

    /// Whether a row's last frame can hold groups that the row has no part in.
    pub(in crate::families::stream) fn reads_other_groups(&self) -> bool {
        self.frame.groups > 1
    }

    /// How many bytes ahead the weights are asked for.
    pub(super) fn prefetch(&self) -> usize {
        if self.classes() > 1 {
            // The row that is taken next does not follow this one.
            self.geometry.stream_bytes(self.weights.stride * self.classes())
        } else if self.batch == 1
            && self.frame.bytes >= self.frame.len
            && Core::detect() == Core::Zen3Or4
        {
            // Bound by memory, where that core's own prefetcher does best: asking further ahead
            // costs Zen 4 a quarter of its speed.
            256
        } else {
            2560
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GEOMETRIES: [Geometry; 4] = [
        Geometry::whole_groups(1, 2),
        Geometry::whole_groups(32, 18),
        Geometry::header_first(4, 128, 8),
        Geometry::header_first(16, 256, 4),
    ];

    fn for_each_schedule(test: impl Fn(&Schedule<'_>)) {
        let shapes = [
            (1, 5, 5, 0),
            (7, 576, 576, 0),
            (300, 257, 257, 0),
            (90, 200, 320, 77),
            (70, 3, 3, 1),
            (1536, 1024, 1024, 0),
        ];
        for (geometry, (rows, cols, stride, origin)) in
            GEOMETRIES.into_iter().flat_map(|g| shapes.map(|shape| (g, shape)))
        {
            let bytes = &vec![0; geometry.stream_bytes(origin + (rows - 1) * stride + cols)];
            let weights = Operand { bytes, origin, rows, cols, stride, scale: 1.0 };
            for (lanes, batch) in [(1, 1), (4, 12), (8, 4), (16, 1), (16, 9)] {
                let schedule = Schedule::new(weights, geometry, Target::default(), batch);
                test(&Schedule { frame: geometry.frame(lanes), ..schedule });
            }
        }
    }

    #[test]
    fn tiles_cover_each_row_once_and_keep_in_step() {
        for_each_schedule(|schedule| {
            let rows = schedule.weights.rows / 3..schedule.weights.rows;
            let mut seen = Vec::new();
            for class in 0..schedule.classes() {
                for run in schedule.runs(class, rows.clone()) {
                    for tile in 0..run.tiles {
                        let [first, others @ ..] = run.firsts.map(|row| row + tile * run.step);
                        let place =
                            |row| schedule.geometry.place_in_group(schedule.weights.start(row));
                        assert_eq!(
                            place(first) % schedule.block_alignment(),
                            schedule.shift(class)
                        );
                        assert!(others.iter().all(|&row| place(row) == place(first)));
                        seen.push(first);
                        seen.extend(others.into_iter().filter(|&row| row != first));
                    }
                }
            }
            seen.sort_unstable();
            assert!(seen.into_iter().eq(rows));
        });
    }

    #[test]
    fn streams_lie_apart_in_their_pages() {
        let geometry = Geometry::header_first(4, 128, 8);
        let weights =
            Operand { bytes: &[], origin: 0, rows: 2048, cols: 4096, stride: 4096, scale: 1.0 };
        let schedule = Schedule::new(weights, geometry, Target::default(), 1);
        let first = schedule.runs(0, 0..2048).next().unwrap();
        let places = first.firsts.map(|row| geometry.group_offset(weights.start(row)) % 4096);
        assert_eq!(places, [0, 512, 1024, 1536]);
    }

    #[test]
    fn rows_that_are_read_in_place_have_whole_frames() {
        for_each_schedule(|schedule| {
            let len = schedule.weights.bytes.len();
            let (mut in_place, cut_short) = schedule.split_at_cut_frame(0..schedule.weights.rows);
            assert!(cut_short.start == in_place.end && cut_short.end == schedule.weights.rows);
            assert!(in_place.all(|row| schedule.frame_bytes(row).end <= len));
            assert!(cut_short.is_empty() || schedule.frame_bytes(cut_short.start).end > len);
        });
    }
}
