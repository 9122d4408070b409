//! Putting the bits of blocks in their places.

use half::f16;

use super::groups::{Chosen, GROUPS};
use super::header::{Factors, Header};
use super::ladder::Ladder;
use super::lattice::RUN_LEN;
use super::steps::Steps;
use crate::ggml::lattice::Lattice;
use crate::ggml::layout::{Bits, BlockLayout, Field, Half, Multiples, Numbers, Offsets, Scales};

/// What is stored for each value, before its bits are put in their places.
pub(super) struct Stored {
    ladder: Ladder,
    /// For a lattice, a number is 1 if the level is negative.
    pub(super) numbers: Vec<u8>,
    /// Only a lattice has these.
    entries: Vec<u16>,
}

impl Stored {
    pub(super) fn new(layout: &BlockLayout, len: usize) -> Self {
        let entries = vec![0; if layout.is_lattice() { len } else { 0 }];
        Self { ladder: Ladder::of(layout), numbers: vec![0; len], entries }
    }

    /// Value `at` becomes what value `index` of one `group` has become in `chosen`.
    pub(super) fn set(&mut self, at: usize, chosen: &Chosen, index: usize, group: usize) {
        let level = chosen.levels[index][group];
        self.numbers[at] = match self.entries.get_mut(at) {
            Some(entry) => {
                *entry = chosen.entries[index][group];
                u8::from(level < 0.0)
            }
            None => self.ladder.nearest_number(level),
        };
    }
}

/// Each header is that of 16 groups.
pub(super) fn blocks(layout: &BlockLayout, headers: &[Header], stored: &Stored, out: &mut [u8]) {
    out.fill(0);
    let blocks = out.chunks_mut(layout.block_bytes).zip(stored.numbers.chunks(layout.block_len));
    for (index, (block, numbers)) in blocks.enumerate() {
        let first_group = index * layout.groups();
        header(layout, &headers[first_group / GROUPS], first_group % GROUPS, block);
        match layout.numbers {
            Numbers::Whole(field) => put_field(field, numbers, 0, block),
            Numbers::Split { low, high } => {
                put_field(low, numbers, 0, block);
                put_field(high, numbers, low.bits, block);
            }
            Numbers::Lattice(lattice) => {
                let entries = &stored.entries[index * layout.block_len..][..layout.block_len];
                put_lattice(&lattice, entries, numbers, block);
            }
            Numbers::Ternary => unreachable!("no such type is written"),
        }
    }
}

fn put_lattice(lattice: &Lattice, entries: &[u16], signs: &[u8], block: &mut [u8]) {
    for (index, &entry) in entries.iter().step_by(lattice.grid.entry_len).enumerate() {
        put_bits(lattice.low.place(index), entry.into(), block);
        if let Some(high) = lattice.high {
            put_bits(high.place(index), i32::from(entry) >> lattice.low.width, block);
        }
    }
    for (index, signs) in signs.chunks(RUN_LEN).enumerate() {
        let flags = signs.iter().rev().fold(0, |flags, &sign| flags << 1 | i32::from(sign));
        put_bits(lattice.flags.place(index), flags, block);
    }
}

/// Writes the numbers' bits from `skipped` on.
fn put_field(field: Field, numbers: &[u8], skipped: usize, block: &mut [u8]) {
    let mask = u8::MAX >> (8 - field.bits);
    let mut bytes = &mut block[field.start..];
    let mut shift = 0;
    for numbers in numbers.chunks(field.stripe) {
        for (byte, number) in bytes.iter_mut().zip(numbers) {
            *byte |= (number >> skipped & mask) << shift;
        }
        shift = (shift + field.bits) % 8;
        if shift == 0 {
            bytes = &mut bytes[field.stripe..];
        }
    }
}

fn header(layout: &BlockLayout, header: &Header, first_group: usize, block: &mut [u8]) {
    let (unit, multiples) = match layout.scales {
        Scales::Half(place) => (place, None),
        Scales::Multiples { unit: Half::At(place), multiples } => (place, Some(multiples)),
        _ => unreachable!("no type with such scales is written"),
    };
    // The offsets' multiples follow those of the scales.
    let mut put = |factors: &Factors, place: usize, sign: f32, first_index: usize| {
        let half = f16::from_f32_const(sign * factors.units[first_group]);
        block[place..][..2].copy_from_slice(&half.to_le_bytes());
        let Some(multiples) = multiples else { return };
        let own = &factors.multiples[first_group..][..layout.groups()];
        for (index, &multiple) in (first_index..).zip(own) {
            let number = match multiples {
                Multiples::Signed(_) => multiple,
                _ => Steps::of(layout).number(multiple),
            };
            put_bits(multiples.place(index), number as i32, block);
        }
    };
    put(&header.scales, unit, 1.0, 0);
    match layout.offsets {
        Offsets::None => {}
        Offsets::Half(place) => put(&header.negated_offsets, place, -1.0, 0),
        Offsets::Multiples { unit } => put(&header.negated_offsets, unit, 1.0, layout.groups()),
    }
}

/// Writes as many of a number's lowest bits as there are `places` for.
fn put_bits(places: [Bits; 2], mut number: i32, block: &mut [u8]) {
    for bits in places.into_iter().filter(|bits| bits.width > 0) {
        block[bits.byte] |= ((number & ((1 << bits.width) - 1)) << bits.shift) as u8;
        number >>= bits.width;
    }
}
