//! The values that transformed weights can have.
//!
//! A level is a byte from 0 to 127, and stands for its distance from [`MIDDLE`]. With only seven
//! bits, no target's product of bytes can saturate, and a level is negated by XOR with 127.
//!
//! Of the sorted levels, a number `n` names the one at `2n`. The trellis decides whether that is
//! negated, which leads to those at the odd places.

/// The byte that would stand for zero.
pub const MIDDLE: f32 = 63.5;
/// XOR with this negates a level.
pub(super) const NEGATION: u8 = 127;

/// The levels of one width. They come from Lloyd's algorithm on Gaussian data, with the trellis
/// search as its rounding, and then from a search among the bytes nearby.
pub(super) struct Levels {
    upper_half: &'static [u8],
    /// The root mean square of the weights that they suit best.
    pub(super) deviation: f32,
    pub(super) relative_error: f64,
}

const LEVELS: [Levels; 4] = [
    Levels { upper_half: &[69, 84, 98, 124], deviation: 32.4, relative_error: 0.0889 },
    Levels {
        upper_half: &[66, 72, 77, 84, 90, 98, 109, 127],
        deviation: 25.6,
        relative_error: 0.0244,
    },
    Levels {
        upper_half: &[64, 67, 68, 71, 73, 76, 78, 81, 84, 87, 90, 94, 99, 105, 113, 126],
        deviation: 20.7,
        relative_error: 0.00646,
    },
    Levels {
        upper_half: &[
            64, 65, 66, 67, 68, 69, 70, 71, 72, 73, 74, 75, 76, 77, 78, 79, 80, 81, 82, 83, 85, 86,
            88, 90, 92, 94, 96, 99, 102, 106, 111, 120,
        ],
        deviation: 16.2,
        relative_error: 0.00171,
    },
];

pub(super) const fn of(bits: usize) -> &'static Levels {
    &LEVELS[bits - 2]
}

impl Levels {
    /// How many numbers there are.
    pub(super) const fn numbers(&self) -> usize {
        self.upper_half.len()
    }

    pub(super) const fn level(&self, number: usize, is_negated: bool) -> u8 {
        let half = self.upper_half.len();
        let level = match (2 * number).checked_sub(half) {
            Some(above) => self.upper_half[above],
            None => self.upper_half[half - 1 - 2 * number] ^ NEGATION,
        };
        if is_negated { level ^ NEGATION } else { level }
    }

    /// The level of each number, then the negated ones, and all that again until the table is full.
    pub(super) const fn table<const LEN: usize>(&self) -> [u8; LEN] {
        let mut table = [0; LEN];
        let mut index = 0;
        while index < LEN {
            table[index] = self.level(index % self.numbers(), index & self.numbers() != 0);
            index += 1;
        }
        table
    }
}
