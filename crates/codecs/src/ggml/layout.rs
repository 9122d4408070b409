//! The terms in which a type says where it keeps its parts. All places count from a block's start.

use bytemuck::pod_read_unaligned;

use super::lattice::Lattice;

/// The values that are read at a time: one group, or two.
pub const SPAN: usize = 32;

/// Where a type keeps its parts.
#[derive(Clone, Copy)]
pub struct BlockLayout {
    /// The values in a block.
    pub block_len: usize,
    /// Their size.
    pub block_bytes: usize,
    /// The values of one span that share a scale. Some types share theirs among several spans.
    pub group_len: usize,
    pub(super) numbers: Numbers,
    pub(super) levels: Levels,
    pub(super) scales: Scales,
    pub(super) offsets: Offsets,
}

/// A list of numbers of 1, 2, 4 or 8 bits.
///
/// It lies in *stripes* of a few bytes. The first numbers take the lowest bits of each byte of a
/// stripe, the next ones the bits above, and so on until the stripe is full. So one shift and one
/// mask give a whole vector of neighbours.
#[derive(Clone, Copy)]
pub(super) struct Field {
    pub(super) start: usize,
    pub(super) bits: usize,
    pub(super) stripe: usize,
}

/// A list of numbers of any width. It lies in *units* of a few bytes, each with the same few numbers.
#[derive(Clone, Copy)]
pub(super) struct BitList {
    pub(super) start: usize,
    pub(super) unit_bytes: usize,
    pub(super) per_unit: usize,
    /// The first bit of a unit's first number.
    pub(super) shift: usize,
    /// The bits from one number of a unit to the next.
    pub(super) step: usize,
    pub(super) width: usize,
}

/// Some neighbouring bits of one byte.
#[derive(Clone, Copy)]
pub(super) struct Bits {
    pub(super) byte: usize,
    pub(super) shift: usize,
    pub(super) width: usize,
}

/// The stored number of each value.
#[derive(Clone, Copy)]
pub(super) enum Numbers {
    Whole(Field),
    Split {
        low: Field,
        high: Field,
    },
    /// Digits in base 3. A byte holds five of them as a fraction of 256, the first one highest.
    Ternary,
    /// Several values share one, which is an index into a table of their levels.
    Lattice(Lattice),
}

/// The integer that a number stands for.
#[derive(Clone, Copy)]
pub(super) enum Levels {
    /// The number minus this.
    Above(u8),
    /// The byte in two's complement.
    Signed,
    /// -1 for 0, and 1 for 1.
    Signs,
    Table(&'static [i8; 16]),
    /// Those of a lattice's entry.
    OfEntry,
}

#[derive(Clone, Copy)]
pub(super) enum Scales {
    /// An f16 at this place, for the whole block.
    Half(usize),
    /// 2^(the first byte - 128), for the whole block.
    PowerOfTwo,
    /// For each group, one of the first bytes as an unsigned float with 4 bits of exponent.
    SmallFloats,
    /// An f16, times an integer for each group.
    Multiples { unit: Half, multiples: Multiples },
}

/// Where an f16 is.
#[derive(Clone, Copy)]
pub(super) enum Half {
    At(usize),
    /// In the highest nibbles of four u16 values from this place on, its lowest bits first.
    InNibbles(usize),
}

#[derive(Clone, Copy)]
pub(super) enum Offsets {
    None,
    /// An f16 at this place is added.
    Half(usize),
    /// An f16 at `unit` is subtracted, times an integer for each group. In their list, those
    /// integers follow the scales'.
    Multiples {
        unit: usize,
    },
}

/// A list of small integers.
#[derive(Clone, Copy)]
pub(super) enum Multiples {
    Unsigned(Field),
    /// Bytes in two's complement, from this place on.
    Signed(usize),
    /// Numbers of 6 bits, minus 32.
    Centred {
        low: Field,
        high: Field,
    },
    /// Twice eight numbers of 6 bits, in bytes 4 to 15. The first four of each eight have a byte
    /// each. The others have a nibble, and the two bits that the first four leave free.
    Sixes,
    /// Twice each number plus 1, divided by a power of two.
    Odd {
        list: BitList,
        divisor: u8,
    },
}

impl BitList {
    /// One whose units have `per_unit` numbers of `width` bits each, side by side.
    pub(super) const fn packed(start: usize, per_unit: usize, width: usize) -> Self {
        let unit_bytes = (per_unit * width).div_ceil(8);
        Self { start, unit_bytes, per_unit, shift: 0, step: width, width }
    }

