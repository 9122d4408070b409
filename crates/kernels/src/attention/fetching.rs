//! Fetching from memory what later steps need.

use std::ops::Range;

use packmat_simd::{Extras, Kernel, Simd};

use super::block::Block;
use super::cache::{Cache, PAGE_TOKENS};
use super::lines::Lines;
use super::page::{Page, PageIndex, PageSide};
use super::source::Shape;
use crate::slices::{CACHE_LINE, prefetch_items};
use crate::upcoming::{Prefetcher, Upcoming};

impl<'a> Page<'a> {
    /// Relieves its readers of fetching the next page.
    pub(super) fn take_upcoming(&mut self, shape: &Shape) -> UpcomingPage<'a> {
        let take = |side: &mut PageSide<'a>, len: usize| {
            let Lines { number, bytes } = side.lines;
            let (upcoming, size) = (side.upcoming.take()?, number.size_of(len));
            let misalignment = match upcoming {
                Upcoming::Next(_) => 0,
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
        if let Some(block) = self.next_block {
            prefetch_items(s, block.rounded.lines());
        }
    }
}

/// Asks for the headers of the coming slabs and of their outliers. Waiting for those would take a sixth of one query's time.
pub(super) struct FetchDescriptions<'a> {
    pub(super) cache: &'a Cache,
    pub(super) next: PageIndex,
    /// How many the next step has.
    pub(super) heads: usize,
}

impl Kernel for FetchDescriptions<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { cache, next: PageIndex { head, first }, heads } = self;
        cache.slab(first).prefetch_outliers(s, head..head + heads);
        cache.prefetch_slab(s, first + PAGE_TOKENS);
    }
}
