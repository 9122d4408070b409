//! Reads records that lie a fixed distance apart, so that each lane of a vector holds one of them.

use std::marker::PhantomData;
use std::ops::Range;

use crate::Simd;
use crate::portable::{SEGMENT, from_lanes};

/// As many records as `S` has lanes. Their bounds are checked once for all of them, so reading
/// within a [`part`](Self::part) of constant length takes no further checks.
#[derive(Clone, Copy)]
pub struct Strided<'a, S> {
    /// Record `lane` is the `len` bytes from `first + lane * stride`, and all of those are borrowed.
    first: *const u8,
    stride: usize,
    len: usize,
    bytes: PhantomData<&'a [u8]>,
    s: S,
}

impl<'a, S: Simd> Strided<'a, S> {
    /// The first records of `len` bytes in `bytes`. Like indexing, it panics if there are too few.
    #[inline(always)]
    pub fn new(s: S, bytes: &'a [u8], len: usize) -> Self {
        assert!(len <= bytes.len() / S::LANES);
        Self { first: bytes.as_ptr(), stride: len, len, bytes: PhantomData, s }
    }

    /// The same `len` bytes of each record. Like indexing, it panics if they are not all there.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        Self { first: self.first.wrapping_add(offset), len, ..self }
    }

    /// Those of the parts of `len` bytes that have these `indices`. It panics if they are not all there.
    #[inline(always)]
    pub fn parts(self, len: usize, indices: Range<usize>) -> impl Iterator<Item = Self> {
        assert!(indices.end <= self.len / len);
        indices.map(
            #[inline(always)]
            move |index| Self { first: self.first.wrapping_add(index * len), len, ..self },
        )
    }

    #[inline(always)]
    fn record(self, lane: usize) -> &'a [u8] {
        assert!(lane < S::LANES);
        // SAFETY: the record exists, and is borrowed.
        unsafe { std::slice::from_raw_parts(self.first.add(lane * self.stride), self.len) }
    }

    #[inline(always)]
    fn bytes<const N: usize>(self, lane: usize, offset: usize) -> &'a [u8; N] {
        self.record(lane)[offset..].first_chunk().expect("the record has those bytes")
    }

    /// The four u32 values from `offset` on, each in a vector of its own.
    #[inline(always)]
    pub fn words(self, offset: usize) -> [S::Int; 4] {
        let mut vectors = [self.s.splat_u32(0); 4];
        if const { 4 * S::LANES < SEGMENT } {
            for word in 0..4 {
                vectors[word] = from_lanes(
                    #[inline(always)]
                    |lane| u32::from_le_bytes(*self.bytes(lane, offset + 4 * word)),
                );
            }
            return vectors;
        }
        for lane in 0..4 {
            vectors[lane] = self.s.load_segments(
                #[inline(always)]
                |segment| self.bytes(4 * segment + lane, offset),
            );
        }
        self.s.transpose_segments(vectors)
    }

    /// The IEEE half-precision value whose bits `find` gives for each record.
    #[inline(always)]
    pub fn f16(self, find: impl Fn(&[u8]) -> i16) -> S::F32 {
        self.s.f16_by_lane(
            #[inline(always)]
            |lane| find(self.record(lane)),
        )
    }
}