    /// The same with room for other things: the size of a unit, and the bit at which its numbers begin.
    pub(super) const fn within(self, unit_bytes: usize, shift: usize) -> Self {
        Self { unit_bytes, shift, ..self }
    }

    /// The same with so many bits from one number to the next.
    pub(super) const fn apart(self, step: usize) -> Self {
        Self { step, ..self }
    }

    /// The bits that a number has in its first byte, and any in the next.
    #[inline(always)]
    pub(super) const fn place(self, index: usize) -> [Bits; 2] {
        let bit = self.shift + index % self.per_unit * self.step;
        let byte = self.start + index / self.per_unit * self.unit_bytes + bit / 8;
        let beyond = (bit % 8 + self.width).saturating_sub(8);
        [
            Bits { byte, shift: bit % 8, width: self.width - beyond },
            Bits { byte: byte + 1, shift: 0, width: beyond },
        ]
    }
}

impl Half {
    /// Its bits in a block.
    #[inline(always)]
    pub(super) fn bits(self, block: &[u8]) -> i16 {
        match self {
            Self::At(place) => pod_read_unaligned(&block[place..place + 2]),
            Self::InNibbles(place) => {
                let nibbles = pod_read_unaligned::<u64>(&block[place..place + 8]) >> 12
                    & 0x000F_000F_000F_000F;
                // The product has each of them in its place among the highest 16 bits, and nothing overlaps.
                (nibbles.wrapping_mul(0x0001_0010_0100_1000) >> 48) as i16
            }
        }
    }
}

impl Field {
    #[inline(always)]
    pub(super) const fn place(self, index: usize) -> Bits {
        let per_stripe = 8 * self.stripe / self.bits;
        Bits {
            byte: self.start + index / per_stripe * self.stripe + index % self.stripe,
            shift: index % per_stripe / self.stripe * self.bits,
            width: self.bits,
        }
    }
}

impl Numbers {
    /// The field with the low or the high bits of the numbers, and the place of those in a number.
    pub(super) const fn field(self, is_high: bool) -> (Field, usize) {
        match self {
            Self::Split { low, high } if is_high => (high, low.bits),
            Self::Whole(low) | Self::Split { low, .. } => (low, 0),
            // These lie in no field, and only the start of this one is used.
            Self::Ternary | Self::Lattice(_) => (Field { start: 0, bits: 8, stripe: SPAN }, 0),
        }
    }
}

/// The size of a block's [`Numbers::Ternary`].
pub(super) const TERNARY_BYTES: usize = 52;

/// The byte that holds a digit, and 3 to the number of digits before it there. The digits lie in stripes
/// of 32, 16 and 4 bytes.
#[inline(always)]
pub(super) const fn ternary_place(index: usize) -> (usize, u16) {
    let (start, stripe) = match index {
        0..160 => (0, 32),
        160..240 => (32, 16),
        _ => (48, 4),
    };
    let index = index - 5 * start;
    (start + index % stripe, [1, 3, 9, 27, 81][index / stripe])
}

impl Bits {
    const NONE: Self = Self { byte: 0, shift: 0, width: 0 };
}

impl Multiples {
    /// The first byte of those that are loaded for them, 16 at a time.
    #[inline(always)]
    pub(super) const fn start(self) -> usize {
        match self {
            Self::Unsigned(field) => field.start,
            Self::Signed(start) => start,
            Self::Centred { low, high } => {
                let last = if low.start > high.start { low } else { high };
                (last.start + 4).saturating_sub(16)
            }
            Self::Sixes => 0,
            Self::Odd { list, .. } => list.start,
        }
    }

