//! One head's keys and values for 64 tokens, where they lie.

use std::ops::Range;

use packmat_simd::{Extras, Kernel, Simd};

use super::block::Block;
use super::cache::PAGE_TOKENS;
use super::lines::Lines;
use super::slab::{Corrections, Side};
use super::source::{Shape, Source};
use super::{Cache, Heads};
use crate::slices::CACHE_LINE;
use crate::upcoming::{Prefetcher, Upcoming};

#[derive(Clone, Copy)]
pub(super) struct PageIndex {
    pub(super) head: usize,
    /// The first token.
    pub(super) first: usize,
}

/// What a task reads after a page.
#[derive(Clone, Copy)]
pub(super) enum Next {
    Nothing,
    Page(PageIndex),
    /// It reads all heads, and then all heads of the tokens from `first` on. The heads lie side by side, so this
    /// page's part of all those is best fetched in one piece.
    AllHeads {
        first: usize,
    },
}

pub(super) struct Page<'a> {
    pub(super) keys: PageSide<'a>,
    /// Whether the keys have a line for each channel. Otherwise they have one for each token, as values do.
    pub(super) has_transposed_keys: bool,
    pub(super) values: PageSide<'a>,
}

#[derive(Clone, Copy)]
pub(super) struct PageSide<'a> {
    pub(super) lines: Lines<'a>,
    /// The line of each token, unless they follow each other from the first.
    pub(super) picks: Option<&'a [i32]>,
    pub(super) corrections: Option<Corrections<'a>>,
    /// What should be fetched while this is read.
    pub(super) upcoming: Option<Upcoming<'a>>,
}

impl<'a> Page<'a> {
    #[inline(always)]
    pub(super) fn new(source: &'a Source<'a>, index: PageIndex, next: Next) -> Self {
        match source {
            Source::Cache(cache) => {
                let [keys, values] = [
                    of_cache(cache, Side::Keys, index, next),
                    of_cache(cache, Side::Values, index, next),
                ];
                Self { keys, has_transposed_keys: true, values }
            }
            Source::Borrowed { keys, values, picks } => {
                let [keys, values] =
                    [of_heads(keys, *picks, index, next), of_heads(values, *picks, index, next)];
                Self { keys, has_transposed_keys: false, values }
            }
        }
    }

    /// Relieves its readers of fetching the next page.
    pub(super) fn take_upcoming(&mut self, shape: &Shape) -> UpcomingPage<'a> {
        let take = |side: &mut PageSide<'a>, len: usize| {
            let Lines { number, bytes } = side.lines;
            let (upcoming, size) = (side.upcoming.take()?, number.size_of(len));
            let misalignment = match upcoming {
                Upcoming::Next(_) | Upcoming::Dense(_) => 0,
                Upcoming::Strided(lines) => lines.as_ptr().addr() % CACHE_LINE,
            };
            Some(upcoming.during(PAGE_TOKENS, bytes.stride, 0..size + misalignment))
        };
        UpcomingPage([take(&mut self.keys, shape.key_len), take(&mut self.values, shape.value_len)])
    }
}

/// The next page, for a task that has many blocks. Asking for all of it at once would stall, so each block asks for a part.
#[derive(Clone, Copy)]
pub(super) struct UpcomingPage<'a>([Option<Prefetcher<'a>>; 2]);

/// What a block asks for before it meets a page.
pub(super) struct FetchAhead<'a> {
    pub(super) page: &'a UpcomingPage<'a>,
    /// Its part of that page's tokens.
    pub(super) places: Range<usize>,
    pub(super) next_block: Option<&'a Block>,
}

impl Kernel for FetchAhead<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for side in self.page.0.iter().flatten() {
            self.places.clone().for_each(|place| side.at(s, place));
        }
        let queries: &[u8] =
            self.next_block.map_or(&[], |block| bytemuck::cast_slice(block.rounded.lines()));
        (0..queries.len()).step_by(CACHE_LINE).for_each(|offset| s.prefetch(queries, offset));
    }
}

#[inline(always)]
fn of_cache(
    cache: &Cache,
    side: Side,
    PageIndex { head, first }: PageIndex,
    next: Next,
) -> PageSide<'_> {
    let slab = cache.slab(first);
    let upcoming = match next {
        Next::Page(next) => Some(Upcoming::Next(cache.slab(next.first).bytes(next.head, side))),
        Next::Nothing | Next::AllHeads { .. } => None,
    };
    PageSide {
        lines: slab.lines(head, side),
        picks: None,
        corrections: slab.corrections(head, side),
        upcoming,
    }
}

#[inline(always)]
fn of_heads<'a>(
    heads: &Heads<'a>,
    picks: Option<&'a [i32]>,
    PageIndex { head, first }: PageIndex,
    next: Next,
) -> PageSide<'a> {
    let upcoming = match next {
        Next::Nothing => None,
        Next::Page(next) => start_of(picks, next.first)
            .map(|start| Upcoming::Strided(heads.lines(next.head, start).bytes.values)),
        Next::AllHeads { first } => start_of(picks, first).map(|start| {
            let all = heads.bytes_of(start..start + PAGE_TOKENS);
            let len = all.len() / heads.shape()[1];
            Upcoming::Dense(&all[head * len..][..len])
        }),
    };
    let start = start_of(picks, first);
    let picks = picks.filter(|_| start.is_none()).map(|all| &all[first..]);
    PageSide { lines: heads.lines(head, start.unwrap_or(0)), picks, corrections: None, upcoming }
}

/// Where the page from token `first` on starts, if it lies in one piece. Picked ones mostly do, as a prompt is stored so.
#[inline(always)]
fn start_of(picks: Option<&[i32]>, first: usize) -> Option<usize> {
    let Some(picks) = picks else { return Some(first) };
    let own = picks[first..].iter().take(PAGE_TOKENS);
    let is_unbroken = own
        .zip(0..)
        .fold(true, |all, (pick, place)| all & (*pick == picks[first].saturating_add(place)));
    usize::try_from(picks[first]).ok().filter(|_| is_unbroken)
}

/// Fetches all heads of the page from token `first` on, where they lie side by side.
pub(super) struct FetchAllHeads<'a> {
    pub(super) source: &'a Source<'a>,
    pub(super) first: usize,
}

impl Kernel for FetchAllHeads<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Source::Borrowed { keys, values, picks } = self.source else { return };
        let Some(start) = start_of(*picks, self.first) else { return };
        for heads in [keys, values] {
            let bytes = heads.bytes_of(start..start + PAGE_TOKENS);
            (0..bytes.len()).step_by(CACHE_LINE).for_each(|offset| s.prefetch_far(bytes, offset));
        }
    }
}
