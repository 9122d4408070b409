//! Giving the kernels whole vectors of rows.

use std::ops::Range;

use packmat_codecs::ggml::GgmlMatrix;

use crate::scratch::with_scratch;

/// Some rows of a matrix, perhaps followed by rows of zeros.
pub(super) struct PaddedRows<'a> {
    /// Without the zeros.
    pub(super) rows: Range<usize>,
    /// A whole stride for each row.
    pub(super) bytes: &'a [u8],
    pub(super) stride: usize,
}

/// Calls `work` with multiples of `multiple` rows that cover `rows`. Those that do not make up a multiple
/// are copied.
pub(super) fn in_multiples(
    matrix: &GgmlMatrix<'_>,
    rows: Range<usize>,
    multiple: usize,
    mut work: impl FnMut(PaddedRows<'_>),
) {
    let stride = matrix.stride();
    let bytes = &matrix.bytes()[rows.start * stride..];
    let in_place = rows.len().min(bytes.len() / stride) / multiple * multiple;
    let rest = rows.start + in_place..rows.end;
    if in_place > 0 {
        work(PaddedRows {
            rows: rows.start..rest.start,
            bytes: &bytes[..in_place * stride],
            stride,
        });
    }
    if rest.is_empty() {
        return;
    }
    let row_bytes = matrix.row_bytes();
    with_scratch((multiple * row_bytes).div_ceil(size_of::<f32>()), |scratch| {
        let padded: &mut [u8] = &mut bytemuck::cast_slice_mut(scratch)[..multiple * row_bytes];
        let (copies, zeros) = padded.split_at_mut(rest.len() * row_bytes);
        for (copy, row) in
            copies.chunks_mut(row_bytes).zip(bytes[in_place * stride..].chunks(stride))
        {
            copy.copy_from_slice(&row[..row_bytes]);
        }
        zeros.fill(0);
        work(PaddedRows { rows: rest, bytes: padded, stride: row_bytes });
    });
}
