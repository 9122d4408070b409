//! The copy loops. Each works on slices that end with its last pixel, so none can stray.

use packmat_simd::{Kernel, MAX_LANES, Simd};

use crate::piece::{Loop, MAX_PITCH, Piece, Plane};

/// XORed into every element: all zero, or the sign bits. That is free beside the memory traffic.
pub(crate) type Mask = [u8; 64];

const PREFETCH_BYTES: usize = 512;

pub(crate) struct CopyPieces<'a> {
    pub(crate) pieces: &'a [Piece],
    pub(crate) mask: Mask,
    pub(crate) from: &'a [u8],
    pub(crate) to: &'a mut [u8],
}

impl Kernel for CopyPieces<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { pieces, mask, from, to } = self;
        for piece in pieces {
            for index in 0..piece.plane_count() {
                let copier = Copier { s, plane: piece.plane(index), mask: &mask, from, to };
                // The widest move that fits into a pixel.
                match copier.plane.run {
                    1 => copier.copy::<1, 2>(),
                    2..4 => copier.copy::<2, 4>(),
                    4..8 => copier.copy::<4, 8>(),
                    8..16 => copier.copy::<8, 16>(),
                    16..32 => copier.copy::<16, 32>(),
                    32..64 => copier.copy::<32, 64>(),
                    _ => copier.long_pixels(),
                }
            }
        }
    }
}

struct Copier<'a, S> {
    s: S,
    plane: Plane,
    mask: &'a Mask,
    from: &'a [u8],
    to: &'a mut [u8],
}

/// Moves the first `N` bytes.
#[inline(always)]
fn move_bytes<S: Simd, const N: usize>(s: S, mask: &Mask, from: &[u8], to: &mut [u8]) {
    let from = &from[..N];
    let to = &mut to[..N];
    let width = 4 * S::LANES;
    if N >= width {
        for at in (0..N).step_by(width) {
            s.store_int(s.xor(s.load_int(&from[at..]), s.load_int(&mask[at..])), &mut to[at..]);
        }
    } else {
        let mut bytes = [0; N];
        for i in 0..N {
            bytes[i] = from[i] ^ mask[i];
        }
        to.copy_from_slice(&bytes);
    }
}

/// Moves a pixel of `N` to `2 * N` bytes, from both ends.
#[inline(always)]
fn move_pixel<S: Simd, const N: usize>(s: S, mask: &Mask, from: &[u8], to: &mut [u8]) {
    let rest = from.len() - N;
    move_bytes::<S, N>(s, mask, from, to);
    if rest > 0 {
        move_bytes::<S, N>(s, mask, &from[rest..], &mut to[rest..]);
    }
}

