//! Filling each segment of a vector with chosen bytes of its quad's blocks.

use std::marker::PhantomData;

use bytemuck::Pod;
use packmat_simd::{Simd, unroll};

use crate::ggml::{BlockLayout, SPAN, Type};

/// The bytes of a segment.
pub(super) const SEGMENT: usize = 16;
/// The values that a segment serves.
pub(super) const QUAD: usize = 4 * SPAN;
/// The most loads that a segment takes, which is one for each span.
const MOST_WINDOWS: usize = 4;
/// The index for which a shuffle gives 0.
const NO_BYTE: u8 = 128;

/// Where the bytes of a segment come from: each is shuffled out of one of a few *windows* of 16 bytes.
#[derive(Clone, Copy)]
pub(super) struct Gather {
    windows: [usize; MOST_WINDOWS],
    indices: [[u8; SEGMENT]; MOST_WINDOWS],
    window_count: usize,
    /// Whether it is one window as it stands.
    is_plain_load: bool,
}

impl Gather {
    /// One that gives zeros, until it is told what to [`take`](Self::take).
    pub(super) const ZEROS: Self = Self {
        windows: [0; MOST_WINDOWS],
        indices: [[NO_BYTE; SEGMENT]; MOST_WINDOWS],
        window_count: 0,
        is_plain_load: true,
    };

    /// Has byte `to` of the segment come from `byte` of the block that holds `value`. Windows lie at
    /// multiples of 16 from the `start` of the byte's field, so that neighbouring gathers share their loads.
    pub(super) const fn take(
        &mut self,
        layout: &BlockLayout,
        value: usize,
        [start, byte]: [usize; 2],
        to: usize,
    ) {
        let mut window = byte - (byte - start) % SEGMENT;
        if window + SEGMENT > layout.block_bytes {
            window = layout.block_bytes - SEGMENT;
        }
        let index = byte - window;
        window += value / layout.block_len * layout.block_bytes;
        if self.window_count == 0 || self.windows[self.window_count - 1] != window {
            self.windows[self.window_count] = window;
            self.window_count += 1;
        }
        self.indices[self.window_count - 1][to] = index as u8;
        self.is_plain_load &= index == to && self.window_count == 1;
    }
}

/// The quads of one run, of a record in the type `T`.
#[derive(Clone, Copy)]
pub(super) struct Quads<'a, S, T> {
    pub(super) s: S,
    record: &'a [u8],
    first: usize,
    layout: PhantomData<T>,
}

impl<'a, S: Simd, T: Type> Quads<'a, S, T> {
    #[inline(always)]
    pub(super) fn new(s: S, record: &'a [u8], run: usize) -> Self {
        Self { s, record, first: run * S::LANES * SPAN / QUAD, layout: PhantomData }
    }

    /// The block that holds a lane's span.
    #[inline(always)]
    pub(super) fn block(self, lane: usize) -> &'a [u8] {
        let block = (self.first * QUAD + lane * SPAN) / T::LAYOUT.block_len;
        &self.record[block * T::LAYOUT.block_bytes..][..T::LAYOUT.block_bytes]
    }

    /// In each segment, the constant for an even quad or that for an odd one.
    #[inline(always)]
    pub(super) fn constant<C: Pod>(self, even: &C, odd: &C) -> S::Int {
        self.s.load_segments(
            #[inline(always)]
            |segment| bytemuck::must_cast_ref([even, odd][(self.first + segment) % 2]),
        )
    }

    #[inline(always)]
    pub(super) fn gather(self, even: &Gather, odd: &Gather) -> S::Int {
        let s = self.s;
        if even.is_plain_load && odd.is_plain_load {
            return self.load([even.windows[0], odd.windows[0]]);
        }
        let mut bytes = s.splat_u32(0);
        unroll!(for window in 0..MOST_WINDOWS {
            if window < even.window_count.max(odd.window_count) {
                let loaded = self.load([even.windows[window], odd.windows[window]]);
                let indices = self.constant(&even.indices[window], &odd.indices[window]);
                bytes = s.or(bytes, s.shuffle_segments(loaded, indices));
            }
        });
        bytes
    }

    /// `windows` are those of the first two quads.
    #[inline(always)]
    fn load(self, windows: [usize; 2]) -> S::Int {
        let two_quads = const { 2 * QUAD / T::LAYOUT.block_len * T::LAYOUT.block_bytes };
        self.s.load_segments(
            #[inline(always)]
            |segment| {
                let quad = self.first + segment;
                let window = &self.record[quad / 2 * two_quads + windows[quad % 2]..];
                window.first_chunk().expect("a window lies within its block")
            },
        )
    }
}
