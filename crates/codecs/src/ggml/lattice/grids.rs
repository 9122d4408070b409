//! The code books of the lattice types.
//!
//! They are constants of ggml's format, as the ggml authors define them under the MIT licence. Each file in
//! `grids/` has one signed byte for each number of each entry.

/// What the entries of a grid for signs have added. Negating such a byte negates its number and keeps this.
pub(super) const SIGNED_BIAS: u8 = 128;
/// The entries of the grid for shifts are their levels when shifted up, plus this. It makes none negative.
pub(super) const SHIFTED_BIAS: u8 = 9;

/// A code book, whose entries are runs of levels.
#[derive(Clone, Copy)]
pub(in crate::ggml) struct Grid {
    /// Their number is a power of two.
    pub(super) entries: &'static [u8],
    /// The levels in each: 4 or 8.
    pub(in crate::ggml) entry_len: usize,
    pub(in crate::ggml) largest_level: u8,
    pub(super) digits: Digits,
}

impl Grid {
    /// The bits that a digit may have.
    pub(super) const fn digit_mask(self) -> u8 {
        if self.entry_len == 8 { 3 } else { 7 }
    }

    /// How many different digits there are.
    #[inline(always)]
    pub(in crate::ggml) const fn digit_count(&self) -> usize {
        if self.entry_len == 8 { 3 } else { 8 }
    }

    /// For each entry, the digits of its first half in one byte, and those of its second half.
    #[inline(always)]
    pub(in crate::ggml) const fn forms(&self) -> [&'static [u8]; 2] {
        self.digits.tables
    }

    /// What a digit stands for, in a grid for signs.
    #[inline(always)]
    pub(in crate::ggml) fn magnitude_of_digit(&self, digit: usize) -> f32 {
        f32::from(self.digits.numbers[digit] - SIGNED_BIAS)
    }

    /// The levels of one entry of a grid for signs.
    #[inline(always)]
    pub(in crate::ggml) fn magnitudes(&self, entry: usize) -> impl Iterator<Item = f32> {
        let numbers = &self.entries[entry * self.entry_len..][..self.entry_len];
        numbers.iter().map(|number| f32::from(number - SIGNED_BIAS))
    }
}

/// The same entries in 16 bits each. A *digit* takes 2 or 4 of those, and stands for one of a few numbers.
#[derive(Clone, Copy)]
pub(super) struct Digits {
    /// The first byte of each entry, and the second.
    pub(super) tables: [&'static [u8]; 2],
    /// What each digit stands for.
    pub(super) numbers: [u8; 8],
}

/// No load then crosses a cache line.
#[repr(align(64))]
struct Aligned<const N: usize>([u8; N]);

const fn scaled<const N: usize>(mut numbers: [u8; N], factor: u8, addend: u8) -> Aligned<N> {
    let mut index = 0;
    while index < N {
        numbers[index] = numbers[index].wrapping_mul(factor).wrapping_add(addend);
        index += 1;
    }
    Aligned(numbers)
}

/// The tables and the numbers of [`Digits`], for `N` entries.
const fn as_digits<const N: usize>(entries: &[u8]) -> ([Aligned<N>; 2], [u8; 8]) {
    let half_len = entries.len() / N / 2;
    let mut tables = [Aligned([0; N]), Aligned([0; N])];
    let (mut numbers, mut known) = ([0; 8], 0);
    let mut index = 0;
    while index < entries.len() {
        let mut digit = 0;
        while digit < known && numbers[digit] != entries[index] {
            digit += 1;
        }
        if digit == known {
            numbers[digit] = entries[index];
            known += 1;
        }
        let (half, place) = (index / half_len, index % half_len);
        tables[half % 2].0[half / 2] |= (digit << (place * 8 / half_len)) as u8;
        index += 1;
    }
    (tables, numbers)
}

macro_rules! grids {
    ($($name:ident = $file:literal, $count:literal of $len:literal, up to $largest:literal, $factor:expr, $addend:expr;)+) => {$(
        pub(in crate::ggml) const $name: Grid = {
            const NUMBERS: Aligned<{ $count * $len }> = scaled(*include_bytes!($file), $factor, $addend);
            static ENTRIES: Aligned<{ $count * $len }> = NUMBERS;
            const DIGITS: &([Aligned<$count>; 2], [u8; 8]) = &as_digits(&NUMBERS.0);
            let digits = Digits { tables: [&DIGITS.0[0].0, &DIGITS.0[1].0], numbers: DIGITS.1 };
            Grid { entries: &ENTRIES.0, entry_len: $len, largest_level: $largest, digits }
        };
    )+};
}

grids! {
    IQ1 = "grids/iq1_s.bin", 2048 of 8, up to 9, 8, 1 + SHIFTED_BIAS;
    IQ2_XXS = "grids/iq2_xxs.bin", 256 of 8, up to 43, 1, SIGNED_BIAS;
    IQ2_XS = "grids/iq2_xs.bin", 512 of 8, up to 43, 1, SIGNED_BIAS;
    IQ2_S = "grids/iq2_s.bin", 1024 of 8, up to 43, 1, SIGNED_BIAS;
    IQ3_XXS = "grids/iq3_xxs.bin", 256 of 4, up to 62, 1, SIGNED_BIAS;
    IQ3_S = "grids/iq3_s.bin", 512 of 4, up to 15, 1, SIGNED_BIAS;
}
