//! Where the parts of a trellis-coded matrix lie in its bytes.
//!
//! ```text
//! numbers        for each bundle: its lines
//! row data       for each bundle: 16 row scales (bf16), then 16 weights (f16) of each kept column
//! column scales  one (bf16) for each column, the padding included
//! kept columns   for each: its index (u32) and its factor (f32)
//! ```
//!
//! The numbers come first, so that each line is a cache line if the whole starts on one.

use super::Trellis;

/// The longest row. Reading any weight takes its whole row, and encoding takes 64 rows.
pub const MOST_COLS: usize = 1 << 16;
/// The rows that are interleaved.
pub const BUNDLE_ROWS: usize = 16;
/// Rows are padded to a multiple of this.
pub const BLOCK_COLS: usize = 64;
/// A row is cut into this many sequences of equal length. A *step* is one weight of each.
pub const SEQUENCES: usize = 4;
/// The steps that fill a whole number of lines at every width.
pub const GROUP_STEPS: usize = 8;
/// The bytes of a [`Line`].
pub const LINE_BYTES: usize = BUNDLE_ROWS * SEQUENCES;

/// One byte of each sequence of each row of a bundle. A row's four bytes stand together.
pub type Line = [u8; LINE_BYTES];
/// A 16-bit float for each row of a bundle.
pub(super) type Halves = [u8; 2 * BUNDLE_ROWS];
/// The index and the factor of a kept column.
pub(super) type KeptRecord = [[u8; 4]; 2];

/// All that decides the size of a matrix's parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TrellisGeometry {
    /// The width of the numbers.
    pub codec: Trellis,
    /// The rows, without padding.
    pub rows: usize,
    /// The columns, without padding.
    pub cols: usize,
    /// How many columns are stored in 16 bits.
    pub kept: usize,
}

impl TrellisGeometry {
    /// The bundles that hold the rows.
    #[inline(always)]
    pub fn bundles(self) -> usize {
        self.rows.div_ceil(BUNDLE_ROWS)
    }

    /// The columns with their padding. Without rows, none are stored.
    #[inline(always)]
    pub fn padded_cols(self) -> usize {
        if self.rows == 0 { 0 } else { self.cols.div_ceil(BLOCK_COLS).saturating_mul(BLOCK_COLS) }
    }

    /// The length of a sequence.
    #[inline(always)]
    pub fn steps(self) -> usize {
        self.padded_cols() / SEQUENCES
    }

    /// The lines of one bundle.
    #[inline(always)]
    pub fn bundle_lines(self) -> usize {
        self.steps() / GROUP_STEPS * self.codec.bits()
    }

    /// The sizes of the four parts, which saturate.
    pub(super) fn part_bytes(self) -> [usize; 4] {
        let bundles = if self.cols == 0 { 0 } else { self.bundles() };
        [
            bundles.saturating_mul(self.bundle_lines()).saturating_mul(LINE_BYTES),
            bundles.saturating_mul(self.kept.saturating_add(1)).saturating_mul(size_of::<Halves>()),
            self.padded_cols().saturating_mul(2),
            self.kept.saturating_mul(size_of::<KeptRecord>()),
        ]
    }

    /// The size of the whole, or `usize::MAX` if that overflows.
    pub fn bytes(self) -> usize {
        self.part_bytes().into_iter().fold(0, usize::saturating_add)
    }
}
