//! Gathering straight to f32.

use packmat_simd::{Kernel, Simd};
use packmat_tensor::{DType, Stream};

use crate::copy::CopyPieces;
use crate::error::require;
use crate::piece::{Axis, Loop, Piece, Plane, SINGLE};
use crate::{Error, Plan};

/// What elements stand for: `(element - zero_point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantization {
    /// The element that stands for 0, after any flip of the sign.
    pub zero_point: i64,
    /// The value of one step.
    pub scale: f32,
}

/// Elements pass through a buffer of this size, which never leaves the first-level cache.
const STAGE: usize = 4096;

impl Plan {
    /// Gathers the elements of `padded`, which are `dtype` after any flip of the sign, and writes
    /// their real values to `dense`. `dtype` is an integer of up to 32 bits, f16, bf16 or f32.
    pub fn dequantize(
        &self,
        padded: &[u8],
        dtype: DType,
        quantization: Quantization,
        dense: &mut [f32],
    ) -> Result<(), Error> {
        let convert = |from: &[u8], to: &mut [f32]| {
            self.target.run(Convert { dtype, quantization, from, to, plan: self })
        };
        require!(
            dtype.bits() == Some(8 * self.element) && convert(&[], &mut []),
            "its elements cannot be dequantized as {dtype}"
        );
        self.check_sizes(padded.len(), dense.len() * self.element)?;
        let mut stage = [0; STAGE];
        let mask = self.mask();
        let mut staged = |plane: Plane, at: usize| {
            let len = plane.run * plane.pixels.count;
            let pieces = [Piece { first: plane, outer: Vec::new() }];
            self.target.run(CopyPieces { pieces: &pieces, mask, from: padded, to: &mut stage });
            convert(&stage[..len], &mut dense[at / self.element..][..len / self.element]);
        };
        for plane in self
            .gather
            .iter()
            .flat_map(|piece| (0..piece.plane_count()).map(|index| piece.plane(index)))
        {
            let Plane { run, pixels, rows, .. } = plane;
            let together = if pixels.to == run as isize { (STAGE / run).max(1) } else { 1 };
            let method = if plane.method == Loop::Transpose { Loop::Exact } else { plane.method };
            for row in (0..rows.count).map(|row| rows.advance((plane.from, plane.to), row)) {
                for first in (0..pixels.count).step_by(together) {
                    let (from, to) = pixels.advance(row, first);
                    let count = together.min(pixels.count - first);
                    for part in (0..run).step_by(STAGE) {
                        let run = STAGE.min(run - part);
                        let pixels = Axis { count, ..pixels };
                        staged(
                            Plane { from: from + part, to: 0, run, pixels, rows: SINGLE, method },
                            to + part,
                        );
                    }
                }
            }
        }
        Ok(())
    }
}

struct Convert<'a> {
    dtype: DType,
    quantization: Quantization,
    from: &'a [u8],
    to: &'a mut [f32],
    plan: &'a Plan,
}

impl Convert<'_> {
    #[inline(always)]
    fn integers<T: bytemuck::Pod + Into<f64>>(self) {
        let zero = self.quantization.zero_point as f64;
        let scale = f64::from(self.quantization.scale);
        for (to, from) in self.to.iter_mut().zip(self.from.chunks_exact(size_of::<T>())) {
            *to = ((bytemuck::pod_read_unaligned::<T>(from).into() - zero) * scale) as f32;
        }
    }
}

impl Kernel for Convert<'_> {
    /// Whether the type is supported.
    type Output = bool;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> bool {
        match self.dtype {
            DType::UInt8 => self.integers::<u8>(),
            DType::Int8 => self.integers::<i8>(),
            DType::UInt16 => self.integers::<u16>(),
            DType::Int16 => self.integers::<i16>(),
            DType::UInt32 => self.integers::<u32>(),
            DType::Int32 => self.integers::<i32>(),
            dtype => {
                let Some(codec) = dtype.codec().filter(|_| !dtype.is_compressed()) else {
                    return false;
                };
                let decoded = Stream::new(codec, self.from, self.to.len())
                    .and_then(|all| all.decode(self.plan.target, self.to));
                let Quantization { zero_point, scale } = self.quantization;
                self.to.iter_mut().for_each(|x| *x = (*x - zero_point as f32) * scale);
                return decoded.is_ok();
            }
        }
        true
    }
}
