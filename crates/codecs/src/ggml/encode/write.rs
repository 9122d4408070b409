//! Putting the bits of blocks in their places.

use half::f16;

use super::groups::GROUPS;
use super::header::{Factors, Header};
use crate::ggml::layout::{BlockLayout, Field, Half, Multiples, Numbers, Offsets, Scales};

/// Each header is that of 16 groups.
pub(super) fn blocks(layout: &BlockLayout, headers: &[Header], numbers: &[u8], out: &mut [u8]) {
    out.fill(0);
    let blocks = out.chunks_mut(layout.block_bytes).zip(numbers.chunks(layout.block_len));
    for (index, (block, numbers)) in blocks.enumerate() {
        let first_group = index * layout.groups();
        header(layout, &headers[first_group / GROUPS], first_group % GROUPS, block);
        match layout.numbers {
            Numbers::Whole(field) => put_field(field, numbers, 0, block),
            Numbers::Split { low, high } => {
                put_field(low, numbers, 0, block);
                put_field(high, numbers, low.bits, block);
            }
            Numbers::Ternary | Numbers::Lattice(_) => unreachable!("no such type is written"),
        }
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
    let mut put = |factors: &Factors, unit: usize, list: Option<(Multiples, usize)>| {
        let half = f16::from_f32_const(factors.units[first_group]);
        block[unit..][..2].copy_from_slice(&half.to_le_bytes());
        if let Some((multiples, first_index)) = list {
            for (group, &multiple) in
                factors.multiples[first_group..][..layout.groups()].iter().enumerate()
            {
                put_multiple(multiples, first_index + group, multiple as i32, block);
            }
        }
    };
    match layout.scales {
        Scales::Half(place) => put(&header.scales, place, None),
        Scales::Multiples { unit: Half::At(unit), multiples } => {
            put(&header.scales, unit, Some((multiples, 0)));
            if let Offsets::Multiples { unit } = layout.offsets {
                put(&header.negated_offsets, unit, Some((multiples, layout.groups())));
            }
        }
        _ => unreachable!("no type with such scales is written"),
    }
}

fn put_multiple(multiples: Multiples, index: usize, multiple: i32, block: &mut [u8]) {
    let mut number = match multiples {
        Multiples::Signed(_) => multiple,
        _ => multiple - multiples.range()[0],
    };
    for bits in multiples.place(index) {
        block[bits.byte] |= ((number & ((1 << bits.width) - 1)) << bits.shift) as u8;
        number >>= bits.width;
    }
}
