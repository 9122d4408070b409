//! The caller's keys or values for one page and some neighbouring heads, read a few tokens at a time.

use std::ops::Range;

use bytemuck::cast_slice;
use half::{bf16, f16};
use packmat_simd::{KernelFor, Simd, Target};

use crate::attention::cache::PAGE_TOKENS;
use crate::attention::lines::{CHUNK_LEN, Chunk, Lines, NumberType, Q8_0};
use crate::attention::page::SideIndex;
use crate::attention::slab::Side;
use crate::attention::source::Source;
use crate::slices::CACHE_LINE;

/// As many as are added up across their lanes at once.
pub(super) const TILE_TOKENS: usize = 4;
/// How far ahead of the reads memory is asked.
const BYTES_AHEAD: usize = 16 << 10;
/// The smallest page of virtual memory.
const MEMORY_PAGE: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    /// Those of the first head, from the first token that the source has.
    lines: Lines<'a>,
    head_len: usize,
    head_stride: usize,
    /// The first token of the page.
    first: usize,
    picks: Option<&'a [i32]>,
}

impl<'a> Strip<'a> {
    /// It starts with the head in `index`. A cache has none.
    pub(super) fn new(source: &Source<'a>, index: SideIndex) -> Option<Self> {
        let Source::Borrowed { keys, values, picks } = *source else { return None };
        let heads = if index.side == Side::Keys { keys } else { values };
        Some(Self {
            lines: heads.lines(index.head, 0),
            head_len: heads.shape()[2],
            head_stride: heads.head_stride(),
            first: index.first,
            picks,
        })
    }

    pub(super) fn of_one_head(lines: Lines<'a>, head_len: usize) -> Self {
        Self { lines, head_len, head_stride: 0, first: 0, picks: None }
    }

    /// Whether its heads are whole chunks, and it has a line for each of these places.
    pub(super) fn is_readable(&self, places: &Range<usize>) -> bool {
        let picks = self.picks.map_or(&[][..], |all| &all[self.first..][places.clone()]);
        self.head_len.is_multiple_of(CHUNK_LEN) && picks.iter().all(|&pick| pick >= 0)
    }

    /// How many of its `heads` lie side by side, and so can be read together.
    pub(super) fn heads_at_once(&self, heads: usize) -> usize {
        if self.head_stride == self.lines.number.size_of(self.head_len) { heads } else { 1 }
    }

    /// Without so many of its first heads.
    pub(super) fn past(mut self, heads: usize) -> Self {
        self.lines.bytes.values = &self.lines.bytes.values[heads * self.head_stride..];
        self
    }

    /// For reading so many `heads`, and then `next`.
    pub(super) fn tiles(self, heads: usize, places: Range<usize>, next: Option<Self>) -> Tiles<'a> {
        let token_bytes = heads * self.lines.number.size_of(self.head_len);
        let tokens_ahead = (BYTES_AHEAD / token_bytes).clamp(TILE_TOKENS, PAGE_TOKENS);
        let chunks = self.head_len / CHUNK_LEN;
        Tiles { strip: self, next: next.unwrap_or(self), places, tokens_ahead, heads, chunks }
    }

    /// Runs `kernel`, compiled for the strip's type.
    pub(super) fn run<K>(&self, target: Target, kernel: K)
    where
        K: KernelFor<f32, Output = ()>
            + KernelFor<f16, Output = ()>
            + KernelFor<bf16, Output = ()>
            + KernelFor<Q8_0, Output = ()>,
    {
        match self.lines.number {
            NumberType::F32 => target.run_for::<f32, _>(kernel),
            NumberType::F16 => target.run_for::<f16, _>(kernel),
            NumberType::Bf16 => target.run_for::<bf16, _>(kernel),
            NumberType::Q8_0 => target.run_for::<Q8_0, _>(kernel),
            NumberType::I8 => unreachable!("only a cache holds bytes without scales among them"),
        }
    }

    /// The bytes from the first head of a token on. There are none if the token does not exist.
    #[inline(always)]
    fn token(&self, place: usize) -> &'a [u8] {
        let token = self.first + place;
        let line = match self.picks {
            None => Some(token),
            Some(picks) => picks.get(token).and_then(|&pick| usize::try_from(pick).ok()),
        };
        let start = line.map(|line| line.saturating_mul(self.lines.bytes.stride));
        start.and_then(|start| self.lines.bytes.values.get(start..)).unwrap_or_default()
    }
}

/// A walk over some places of a strip.
pub(super) struct Tiles<'a> {
    strip: Strip<'a>,
    next: Strip<'a>,
    places: Range<usize>,
    tokens_ahead: usize,
    pub(super) heads: usize,
    /// Those of a head.
    chunks: usize,
}

impl<'a> Tiles<'a> {
    /// The first place of each tile.
    #[inline(always)]
    pub(super) fn starts(&self) -> impl Iterator<Item = usize> + use<> {
        (self.places.start / TILE_TOKENS * TILE_TOKENS..self.places.end).step_by(TILE_TOKENS)
    }

    /// A token that is not among the places is hidden, and may not exist. The nearest one that is stands in for it.
    #[inline(always)]
    pub(super) fn at<S: Simd, C: Chunk>(&self, s: S, start: usize) -> Tile<'a, C> {
        // This has the addresses of the next page's tokens translated by the time that they are asked for.
        let distant = self.strip.token(start + PAGE_TOKENS);
        let span = TILE_TOKENS.saturating_mul(self.strip.lines.bytes.stride);
        for offset in (0..span.min(BYTES_AHEAD)).step_by(MEMORY_PAGE) {
            s.prefetch_far(distant, offset);
        }

        let len = self.heads * self.chunks;
        let mut tile =
            Tile { start, chunks: self.chunks, first_chunk: 0, tokens: [&[]; _], later: [&[]; _] };
        for token in 0..TILE_TOKENS {
            let place = start + token;
            let bytes = self.strip.token(place.min(self.places.end - 1).max(self.places.start));
            tile.tokens[token] = &cast_slice(&bytes[..len * size_of::<C::Bytes>()])[..len];
            tile.later[token] = match (place + self.tokens_ahead).checked_sub(self.places.end) {
                Some(place) => self.next.token(place),
                None => self.strip.token(place + self.tokens_ahead),
            };
        }
        tile
    }
}

/// All heads of a few tokens, one of which is being read.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a, C: Chunk> {
    /// The place of the first token.
    pub(super) start: usize,
    /// Those of a head.
    pub(super) chunks: usize,
    /// That of the head that is being read.
    first_chunk: usize,
    tokens: [&'a [C::Bytes]; TILE_TOKENS],
    later: [&'a [u8]; TILE_TOKENS],
}

impl<'a, C: Chunk> Tile<'a, C> {
    #[inline(always)]
    pub(super) fn turn_to_next_head(&mut self) {
        self.first_chunk += self.chunks;
    }

    /// One chunk of a token's head. It asks for the same of a later token.
    #[inline(always)]
    pub(super) fn chunk<S: Simd>(&self, s: S, token: usize, chunk: usize) -> &'a C::Bytes {
        let index = self.first_chunk + chunk;
        let size = size_of::<C::Bytes>();
        for line in 0..size.div_ceil(CACHE_LINE) {
            s.prefetch(self.later[token], index * size + line * CACHE_LINE);
        }
        &self.tokens[token][index]
    }
}
