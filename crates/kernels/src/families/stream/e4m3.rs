//! ggml's plain 8-bit floats, which are multiplied as a stream.

use packmat_codecs::ggml::{E4m3, GgmlMatrix};
use packmat_simd::Target;
use packmat_tensor::DType;

use super::InStream;
use super::operand::Operand;
use super::routes::Routes;

/// A matrix of that type.
#[derive(Clone, Copy, Debug)]
pub(crate) struct E4m3Rows<'a>(pub(crate) GgmlMatrix<'a>);

impl InStream for E4m3Rows<'_> {
    fn operand(&self) -> Operand<'_> {
        let Self(matrix) = self;
        let [rows, cols] = matrix.shape();
        Operand {
            bytes: matrix.bytes(),
            origin: 0,
            rows,
            cols,
            stride: matrix.stride(),
            scale: matrix.scale(),
        }
    }

    fn routes(&self) -> &'static Routes {
        const { &Routes::new::<E4m3>() }
    }

    fn dtype(&self) -> DType {
        DType::Ggml(self.0.codec())
    }

    fn decode_row(&self, target: Target, row: usize, out: &mut [f32]) {
        self.0.decode(target, row * out.len(), out).expect("the row exists");
    }
}