    /// The low bits of a number, and the high ones.
    #[inline(always)]
    pub(super) const fn place(self, index: usize) -> [Bits; 2] {
        match self {
            Self::Unsigned(field) => [field.place(index), Bits::NONE],
            Self::Signed(start) => [Field { start, bits: 8, stripe: 1 }.place(index), Bits::NONE],
            Self::Centred { low, high } => [low.place(index), high.place(index)],
            Self::Odd { list, .. } => list.place(index),
            Self::Sixes => {
                let byte = 4 + index / 8 * 4 + index % 4;
                if index % 8 < 4 {
                    [Bits { byte, shift: 0, width: 6 }, Bits::NONE]
                } else {
                    let nibble = Bits { byte: 12 + index % 4, shift: index / 8 * 4, width: 4 };
                    [nibble, Bits { byte, shift: 6, width: 2 }]
                }
            }
        }
    }

    /// The least and the greatest.
    pub(super) const fn range(self) -> [i32; 2] {
        match self {
            Self::Unsigned(field) => [0, (1 << field.bits) - 1],
            Self::Signed(_) => [-128, 127],
            Self::Centred { .. } => [-32, 31],
            Self::Sixes => [0, 63],
            Self::Odd { list, .. } => [1, (2 << list.width) - 1],
        }
    }

    /// The bit of a multiple that the stored number's lowest stands for.
    pub(super) const fn lowest_bit(self) -> usize {
        matches!(self, Self::Odd { .. }) as usize
    }

    /// What all of them are divided by.
    pub(super) const fn divisor(self) -> f32 {
        if let Self::Odd { divisor, .. } = self { divisor as f32 } else { 1.0 }
    }
}

impl BlockLayout {
    /// Whether groups have offsets.
    pub const fn has_offsets(&self) -> bool {
        !matches!(self.offsets, Offsets::None)
    }

    /// The spans in a block.
    pub const fn spans(&self) -> usize {
        self.block_len / SPAN
    }

    /// The groups in a block.
    pub(super) const fn groups(&self) -> usize {
        self.block_len / self.group_len
    }

    /// The least level and the greatest.
    pub(super) const fn range(&self) -> [i32; 2] {
        let count = match self.numbers {
            Numbers::Whole(field) => 1 << field.bits,
            Numbers::Split { low, high } => 1 << (low.bits + high.bits),
            Numbers::Ternary => 3,
            Numbers::Lattice(lattice) => lattice.grid.largest_level as i32,
        };
        match self.levels {
            Levels::Above(zero) => [-(zero as i32), count - 1 - zero as i32],
            Levels::Signed => [-128, 127],
            Levels::Signs => [-1, 1],
            Levels::OfEntry => [-count, count],
            // Both tables are rising, or have their positive half first.
            Levels::Table(table) if table[0] < 0 => [table[0] as i32, table[15] as i32],
            Levels::Table(table) => [table[15] as i32, table[7] as i32],
        }
    }

    /// The largest magnitude of a level.
    pub const fn largest_level(&self) -> usize {
        let [least, greatest] = self.range();
        (if greatest > -least { greatest } else { -least }) as usize
    }

    /// Whether the levels are too large for half a group's products to add up in 16 bits. They then count
    /// as taking all 8 bits of a byte.
    pub const fn fills_bytes(&self) -> bool {
        self.largest_level() > 32
    }

    /// Whether its values are entries of a lattice.
    pub const fn is_lattice(&self) -> bool {
        matches!(self.numbers, Numbers::Lattice(_))
    }

    /// What [`unpack`](super::unpack) adds to each level, on a target with that `BYTE_BIAS`. The
    /// results are fit for the target's products of bytes.
    pub const fn bias(&self, byte_bias: u8) -> u8 {
        if self.fills_bytes() { byte_bias } else { -self.range()[0] as u8 }
    }
}
