//! Blocks to f32, bit for bit as ggml gives them.
//!
//! Neighbouring blocks are unpacked into the lanes of a vector, and their values are transposed
//! back at the end.

use packmat_simd::{Extras, Kernel, MAX_LANES, Simd, Target};

use super::{Ggml, GgmlMatrix, SPAN, SPAN_VECTORS, SpanParts, StoredSpan, Unpack, e4m3};
use crate::Error;

/// The values of one lane that are decoded at a time: the longest block.
const RECORD: usize = 256;
/// Those values in the widest type.
const MOST_RECORD_BYTES: usize = RECORD / 32 * 34;

/// The range has been checked.
pub(super) fn decode(
    target: Target,
    matrix: &GgmlMatrix<'_>,
    mut start: usize,
    mut out: &mut [f32],
) -> Result<(), Error> {
    let codec = matrix.codec();
    if codec == Ggml::F8_E4M3 {
        target.run(e4m3::Decode { bytes: matrix.bytes(), start, scale: matrix.scale(), out });
        return Ok(());
    }
    let lanes = target.lanes();
    let mut spans = [0.0; RECORD / SPAN * SPAN_VECTORS * MAX_LANES];
    while !out.is_empty() {
        let skipped = start % codec.block_len();
        let wanted = skipped + out.len();
        // Records are no longer than they must be, so that a short run keeps all lanes busy.
        let record_len = wanted.div_ceil(lanes).next_multiple_of(codec.block_len()).min(RECORD);
        let record_bytes = codec.bytes_for(record_len);
        let mut records = &matrix.bytes()[codec.bytes_for(start - skipped)..];
        let mut padded;
        if records.len() < lanes * record_bytes {
            padded = [0; MAX_LANES * MOST_RECORD_BYTES];
            padded[..records.len()].copy_from_slice(records);
            records = &padded;
        }
        let blocks = 0..record_len / codec.block_len();
        Unpack { records, record_bytes, vectors: 1, blocks }.run(target, codec, &mut spans)?;

        let part;
        (part, out) = out.split_at_mut(wanted.min(lanes * record_len) - skipped);
        if part.len() == lanes * record_len {
            target.run(Expand { matrix, spans: &spans, out: part });
        } else {
            let whole = &mut [0.0; MAX_LANES * RECORD][..lanes * record_len];
            target.run(Expand { matrix, spans: &spans, out: whole });
            part.copy_from_slice(&whole[skipped..][..part.len()]);
        }
        start += part.len();
    }
    Ok(())
}

/// Turns unpacked spans into the values of each lane's record.
struct Expand<'a> {
    matrix: &'a GgmlMatrix<'a>,
    spans: &'a [f32],
    out: &'a mut [f32],
}

impl Kernel for Expand<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { matrix, spans, out } = self;
        let layout = matrix.layout();
        let record_len = out.len() / S::LANES;
        // This makes every level a byte with a bias of 128.
        let further_bias = s.splat_u8(128 - layout.bias(S::BYTE_BIAS));
        let tensor_scale = s.splat(matrix.scale());
        for first in (0..record_len).step_by(S::LANES) {
            let span = StoredSpan::new(s, &spans[first / SPAN * StoredSpan::<S>::LEN..]);
            let group = first % SPAN / layout.group_len;
            // Adding -0 changes nothing, not even the sign of a zero.
            let offset = if layout.has_offsets() { span.offset(group) } else { s.splat(-0.0) };
            let mut values = [s.splat(0.0); MAX_LANES];
            for index in 0..S::LANES {
                let place = first % SPAN / S::LANES * S::LANES + index;
                let word = s.add_u8(span.levels(place / 4), further_bias);
                let byte = s.and(s.shr_u32(word, 8 * (place % 4) as u8), s.splat_u32(0xFF));
                let level = s.sub(s.i32_to_f32(byte), s.splat(128.0));
                values[index] = s.mul(s.add(s.mul(span.scale(group), level), offset), tensor_scale);
            }
            s.transpose(&mut values);
            for lane in 0..S::LANES {
                s.store(values[lane], &mut out[lane * record_len + first..]);
            }
        }
    }
}
