//! Decoding any range of a stream to memory.

use packmat_simd::Simd;

use super::{MAX_BLOCK, MAX_FRAME_BYTES, StreamFormat, rarely};

/// How [`decode_range`] arranges the values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// As in the stream.
    Kept,
    /// As is cheapest, and times the format's [gain](super::Decoder::gain). That will do for a sum.
    Any,
}

/// Decodes `out.len()` values from value `start` of a stream, times `scale`.
#[inline(always)]
pub fn decode_range<S: Simd, F: StreamFormat>(
    s: S,
    bytes: &[u8],
    start: usize,
    scale: f32,
    order: Order,
    out: &mut [f32],
) {
    range::<S, F, false>(s, bytes, start, scale, order, out);
}

/// Adds `factor` times the values from `start` on to `out`, straight from the registers.
#[inline(always)]
pub fn add_range<S: Simd, F: StreamFormat>(
    s: S,
    bytes: &[u8],
    start: usize,
    factor: f32,
    out: &mut [f32],
) {
    range::<S, F, true>(s, bytes, start, factor, Order::Kept, out);
}

#[inline(always)]
fn range<S: Simd, F: StreamFormat, const ADDS: bool>(
    s: S,
    bytes: &[u8],
    start: usize,
    scale: f32,
    order: Order,
    mut out: &mut [f32],
) {
    let frame = F::GEOMETRY.frame(S::LANES);
    let mut offset = F::GEOMETRY.group_offset(start);
    let mut skipped = F::GEOMETRY.place_in_group(start);
    while !out.is_empty() {
        let (done, frames);
        if skipped == 0 && out.len() >= frame.len {
            frames = out.len() / frame.len;
            (done, out) = out.split_at_mut(frames * frame.len);
            // Multiplying by 1 would take time, and change the bits of a signalling NaN.
            if scale == 1.0 && !ADDS {
                whole_frames::<S, F, ADDS>(s, &bytes[offset..], None, order, done);
            } else {
                whole_frames::<S, F, ADDS>(s, &bytes[offset..], Some(scale), order, done);
            }
        } else {
            frames = 1;
            (done, out) = out.split_at_mut(out.len().min(frame.len - skipped));
            let scale = if order == Order::Any { scale * F::gain::<S>() } else { scale };
            part_of_frame::<S, F, ADDS>(s, &bytes[offset..], skipped, scale, done);
        }
        offset += frames * frame.bytes;
        skipped = 0;
    }
}

#[inline(always)]
fn whole_frames<S: Simd, F: StreamFormat, const ADDS: bool>(
    s: S,
    bytes: &[u8],
    scale: Option<f32>,
    order: Order,
    out: &mut [f32],
) {
    let frame = F::GEOMETRY.frame(S::LANES);
    for (from, to) in bytes.chunks_exact(frame.bytes).zip(out.chunks_exact_mut(frame.len)) {
        let header = F::header(s, from);
        for block in 0..frame.blocks {
            let values = match order {
                Order::Kept => F::decode_in_order(s, header, from, block),
                Order::Any => F::decode(s, header, from, block),
            };
            store_block::<S, ADDS>(s, values, scale, &mut to[block * 4 * S::LANES..]);
        }
    }
}

/// Decodes the values of one frame from `skipped` on. The stream may end inside the frame.
#[inline(always)]
fn part_of_frame<S: Simd, F: StreamFormat, const ADDS: bool>(
    s: S,
    bytes: &[u8],
    skipped: usize,
    scale: f32,
    mut out: &mut [f32],
) {
    let frame = F::GEOMETRY.frame(S::LANES);
    let block_len = 4 * S::LANES;
    let scale = (scale != 1.0 || ADDS).then_some(scale);
    let mut padded;
    let from = if bytes.len() >= frame.bytes {
        &bytes[..frame.bytes]
    } else {
        rarely();
        padded = [0; MAX_FRAME_BYTES];
        padded[..bytes.len()].copy_from_slice(bytes);
        &padded[..frame.bytes]
    };
    let header = F::header(s, from);
    let mut unwanted = skipped % block_len;
    for block in skipped / block_len..frame.blocks {
        let values = F::decode_in_order(s, header, from, block);
        let to;
        (to, out) = out.split_at_mut(out.len().min(block_len - unwanted));
        if to.len() == block_len {
            store_block::<S, ADDS>(s, values, scale, to);
        } else {
            rarely();
            let mut whole = [0.0; MAX_BLOCK];
            if ADDS {
                whole[unwanted..][..to.len()].copy_from_slice(to);
            }
            store_block::<S, ADDS>(s, values, scale, &mut whole);
            to.copy_from_slice(&whole[unwanted..][..to.len()]);
        }
        if out.is_empty() {
            break;
        }
        unwanted = 0;
    }
}

#[inline(always)]
fn store_block<S: Simd, const ADDS: bool>(
    s: S,
    values: [S::F32; 4],
    scale: Option<f32>,
    to: &mut [f32],
) {
    for v in 0..4 {
        let to = &mut to[v * S::LANES..];
        let value = match scale {
            Some(scale) if ADDS => s.mul_add(values[v], s.splat(scale), s.load(to)),
            Some(scale) => s.mul(values[v], s.splat(scale)),
            None => values[v],
        };
        s.store(value, to);
    }
}
