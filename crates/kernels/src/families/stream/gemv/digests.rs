//! Digesting the headers of frames a little ahead of their turn.

use std::ops::Range;

use packmat_codecs::vector::{Decoder, Digest, Frame};
use packmat_simd::Simd;

use super::schedule::Streams;

/// The most frames that are asked for at a time.
pub(super) const SPAN: usize = 8;
/// Further frames, so that the next row need not wait for its first. All of them together are
/// fewer than are prefetched.
const AHEAD: usize = 3;

/// The digest of frame `i` of all streams is item `i % len`.
pub(super) type Ring = [Digest; (SPAN + AHEAD).next_power_of_two()];

pub(super) struct Digests<'a> {
    ring: &'a mut Ring,
    /// The frames that are in the ring, counted from the start of the streams.
    ready: Range<usize>,
    ahead: usize,
}

impl<'a> Digests<'a> {
    /// Looking ahead pays only if each row starts where the one before it ends.
    #[inline(always)]
    pub(super) fn new(ring: &'a mut Ring, rows_adjoin: bool) -> Self {
        Self { ring, ready: 0..0, ahead: if rows_adjoin { AHEAD } else { 0 } }
    }

    /// Makes sure of at most [`SPAN`] frames.
    #[inline(always)]
    pub(super) fn prepare<S: Simd, D: Decoder>(
        &mut self,
        s: S,
        streams: &Streams<'_>,
        frame: Frame,
        wanted: Range<usize>,
    ) {
        if wanted.start < self.ready.start || wanted.start > self.ready.end {
            self.ready.end = wanted.start;
        }
        self.ready.start = wanted.start;
        let end = (wanted.end + self.ahead).min(streams.len() / frame.bytes);
        for index in self.ready.end..end {
            let len = self.ring.len();
            D::digest(s, streams.at(index * frame.bytes, frame.bytes), &mut self.ring[index % len]);
        }
        self.ready.end = self.ready.end.max(end);
    }

    #[inline(always)]
    pub(super) fn get(&self, frame: usize) -> &Digest {
        &self.ring[frame % self.ring.len()]
    }
}
