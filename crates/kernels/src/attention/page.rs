//! One head's keys and values for 64 tokens, where they lie.

use super::cache::PAGE_TOKENS;
use super::lines::Lines;
use super::slab::{Corrections, Side};
use super::source::Source;
use crate::upcoming::Upcoming;

#[derive(Clone, Copy)]
pub(super) struct PageIndex {
    pub(super) head: usize,
    /// The first token.
    pub(super) first: usize,
}

impl PageIndex {
    pub(super) fn side(self, side: Side) -> SideIndex {
        SideIndex { side, head: self.head, first: self.first }
    }
}

#[derive(Clone, Copy)]
pub(super) struct SideIndex {
    pub(super) side: Side,
    pub(super) head: usize,
    pub(super) first: usize,
}

pub(super) struct Page<'a> {
    /// A cache's have a line for each channel, and so have widened ones. The caller's have one for each token, as values do.
    pub(super) keys: PageSide<'a>,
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

impl<'a> PageSide<'a> {
    /// `next` is what is read after it.
    #[inline(always)]
    pub(super) fn new(
        source: &'a Source<'a>,
        SideIndex { side, head, first }: SideIndex,
        next: Option<SideIndex>,
    ) -> Self {
        match source {
            Source::Cache(cache) => {
                let slab = cache.slab(first);
                let (mut corrections, mut upcoming) = (slab.corrections(head, side), None);
                if let Some(SideIndex { side, head, first }) = next {
                    let slab = cache.slab(first);
                    upcoming = Some(Upcoming::Next(slab.bytes(head, side)));
                    if let Some(corrections) = &mut corrections {
                        corrections.upcoming_outliers = slab.outliers(head, side);
                    }
                }
                Self { lines: slab.lines(head, side), picks: None, corrections, upcoming }
            }
            Source::Borrowed { keys, values, picks } => {
                let heads = |side| if side == Side::Keys { keys } else { values };
                let start = start_of(*picks, first);
                Self {
                    lines: heads(side).lines(head, start.unwrap_or(0)),
                    picks: picks.filter(|_| start.is_none()).map(|all| &all[first..]),
                    corrections: None,
                    upcoming: next.and_then(|next| {
                        let lines =
                            heads(next.side).lines(next.head, start_of(*picks, next.first)?);
                        Some(Upcoming::Strided(lines.bytes.values))
                    }),
                }
            }
        }
    }
}

impl<'a> Page<'a> {
    #[inline(always)]
    pub(super) fn new(source: &'a Source<'a>, index: PageIndex, next: Option<PageIndex>) -> Self {
        let side = |side| PageSide::new(source, index.side(side), next.map(|next| next.side(side)));
        Self { keys: side(Side::Keys), values: side(Side::Values) }
    }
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
