//! The weights, as both routes read them.

use packmat_tensor::Matrix;

/// A matrix as positions in a stream, whose format the caller knows.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    /// The whole stream.
    pub(super) bytes: &'a [u8],
    /// The position of the first value.
    pub(super) origin: usize,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) stride: usize,
    pub(super) scale: f32,
}

impl<'a> Operand<'a> {
    pub(super) fn of(matrix: Matrix<'a>) -> Self {
        let (bytes, origin) = matrix.stream().origin();
        Self {
            bytes,
            origin,
            rows: matrix.rows(),
            cols: matrix.cols(),
            stride: matrix.stride(),
            scale: matrix.stream().scale(),
        }
    }

    /// The position of a row's first value.
    #[inline(always)]
    pub(super) fn start(&self, row: usize) -> usize {
        self.origin + row * self.stride
    }
}
