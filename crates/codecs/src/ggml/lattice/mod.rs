//! The levels of the lattice types, for one span in each lane.
//!
//! For each 8 or 4 values, such a type stores the index of an entry in a fixed *grid*. For each 8, it also
//! stores *flags*, which give the values their signs or shift them. No instruction looks up so large a table
//! for a whole vector at once, and so the work has three steps:
//!
//! ```text
//! in vectors:  bring the bits of each index together, and those of the flags      Codes::read
//! one by one:  load the entries
//! in vectors:  apply the flags                                                    Codes::levels
//! ```
//!
//! Loading an index from a vector that has only just been stored takes long. So callers take the first step
//! for many spans before they take the others.

pub(super) mod grids;

use std::marker::PhantomData;

use grids::{Grid, SIGNED_BIAS};
use packmat_simd::{Indices, Simd, TableLen, unroll};

use super::conversions::move_bits;
use super::layout::{BitList, Numbers};
use super::{SPAN_WORDS, Type};
use crate::vector::four;

/// Where a lattice type keeps its parts. The unit of each list is a span.
#[derive(Clone, Copy)]
pub(super) struct Lattice {
    pub(super) grid: Grid,
    /// The lowest byte of each index.
    pub(super) low: BitList,
    pub(super) high: Option<BitList>,
    /// With 8 bits, they are the signs. With 7, the last sign makes the number of minus signs even. One bit
    /// says that the levels are 1 below the entry's, and not 1 above.
    pub(super) flags: BitList,
}

/// Names one of a [`Lattice`]'s lists.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Low,
    High,
    Flags,
}

impl Lattice {
    pub(super) const fn list(&self, part: Part) -> Option<BitList> {
        match part {
            Part::Low => Some(self.low),
            Part::High => self.high,
            Part::Flags => Some(self.flags),
        }
    }
}

/// That of `T`. The constants below are worked out for the other types too, but never used.
const fn lattice_of<T: Type>() -> Lattice {
    let none = BitList::packed(0, 1, 8);
    match T::LAYOUT.numbers {
        Numbers::Lattice(lattice) => lattice,
        _ => Lattice { grid: grids::IQ1, low: none, high: None, flags: none },
    }
}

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

    /// `word(part, list, bit)` gives the 32 bits of each lane's unit that hold `bit`, and the bit's place in them.
    #[inline(always)]
    pub(super) fn read(s: S, word: impl Fn(Part, BitList, usize) -> (S::Int, usize)) -> Self {
        let Lattice { low, high, flags, .. } = const { lattice_of::<T>() };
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
        let mut bytes = s.splat_u32(0);
        for byte in 0..4 {
            bytes = s.or(bytes, number(Part::Flags, flags, byte, 8 * byte));
        }
        Self {
            indices: four(
                #[inline(always)]
                |vector| Indices::new(s, pairs[vector]),
            ),
            flags: if flags.width == 7 { with_eighth_signs(s, bytes) } else { bytes },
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
    pub(super) fn levels(&self, s: S) -> [S::Int; SPAN_WORDS] {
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

/// Completes each byte's seven signs, so that an even number of them is set.
#[inline(always)]
fn with_eighth_signs<S: Simd>(s: S, sevens: S::Int) -> S::Int {
    const PARITIES: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    let folded = s.and(s.xor(sevens, s.shr_u32(sevens, 4)), s.splat_u8(15));
    s.or(sevens, s.lookup(s.table(&PARITIES), folded))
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
