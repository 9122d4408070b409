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
    pub(super) entry_len: usize,
    pub(in crate::ggml) largest_level: u8,
}

/// No entry then crosses a cache line.
#[repr(align(8))]
struct Aligned<const N: usize>([u8; N]);

const fn scaled<const N: usize>(mut numbers: [u8; N], factor: u8, addend: u8) -> Aligned<N> {
    let mut index = 0;
    while index < N {
        numbers[index] = numbers[index].wrapping_mul(factor).wrapping_add(addend);
        index += 1;
    }
    Aligned(numbers)
}

macro_rules! grids {
    ($($name:ident = $file:literal, $count:literal of $len:literal, up to $largest:literal, $factor:expr, $addend:expr;)+) => {$(
        pub(in crate::ggml) const $name: Grid = {
            static ENTRIES: Aligned<{ $count * $len }> = scaled(*include_bytes!($file), $factor, $addend);
            Grid { entries: &ENTRIES.0, entry_len: $len, largest_level: $largest }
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
