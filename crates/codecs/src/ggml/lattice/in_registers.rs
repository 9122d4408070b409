//! Looking up a grid's entries for a whole vector of indices at once.
//!
//! A grid has at most eight different numbers, so an entry fits 16 bits as [`Digits`]. Each of those two
//! bytes has a table, of which one instruction looks up 128 places:
//!
//! ```text
//! for each of the two tables:  look up each 128 places, and choose by the indices' higher bits
//! for each word of the span:   move each value's digit and flag into its byte, and look up its level
//! ```

use packmat_simd::{Simd, unroll};

use super::grids::{Digits, Grid, SIGNED_BIAS};
use super::{Lattice, Part, Words, four_numbers, lattice_of, read_flags};
use crate::ggml::{SPAN_WORDS, Type};

/// Where a value's byte gets its flag, which is above any digit.
const FLAG_BIT: i8 = 3;
/// The largest grid takes so many lookups.
const MOST_LOOKUPS: usize = 16;

/// Each word of each lane's span, with the layout's [`bias`](crate::ggml::BlockLayout::bias) added.
#[inline(always)]
pub(in crate::ggml) fn levels<S: Simd, T: Type>(s: S, word: impl Words<S>) -> [S::Int; SPAN_WORDS] {
    let Lattice { grid, flags: flag_list, .. } = const { lattice_of::<T>() };
    let digits = digits::<S, T>(s, &word);
    let flags = read_flags::<S, T>(s, &word);
    let digit_mask = s.splat_u8(grid.digit_mask());
    let mut levels = [s.splat_u32(0); SPAN_WORDS];
    unroll!(for word in 0..SPAN_WORDS {
        let first = 4 * word as i8 - FLAG_BIT;
        let starts = match flag_list.width {
            1 => [first - 4 * (word as i8 % 2); 4],
            _ => [first, first + 1, first + 2, first + 3],
        };
        let both = s.select(digit_mask, digits[word], s.bytes_from_bits(flags, starts));
        levels[word] = s.lookup64(&const { level_table::<S, T>() }, both);
    });
    levels
}

/// Each word of each lane's span, with a value's digit in the lowest bits of each byte.
#[inline(always)]
fn digits<S: Simd, T: Type>(s: S, word: &impl Words<S>) -> [S::Int; SPAN_WORDS] {
    let mut digits = [s.splat_u32(0); SPAN_WORDS];
    if const { lattice_of::<T>().grid.entry_len == 8 } {
        let halves = four_entries::<S, T>(s, word, 0);
        unroll!(for word in 0..SPAN_WORDS {
            let start = 8 * (word as i8 / 2);
            digits[word] =
                s.bytes_from_bits(halves[word % 2], [start, start + 2, start + 4, start + 6]);
        });
    } else {
        unroll!(for four in 0..2 {
            // A word takes both halves of an entry, so those must first come into one vector.
            let [low, high] = four_entries::<S, T>(s, word, 4 * four);
            let pairs = [
                s.select(s.splat_u32(0xFFFF), low, s.shl_u32(high, 16)),
                s.select(s.splat_u32(0xFFFF), s.shr_u32(low, 16), high),
            ];
            for entry in 0..4 {
                let start = 8 * (entry as i8 % 2);
                digits[4 * four + entry] =
                    s.bytes_from_bits(pairs[entry / 2], [start, start + 4, start + 16, start + 20]);
            }
        });
    }
    digits
}

/// The first half of the digits of a span's entries from `first` on, and the second half.
#[inline(always)]
fn four_entries<S: Simd, T: Type>(s: S, word: &impl Words<S>, first: usize) -> [S::Int; 2] {
    let Lattice { grid, low, high, .. } = const { lattice_of::<T>() };
    let low = four_numbers(s, word, Part::Low, low, first);
    let high = match high {
        Some(high) => four_numbers(s, word, Part::High, high, first),
        None => low,
    };
    let Digits { tables: [first_halves, second_halves], .. } = grid.digits;
    [look_up(s, first_halves, low, high), look_up(s, second_halves, low, high)]
}

/// `table[256 * high + low]` for each byte.
#[inline(always)]
fn look_up<S: Simd>(s: S, table: &[u8], low: S::Int, high: S::Int) -> S::Int {
    let (parts, _) = table.as_chunks();
    let mut found = [low; MOST_LOOKUPS];
    unroll!(for part in 0..MOST_LOOKUPS {
        if part < parts.len() {
            found[part] = s.lookup128(&parts[part], low);
        }
    });
    unroll!(for round in 0..4 {
        let (selectors, bit) =
            if round == 0 { (low, 7) } else { (high, (round as u8).wrapping_sub(1)) };
        for pair in 0..parts.len() >> (round + 1) {
            found[pair] = s.choose_bytes(selectors, bit, [found[2 * pair], found[2 * pair + 1]]);
        }
    });
    found[0]
}

/// The biased level for each byte with a digit and a flag, whatever its other bits are.
const fn level_table<S: Simd, T: Type>() -> [u8; 64] {
    let Lattice { grid: grid @ Grid { digits, .. }, flags, .. } = lattice_of::<T>();
    let mut table = [0; 64];
    let mut byte = 0;
    while byte < table.len() {
        let number = digits.numbers[byte & grid.digit_mask() as usize];
        let flag = byte as u8 >> FLAG_BIT & 1;
        table[byte] = if flags.width == 1 {
            number.wrapping_sub(2 * flag)
        } else {
            let signed = if flag == 1 { number.wrapping_neg() } else { number };
            signed.wrapping_sub(SIGNED_BIAS).wrapping_add(T::LAYOUT.bias(S::BYTE_BIAS))
        };
        byte += 1;
    }
    table
}
