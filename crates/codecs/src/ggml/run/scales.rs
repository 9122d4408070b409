//! The scales and the offsets of a run, with a lane for each span.

use packmat_simd::{MAX_LANES, Simd};

use super::gather::{Gather, QUAD, Quads, SEGMENT};
use crate::ggml::conversions::{power_of_two, small_float};
use crate::ggml::layout::{Bits, Half, Multiples, Offsets, Scales};
use crate::ggml::{BlockLayout, SPAN, Type};

/// Integers are not shifted down to bit 0 but multiplied up to this one, since a multiplication can move
/// each lane by another distance.
const RAISED_TO: usize = 8;
/// A byte in two's complement goes to the top of its lane instead, which then has its sign.
const TOP_BYTE: usize = 3;

pub(super) const fn gain(layout: &BlockLayout) -> f32 {
    match layout.scales {
        Scales::Multiples { multiples: Multiples::Signed(_), .. } => (1 << (8 * TOP_BYTE)) as f32,
        Scales::Multiples { multiples, .. } => (1 << RAISED_TO) as f32 * multiples.divisor(),
        _ => 1.0,
    }
}

/// Those of each span's first group, or of its second.
#[inline(always)]
pub(super) fn scales<S: Simd, T: Type>(quads: Quads<'_, S, T>, group: usize) -> S::F32 {
    let s = quads.s;
    let sources @ [even, odd] = &const { &sources(&T::LAYOUT, Part::Scales) }[group];
    match T::LAYOUT.scales {
        Scales::Half(place) => halves(quads, Half::At(place)),
        Scales::PowerOfTwo => power_of_two(s, quads.gather(&even.bytes, &odd.bytes)),
        Scales::SmallFloats => small_float(s, quads.gather(&even.bytes, &odd.bytes)),
        Scales::Multiples { unit, multiples } => {
            s.mul(halves(quads, unit), raised_multiples(quads, multiples, sources))
        }
    }
}

#[inline(always)]
pub(super) fn offsets<S: Simd, T: Type>(quads: Quads<'_, S, T>, group: usize) -> S::F32 {
    match (T::LAYOUT.offsets, T::LAYOUT.scales) {
        (Offsets::Multiples { unit }, Scales::Multiples { multiples, .. }) => {
            let sources = &const { &sources(&T::LAYOUT, Part::Offsets) }[group];
            quads.s.mul(halves(quads, Half::At(unit)), raised_multiples(quads, multiples, sources))
        }
        (Offsets::Half(place), _) => halves(quads, Half::At(place)),
        _ => quads.s.splat(0.0),
    }
}

/// An f16 of each span's block.
#[inline(always)]
fn halves<S: Simd, T: Type>(quads: Quads<'_, S, T>, place: Half) -> S::F32 {
    let s = quads.s;
    let mut halves = [0; MAX_LANES];
    for (lane, half) in halves[..S::LANES].iter_mut().enumerate() {
        *half = place.bits(quads.block(lane));
    }
    if const { T::LAYOUT.spans() == 1 } {
        s.f16_by_lane(
            #[inline(always)]
            |lane| halves[lane],
        )
    } else {
        // The compiler sees that neighbours are equal, and broadcasts them.
        s.load_f16(bytemuck::cast_slice(&halves))
    }
}

#[inline(always)]
fn raised_multiples<S: Simd, T: Type>(
    quads: Quads<'_, S, T>,
    multiples: Multiples,
    [even, odd]: &[Source; 2],
) -> S::F32 {
    let s = quads.s;
    let bytes = quads.gather(&even.bytes, &odd.bytes);
    if let Multiples::Signed(_) = multiples {
        return s.i32_to_f32(bytes);
    }
    let bits = s.and(bytes, quads.constant(&even.masks, &odd.masks));
    let [least, _] = multiples.range();
    let least = s.splat_u32((least << RAISED_TO) as u32);
    s.i32_to_f32(s.dot_i16(bits, quads.constant(&even.factors, &odd.factors), least))
}

#[derive(Clone, Copy)]
enum Part {
    Scales,
    Offsets,
}

/// Where a quad has the bits of a number for each span. Each half of a lane gets one byte: that with the
/// number's low bits, and that with any high ones.
#[derive(Clone, Copy)]
struct Source {
    bytes: Gather,
    masks: [u16; SEGMENT / 2],
    /// What puts each half's bits in their place. Offsets are subtracted, so theirs are negative.
    factors: [i16; SEGMENT / 2],
}

/// For each group of a span, those of an even quad and of an odd one.
const fn sources(layout: &BlockLayout, part: Part) -> [[Source; 2]; 2] {
    let mut sources = [[Source { bytes: Gather::ZEROS, masks: [0; _], factors: [0; _] }; 2]; 2];
    let (skipped, sign) = match (part, layout.offsets) {
        (Part::Scales, _) => (0, 1),
        (Part::Offsets, Offsets::Multiples { .. }) => (layout.groups(), -1),
        (Part::Offsets, _) => return sources,
    };
    let mut value = 0;
    while value < 2 * QUAD {
        let source = &mut sources[value % SPAN / layout.group_len][value / QUAD];
        let lane = value % QUAD / SPAN;
        let group = value % layout.block_len / layout.group_len;
        match layout.scales {
            Scales::Half(_) => {}
            Scales::PowerOfTwo | Scales::SmallFloats => {
                source.bytes.take(layout, value, [0, group], 4 * lane);
            }
            Scales::Multiples { multiples: Multiples::Signed(start), .. } => {
                source.bytes.take(layout, value, [start, start + group], 4 * lane + TOP_BYTE);
            }
            Scales::Multiples { multiples, .. } => {
                let places = multiples.place(skipped + group);
                let mut half = 0;
                while half < 2 && places[half].width > 0 {
                    let Bits { byte, shift, width } = places[half];
                    let at = 2 * lane + half;
                    source.bytes.take(layout, value, [multiples.start(), byte], 2 * at);
                    source.masks[at] = ((1 << width) - 1) << shift;
                    let to = RAISED_TO + multiples.lowest_bit() + half * places[0].width;
                    source.factors[at] = sign << (to - shift);
                    half += 1;
                }
            }
        }
        value += layout.group_len;
    }
    sources
}
