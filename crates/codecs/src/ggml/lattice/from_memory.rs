//! Looking up a grid's entries one by one, for targets whose registers cannot hold it.
//!
//! ```text
//! in vectors:  bring the bits of each index together, and those of the flags      Codes::read
//! one by one:  load the entries
//! in vectors:  apply the flags                                                    Codes::levels
//! ```
//!
//! Loading an index from a vector that has only just been stored takes long. So callers take the first step
//! for many spans before they take the others.

use std::marker::PhantomData;

use packmat_simd::{Indices, Simd, TableLen, unroll};

use super::grids::SIGNED_BIAS;
use super::{Lattice, Part, Words, lattice_of, read_flags};
use crate::ggml::conversions::move_bits;
use crate::ggml::layout::BitList;
use crate::ggml::{SPAN_WORDS, Type};
use crate::vector::four;

/// The length of the grid of `T`.
#[derive(Clone, Copy)]
struct GridOf<T>(PhantomData<T>);

impl<T: Type> TableLen for GridOf<T> {
    const LEN: usize = lattice_of::<T>().grid.entries.len() / lattice_of::<T>().grid.entry_len;
}

/// The indices and the flags of each lane's span.
#[derive(Clone, Copy)]
pub struct Codes<S: Simd, T: Type> {
    /// Only the first two serve entries of 8 values. See [`place_of`](Self::place_of).
    indices: [Indices<S, GridOf<T>>; 4],
    /// A byte for each 8 values.
    flags: S::Int,
}

impl<S: Simd, T: Type> Codes<S, T> {
    /// Those that a type without a lattice has.
    #[inline(always)]
    pub fn zeros(s: S) -> Self {
        Self { indices: [Indices::new(s, s.splat_u32(0)); 4], flags: s.splat_u32(0) }
    }

    #[inline(always)]
    pub(in crate::ggml) fn read(s: S, word: impl Words<S>) -> Self {
        let Lattice { low, high, .. } = const { lattice_of::<T>() };
        let number = {
            #[inline(always)]
            |part: Part, list: BitList, index: usize, to: usize| {
                let (word, from) = word(part, list, list.shift + index * list.step);
                s.and(move_bits(s, word, from, to), s.splat_u32(((1 << list.width) - 1) << to))
            }
        };
        let mut pairs = [s.splat_u32(0); 4];
        unroll!(for entry in 0..8 {
            if entry < const { lattice_of::<T>().low.per_unit } {
                let (vector, half) = Self::place_of(entry);
                let mut index = number(Part::Low, low, entry, 16 * half);
                if let Some(high) = high {
                    index = s.or(index, number(Part::High, high, entry, 16 * half + 8));
                }
                pairs[vector] = s.or(pairs[vector], index);
            }
        });
        Self {
            indices: four(
                #[inline(always)]
                |vector| Indices::new(s, pairs[vector]),
            ),
            flags: read_flags::<S, T>(s, &word),
        }
    }

    /// The vector that has the index of a span's entry, and the half of its lanes. Indices that are stored
    /// 16 bits apart share a lane, and so move together.
    #[inline(always)]
    fn place_of(entry: usize) -> (usize, usize) {
        if const { lattice_of::<T>().low.step == 16 } {
            (entry / 2, entry % 2)
        } else {
            (entry / 4 * 2 + entry % 2, entry / 2 % 2)
        }
    }

    /// Each word of each lane's span, with the layout's [`bias`](super::BlockLayout::bias) added.
    #[inline(always)]
    pub(in crate::ggml) fn levels(&self, s: S) -> [S::Int; SPAN_WORDS] {
        let mut levels = [s.splat_u32(0); SPAN_WORDS];
        unroll!(for eight in 0..4 {
            let words = if const { lattice_of::<T>().grid.entry_len == 8 } {
                self.long_entries(s, eight)
            } else {
                [self.short_entries(s, 2 * eight), self.short_entries(s, 2 * eight + 1)]
            };
            let flags = s.repeat_byte(self.flags, eight);
            for half in 0..2 {
                levels[2 * eight + half] = apply_flags::<S, T>(s, words[half], flags, half);
            }
        });
        levels
    }

    #[inline(always)]
    fn entry<const LEN: usize>(&self, lane: usize, entry: usize) -> &'static [u8; LEN] {
        let (vector, half) = Self::place_of(entry);
        let (entries, _) = const { lattice_of::<T>().grid.entries }.as_chunks();
        &entries[self.indices[vector].get(lane, half)]
    }

    #[inline(always)]
    fn short_entries(&self, s: S, entry: usize) -> S::Int {
        s.load_words(
            #[inline(always)]
            |lane| self.entry(lane, entry),
        )
    }

    /// The first word of each lane's entry, and the second.
    #[inline(always)]
    fn long_entries(&self, s: S, entry: usize) -> [S::Int; 2] {
        s.load_word_pairs(
            #[inline(always)]
            |lane| self.entry(lane, entry),
        )
    }
}

/// `flags` has the byte for 8 values in all its places, and `entries` are that `half` of them.
#[inline(always)]
fn apply_flags<S: Simd, T: Type>(s: S, entries: S::Int, flags: S::Int, half: usize) -> S::Int {
    if const { lattice_of::<T>().flags.width == 1 } {
        return s.sub_u8(entries, s.add_u8(flags, flags));
    }
    // Each addend makes its byte positive, but for a set bit, with which it comes to 128 or 129.
    let (bits, addends) = [(0x0804_0201, 0x787C_7E7F), (0x8040_2010, 0x0140_6070)][half];
    let signs = s.add_u8(s.and(flags, s.splat_u32(bits)), s.splat_u32(addends));
    let further_bias = const { T::LAYOUT.bias(S::BYTE_BIAS).wrapping_sub(SIGNED_BIAS) };
    s.add_u8(s.mul_sign_i8(entries, signs), s.splat_u8(further_bias))
}
