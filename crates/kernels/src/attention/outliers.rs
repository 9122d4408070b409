//! The few numbers of a head that are far above the rest, which a cache of bytes keeps in f32.
//!
//! The keys of some models, such as Qwen2, have biases of hundreds in a few channels. Rounded with its
//! head, such a number would set the step and wipe the others out. So it goes into a *line* of its page,
//! which has that channel for all the page's tokens, and a zero takes its place among the bytes.

use std::ops::Range;

use packmat_simd::Simd;

use super::cache::PAGE_TOKENS;
use crate::slices::{largest_magnitude_or_nan, prefetch_items};

/// Up to one channel in this many, the lines take no more memory than the bytes do.
const CHANNELS_PER_LINE: usize = size_of::<f32>();
/// A head has outliers if only so few of its numbers are above this share of its largest. Of numbers
/// that are spread like a bell curve, two thirds are.
const LOUD: f32 = 1.0 / 8.0;
/// A number below this share of the largest would keep one bit at most. If a quarter of a head would
/// drown so, its outliers get lines however many they are.
const DROWNED: f32 = 1.0 / 64.0;
/// Those above this share of the largest are then set aside, and the rest is looked at again.
const SET_ASIDE: f32 = 1.0 / 2.0;

/// The lines of one side of a page, in the order in which they were first needed.
#[derive(Clone, Default)]
pub(super) struct Outliers(Vec<Line>);

#[derive(Clone)]
struct Line {
    /// It is 0 for the tokens that have this channel among their bytes.
    numbers: [f32; PAGE_TOKENS],
    channel: usize,
    /// The place of the token that first needed it.
    first_place: usize,
}

impl Outliers {
    pub(super) const NONE: Self = Self(Vec::new());

    /// Takes the outliers of the token at `place` out of its `head`. Later tokens are forgotten.
    #[inline(always)]
    pub(super) fn take_from(&mut self, head: &mut [f32], place: usize) {
        self.0.retain(|line| line.first_place < place);
        self.0.iter_mut().for_each(|line| line.numbers[place] = 0.0);
        let cheap_lines = head.len() / CHANNELS_PER_LINE;
        let mut room = cheap_lines;
        loop {
            let largest = largest_magnitude_or_nan(head);
            let loud = head.iter().filter(|number| number.abs() > LOUD * largest).count();
            let drowns = |number: &&f32| (**number != 0.0) & (number.abs() < DROWNED * largest);
            let is_drowning = 4 * head.iter().filter(drowns).count() >= head.len();
            if loud == 0 || loud > room && !is_drowning {
                return;
            }
            let most_lines = if is_drowning { head.len() } else { cheap_lines };
            for (channel, number) in head.iter_mut().enumerate() {
                if number.abs() > SET_ASIDE * largest {
                    let Some(line) = self.line(channel, place, most_lines) else { return };
                    line.numbers[place] = std::mem::take(number);
                    room -= usize::from(!is_drowning);
                }
            }
        }
    }

    /// The channel's line, which is new if there is room for one.
    fn line(&mut self, channel: usize, place: usize, most_lines: usize) -> Option<&mut Line> {
        let position = self.0.iter().position(|line| line.channel == channel);
        if position.is_none() && self.0.len() < most_lines {
            self.0.push(Line { channel, first_place: place, numbers: [0.0; PAGE_TOKENS] });
            return self.0.last_mut();
        }
        self.0.get_mut(position?)
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each channel that has a line, with its number for each token.
    #[inline(always)]
    pub(super) fn lines(&self) -> impl Iterator<Item = (usize, &[f32; PAGE_TOKENS])> {
        self.0.iter().map(|line| (line.channel, &line.numbers))
    }

    #[inline(always)]
    pub(super) fn prefetch<S: Simd>(&self, s: S) {
        if !self.is_empty() {
            prefetch_items(s, &self.0);
        }
    }

    /// For keys: adds their products with `query` to its `scores`.
    #[inline(always)]
    pub(super) fn add_scores<S: Simd>(&self, s: S, query: &[f32], scores: &mut [f32; PAGE_TOKENS]) {
        const WIDE: usize = 4;
        for first in (0..PAGE_TOKENS).step_by(WIDE * S::LANES) {
            let mut sums = [s.splat(0.0); WIDE];
            for v in 0..WIDE {
                sums[v] = s.load(&scores[first + v * S::LANES..]);
            }
            for Line { channel, numbers, .. } in &self.0 {
                let factor = s.splat(query[*channel]);
                for v in 0..WIDE {
                    sums[v] = s.mul_add(factor, s.load(&numbers[first + v * S::LANES..]), sums[v]);
                }
            }
            for v in 0..WIDE {
                s.store(sums[v], &mut scores[first + v * S::LANES..]);
            }
        }
    }

    /// For values: adds those of some `places`, times their `shares`, to `gathered`.
    #[inline(always)]
    pub(super) fn gather(&self, shares: &[f32], places: Range<usize>, gathered: &mut [f32]) {
        /// With so many running sums, the compiler vectorises the loop.
        const SUMS: usize = 8;
        let mut all_terms = [0.0; PAGE_TOKENS];
        for Line { channel, numbers, .. } in &self.0 {
            let factors = shares[places.clone()].iter().zip(&numbers[places.clone()]);
            for (term, (share, number)) in all_terms[places.clone()].iter_mut().zip(factors) {
                *term = share * number;
            }
            let mut sums = [0.0; SUMS];
            for terms in all_terms.as_chunks::<SUMS>().0 {
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
            gathered[*channel] += sums.iter().sum::<f32>();
        }
    }
}
