//! Looking NUQ's indices up, as f32 and as integers.
//!
//! A vector of 16 lanes holds all the centres, and one permutation looks them up. Narrower targets
//! look up the low and the high byte of each, and zip the two.

use packmat_simd::{MAX_LANES, ROUNDER, Simd};

use super::{CENTRES, GROUP, Nuq};
use crate::Codec;
use crate::sfp::{self, SHRUNK_BY};
use crate::vector::{Format, four, split_bf16};

/// A group's centres in both forms. A target uses one, and the compiler drops the other.
#[derive(Clone, Copy)]
pub struct Centres<S: Simd> {
    lanes: S::Int,
    planes: [S::Table; 2],
}

impl<S: Simd> Centres<S> {
    const IN_LANES: bool = S::LANES == CENTRES;

    #[inline(always)]
    fn zip_planes(self, s: S, indices: S::Int) -> [S::Int; 2] {
        s.zip_u8(s.lookup(self.planes[0], indices), s.lookup(self.planes[1], indices))
    }
}

impl Format for Nuq {
    const CODEC: Codec = Codec::Nuq;
    const BITS: usize = 4;
    const GROUP: usize = GROUP;
    const HEADER_BYTES: usize = CENTRES;
    type Header<S: Simd> = Centres<S>;

    #[inline(always)]
    fn header<S: Simd>(s: S, group: &[u8]) -> Centres<S> {
        Centres {
            lanes: s.as_int(s.mul(sfp::load_shrunk(s, group), s.splat(SHRUNK_BY))),
            planes: s.map_table(
                &group[..CENTRES].as_chunks().0[0],
                #[inline(always)]
                |bytes| sfp::to_bf16_planes(s, bytes),
            ),
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(s: S, centres: Centres<S>, bytes: &[u8]) -> [S::F32; 4] {
        let pairs = s.load_i8_as_i16(bytes);
        let even = s.and(pairs, s.splat_u32(0x000F_000F));
        let odd = s.and(s.shl_u32(pairs, 4), s.splat_u32(0x0F00_0F00));
        split_bf16(s, centres.zip_planes(s, s.deal_u8(s.or(even, odd))))
    }

    #[inline(always)]
    fn decode_shuffled<S: Simd>(s: S, centres: Centres<S>, bytes: &[u8]) -> [S::F32; 4] {
        if !Centres::<S>::IN_LANES {
            return split_bf16(s, centres.zip_planes(s, s.load_nibbles(bytes)));
        }
        let quads = s.load_u16_as_u32(bytes);
        four(
            #[inline(always)]
            |i| s.permute(s.as_f32(centres.lanes), s.shr_u32(quads, 4 * i as u8)),
        )
    }

    #[inline(always)]
    fn shuffled_position<S: Simd>(index: usize) -> usize {
        if Centres::<S>::IN_LANES {
            return index % S::LANES * 4 + index / S::LANES;
        }
        let (byte, half) = (S::zipped_position(index), 2 * S::LANES);
        2 * (byte % half) + byte / half
    }
}

/// For the code of a group's largest magnitude: what turns shrunk centres into integers, and the
/// value of the integer 1.
static SCALES: [[f32; 2]; 128] = {
    let mut scales = [[0.0; 2]; 128];
    let mut code = 0;
    while code < 128 {
        let binade = f32::from_bits(sfp::value(code as u8).to_bits() & 0x7F80_0000);
        // Every SFP value is a multiple of 2^-25.
        let unit = (binade / (INTEGER_LIMIT / 2) as f32).max(1.0 / (1 << 25) as f32);
        scales[code] = [SHRUNK_BY / unit, unit];
        code += 1;
    }
    scales
};

const INTEGER_LIMIT: u32 = 1 << 13;

/// Repeats the low halves of 16 lanes twice over, since a permutation of u16 reads five bits.
const LOW_HALVES: [u16; 2 * MAX_LANES] = {
    let mut indices = [0; 2 * MAX_LANES];
    let mut i = 0;
    while i < indices.len() {
        indices[i] = (2 * (i % CENTRES)) as u16;
        i += 1;
    }
    indices
};

/// A group's centres rounded to i16. Those within a factor of 512 of the largest stay exact.
#[derive(Clone, Copy)]
pub struct IntegerCentres<S: Simd> {
    centres: Centres<S>,
    unit: f32,
}

impl<S: Simd> IntegerCentres<S> {
    /// Every magnitude is below this.
    pub const LIMIT: u32 = INTEGER_LIMIT;

    /// Reads the header at the start of `group`.
    #[inline(always)]
    pub fn new(s: S, group: &[u8]) -> Self {
        let codes: &[u8; CENTRES] = &group[..CENTRES].as_chunks().0[0];
        let mut largest = 0;
        for code in codes {
            largest = largest.max(code & 0x7F);
        }
        let [gain, unit] = SCALES[usize::from(largest)];
        let mut rounded = [s.splat_u32(0); CENTRES];
        for v in 0..CENTRES / S::LANES {
            let shrunk = sfp::load_shrunk(s, &codes[v * S::LANES..]);
            rounded[v] = s.as_int(s.mul_add(shrunk, s.splat(gain), s.splat(ROUNDER)));
        }
        let mut planes = [[0; 4 * MAX_LANES]; 2];
        for (plane, bits) in [(0, 0), (1, 8)] {
            for first in (0..CENTRES / S::LANES).step_by(4) {
                let shifted = four(
                    #[inline(always)]
                    |v| s.shr_u32(rounded[(first + v) % (CENTRES / S::LANES)], bits),
                );
                s.store_int(s.narrow_u32(shifted), &mut planes[plane][first * S::LANES..]);
            }
        }
        let centres = Centres {
            lanes: s.permute_u16(rounded[0], s.load_int(&LOW_HALVES)),
            planes: [s.table(&planes[0].as_chunks().0[0]), s.table(&planes[1].as_chunks().0[0])],
        };
        Self { centres, unit }
    }

    /// The value of the integer 1.
    #[inline(always)]
    pub fn unit(self) -> f32 {
        self.unit
    }

    /// The integers of the block at the start of `bytes`, as pairs of i16.
    #[inline(always)]
    pub fn look_up(self, s: S, bytes: &[u8]) -> [S::Int; 2] {
        if !Centres::<S>::IN_LANES {
            return self.centres.zip_planes(s, s.load_nibbles(bytes));
        }
        let (table, pairs) = (self.centres.lanes, s.load_i8_as_i16(bytes));
        [s.permute_u16(table, pairs), s.permute_u16(table, s.shr_u32(pairs, 4))]
    }

    /// Which value of the block lies at `index`, when each vector of pairs is counted as its low
    /// halves and then its high halves.
    #[inline(always)]
    pub fn position(index: usize) -> usize {
        if !Centres::<S>::IN_LANES {
            return Nuq::shuffled_position::<S>(index);
        }
        let (vector, lane) = (index / S::LANES, index % S::LANES);
        4 * lane + vector % 2 * 2 + vector / 2
    }
}
