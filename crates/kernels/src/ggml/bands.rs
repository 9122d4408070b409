//! The rows of the weights, a few at a time.

use std::ops::Range;

use packmat_codecs::ggml::GgmlMatrix;

use crate::scratch::with_scratch;

/// Calls `work` with some rows, and with the bytes of whole bands of `band` rows that start with
/// those. Rows that do not fill a band are copied, and followed by rows of zeros.
pub(super) fn in_whole_bands(
    matrix: &GgmlMatrix<'_>,
    band: usize,
    mut work: impl FnMut(Range<usize>, &[u8]),
) {
    let [rows, _] = matrix.shape();
    let in_place = rows / band * band;
    let (whole, rest) = matrix.bytes().split_at(in_place * matrix.row_bytes());
    work(0..in_place, whole);
    if in_place < rows {
        let band_bytes = band * matrix.row_bytes();
        with_scratch(band_bytes.div_ceil(size_of::<f32>()), |scratch| {
            let padded: &mut [u8] = &mut bytemuck::cast_slice_mut(scratch)[..band_bytes];
            padded[..rest.len()].copy_from_slice(rest);
            padded[rest.len()..].fill(0);
            work(in_place..rows, padded);
        });
    }
}
