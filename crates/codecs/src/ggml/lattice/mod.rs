//! The levels of the lattice types, for one span in each lane.
//!
//! For each 8 or 4 values, such a type stores the index of an entry in a fixed *grid*. For each 8, it also
//! stores *flags*, which give the values their signs or shift them. A target with large tables of bytes looks
//! the entries up [in registers](in_registers), and any other loads them [from memory](from_memory).

mod from_memory;
pub(super) mod grids;
pub(super) mod in_registers;

pub use from_memory::Codes;
use grids::Grid;
use packmat_simd::{Extras, Simd};

use super::Type;
use super::layout::{BitList, Numbers};

/// The optional instructions that reading `T` gains from.
pub const fn extras_for<T: Type>() -> Extras {
    if T::LAYOUT.is_lattice() { Extras::BYTE_TABLES } else { Extras::NOTHING }
}

/// Whether `T` is read in two steps on this target, with [`Codes`] between them.
pub const fn has_codes<S: Simd, T: Type>() -> bool {
    T::LAYOUT.is_lattice() && !S::HAS_LOOKUP128
}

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
    /// Whether each 8 values have an even number of minus signs.
    #[inline(always)]
    pub(super) const fn has_even_signs(&self) -> bool {
        self.flags.width == 7
    }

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

/// `(part, list, bit)` gives the 32 bits of each lane's unit that hold `bit`, and the bit's place in them.
pub(super) trait Words<S: Simd>: Fn(Part, BitList, usize) -> (S::Int, usize) {}

impl<S: Simd, F: Fn(Part, BitList, usize) -> (S::Int, usize)> Words<S> for F {}

/// Four numbers of a list from `first` on, each in a byte of its lane.
#[inline(always)]
fn four_numbers<S: Simd>(
    s: S,
    word: &impl Words<S>,
    part: Part,
    list: BitList,
    first: usize,
) -> S::Int {
    let (low, start) = word(part, list, list.shift + first * list.step);
    let (start, step) = (start as i8, list.step as i8);
    let bytes = if (start, step) == (0, 8) {
        low
    } else if step == 16 {
        let (high, _) = word(part, list, list.shift + (first + 2) * list.step);
        let starts = [start, start + step, start, start + step];
        s.select(
            s.splat_u32(0xFFFF),
            s.bytes_from_bits(low, starts),
            s.bytes_from_bits(high, starts),
        )
    } else {
        s.bytes_from_bits(low, [start, start + step, start + 2 * step, start + 3 * step])
    };
    s.and(bytes, s.splat_u8(u8::MAX >> (8 - list.width)))
}

/// A byte for each 8 values of a span.
#[inline(always)]
fn read_flags<S: Simd, T: Type>(s: S, word: &impl Words<S>) -> S::Int {
    let Lattice { flags, .. } = const { lattice_of::<T>() };
    let bytes = four_numbers(s, word, Part::Flags, flags, 0);
    if flags.width == 7 { with_eighth_signs(s, bytes) } else { bytes }
}

/// Completes each byte's seven signs, so that an even number of them is set.
#[inline(always)]
fn with_eighth_signs<S: Simd>(s: S, sevens: S::Int) -> S::Int {
    const PARITIES: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    let folded = s.and(s.xor(sevens, s.shr_u32(sevens, 4)), s.splat_u8(15));
    s.or(sevens, s.lookup(s.table(&PARITIES), folded))
}