impl<S: Simd> Copier<'_, S> {
    #[inline(always)]
    fn copy<const N: usize, const WIDER: usize>(self) {
        let s = self.s;
        let mask = self.mask;
        let Plane { run, pixels, method, .. } = self.plane;
        match method {
            Loop::EveryNthByte if N == 1 && pixels.from == 2 => self.every_nth_byte::<2>(),
            Loop::EveryNthByte if N == 1 && pixels.from == 3 => self.every_nth_byte::<3>(),
            Loop::EveryNthByte if N == 1 && pixels.count >= 4 * S::LANES => self.one_of_four(),
            Loop::EveryNthByte if N == 1 => self.every_nth_byte::<4>(),
            Loop::ThreeOfFour if N == 2 && pixels.count >= S::LANES && self.has_room(1) => {
                self.three_of_four()
            }
            Loop::Transpose if N <= 8 => self.transpose::<N>(),
            Loop::Overlapping | Loop::ThreeOfFour => self.each_row(
                0,
                #[inline(always)]
                |mut from, mut to| {
                    // Four at a time share their bounds checks, once the compiler sees that both steps are small.
                    let pitch = pixels.from as usize % MAX_PITCH;
                    let run = run % WIDER;
                    while to.len() >= 3 * run + WIDER && from.len() >= 4 * pitch + WIDER {
                        for i in 0..4 {
                            move_bytes::<S, WIDER>(s, mask, &from[i * pitch..], &mut to[i * run..]);
                        }
                        (from, to) = (&from[4 * pitch..], &mut to[4 * run..]);
                    }
                    while to.len() >= WIDER && from.len() >= WIDER.max(pitch) {
                        move_bytes::<S, WIDER>(s, mask, from, to);
                        (from, to) = (&from[pitch..], &mut to[run..]);
                    }
                    move_pixel::<S, N>(s, mask, from, to);
                },
            ),
            _ => self.each_pixel(
                #[inline(always)]
                |from, to| move_pixel::<S, N>(s, mask, from, to),
            ),
        }
    }

    /// Whether the source goes on for `bytes` after the last pixel of every row.
    #[inline(always)]
    fn has_room(&self, bytes: usize) -> bool {
        let Plane { from, run, pixels, rows, .. } = self.plane;
        let furthest = rows.advance((from, 0), rows.count - 1).0.max(from);
        furthest + (pixels.count - 1) * pixels.from as usize + run + bytes <= self.from.len()
    }

    /// For rows that are packed in the destination. The source has `extra` more bytes.
    #[inline(always)]
    fn each_row(self, extra: usize, copy: impl Fn(&[u8], &mut [u8])) {
        let Plane { from, to, run, pixels, rows, .. } = self.plane;
        let source_len = (pixels.count - 1) * pixels.from as usize + run + extra;
        let len = pixels.count * run;
        for row in 0..rows.count {
            let (from, to) = rows.advance((from, to), row);
            copy(&self.from[from..][..source_len], &mut self.to[to..][..len]);
        }
    }

    #[inline(always)]
    fn each_pixel(self, copy: impl Fn(&[u8], &mut [u8])) {
        let Plane { from, to, run, pixels, rows, .. } = self.plane;
        for row in 0..rows.count {
            let row = rows.advance((from, to), row);
            for pixel in 0..pixels.count {
                let (from, to) = pixels.advance(row, pixel);
                copy(&self.from[from..][..run], &mut self.to[to..][..run]);
            }
        }
    }

    #[inline(always)]
    fn long_pixels(self) {
        let s = self.s;
        let mask = self.mask;
        self.each_pixel(
            #[inline(always)]
            |from, to| {
                for (from, to) in from.chunks_exact(64).zip(to.chunks_exact_mut(64)) {
                    move_bytes::<S, 64>(s, mask, from, to);
                }
                let len = from.len();
                match len % 64 {
                    0 => {}
                    1..=32 => move_bytes::<S, 32>(s, mask, &from[len - 32..], &mut to[len - 32..]),
                    _ => move_bytes::<S, 64>(s, mask, &from[len - 64..], &mut to[len - 64..]),
                }
            },
        );
    }

    /// The compiler turns a constant stride into shuffles.
    #[inline(always)]
    fn every_nth_byte<const STRIDE: usize>(self) {
        let flip = self.mask[0];
        self.each_row(
            0,
            #[inline(always)]
            |from, to| {
                for (to, from) in to.iter_mut().zip(from.as_chunks::<STRIDE>().0) {
                    *to = from[0] ^ flip;
                }
                to[to.len() - 1] = from[from.len() - 1] ^ flip;
            },
        );
    }

    #[inline(always)]
    fn one_of_four(self) {
        let s = self.s;
        let mask = self.s.load_int(self.mask);
        let block = 4 * S::LANES;
        if !self.has_room(3) {
            return self.every_nth_byte::<4>();
        }
        self.each_row(
            3,
            #[inline(always)]
            |from, to| {
                // The last block overlaps the one before.
                for index in 0..to.len().div_ceil(block) {
                    let at = (index * block).min(to.len() - block);
                    let from = &from[4 * at..][..4 * block];
                    for line in 0..(4 * block).div_ceil(64) {
                        s.prefetch(from, PREFETCH_BYTES + 64 * line);
                    }
                    let words = [
                        s.load_int(from),
                        s.load_int(&from[block..]),
                        s.load_int(&from[2 * block..]),
                        s.load_int(&from[3 * block..]),
                    ];
                    s.store_int(s.xor(s.narrow_u32(words), mask), &mut to[at..]);
                }
            },
        );
    }

    #[inline(always)]
    fn three_of_four(self) {
        let s = self.s;
        let mask = self.s.load_int(self.mask);
        let wide = 4 * S::LANES;
        let narrow = 3 * S::LANES;
        self.each_row(
            1,
            #[inline(always)]
            |whole_from, whole_to| {
                let mut from = whole_from;
                let mut to = &mut *whole_to;
                while to.len() >= wide && from.len() >= wide {
                    s.store_int(s.drop_high_u8(s.xor(s.load_int(from), mask)), to);
                    (from, to) = (&from[wide..], &mut to[narrow..]);
                }
                // What is left is under two vectors of pixels, and these stores have no surplus.
                let left = from.len() / 4;
                let count = whole_from.len() / 4;
                for first in [count - left.max(S::LANES), count - S::LANES]
                    .into_iter()
                    .skip(usize::from(left <= S::LANES))
                {
                    let packed = s.drop_high_u8(s.xor(s.load_int(&whole_from[4 * first..]), mask));
                    whole_to[3 * first..][..narrow]
                        .copy_from_slice(&bytemuck::bytes_of(&packed)[..narrow]);
                }
            },
        );
    }

    /// Goes by squares of a cache line each way, so that every line is used up while it is loaded.
    #[inline(always)]
    fn transpose<const N: usize>(self) {
        let s = self.s;
        let Plane { from, to, pixels, rows, .. } = self.plane;
        let side = (64 / N).max(1);
        // Squares that are neighbours share pages, so take them in patches.
        let patch = 4 * side;
        for (top, left) in corners(0..rows.count, 0..pixels.count, patch) {
            for (top, left) in corners(
                top..rows.count.min(top + patch),
                left..pixels.count.min(left + patch),
                side,
            ) {
                let corner = pixels.advance(rows.advance((from, to), top), left);
                let height = side.min(rows.count - top);
                let width = side.min(pixels.count - left);
                if N == 4 && height == side && width == side {
                    for (row, pixel) in corners(0..side, 0..side, S::LANES) {
                        let corner = pixels.advance(rows.advance(corner, row), pixel);
                        let mut square = [s.splat(0.0); MAX_LANES];
                        for i in 0..S::LANES {
                            square[i] = s.as_f32(s.xor(
                                s.load_int(&self.from[pixels.advance(corner, i).0..]),
                                s.load_int(self.mask),
                            ));
                        }
                        s.transpose(&mut square);
                        for i in 0..S::LANES {
                            s.store_int(
                                s.as_int(square[i]),
                                &mut self.to[rows.advance(corner, i).1..],
                            );
                        }
                    }
                    continue;
                }
                for (row, pixel) in corners(0..height, 0..width, 1) {
                    let (from, to) = pixels.advance(rows.advance(corner, row), pixel);
                    move_bytes::<S, N>(s, self.mask, &self.from[from..], &mut self.to[to..]);
                }
            }
        }
    }
}

/// The first row and column of each square of `side` in a rectangle.
#[inline(always)]
fn corners(
    rows: std::ops::Range<usize>,
    cols: std::ops::Range<usize>,
    side: usize,
) -> impl Iterator<Item = (usize, usize)> {
    let mut row = rows.start;
    let mut col = cols.start;
    std::iter::from_fn(move || {
        let corner = (row < rows.end).then_some((row, col));
        (row, col) =
            if col + side < cols.end { (row, col + side) } else { (row + side, cols.start) };
        corner
    })
}
