//! Gathering straight to f32.

use packmat_simd::{Kernel, Simd, Target};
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
const INTEGERS: [DType; 6] =
    [DType::UInt8, DType::Int8, DType::UInt16, DType::Int16, DType::UInt32, DType::Int32];
const FLOATS: [DType; 3] = [DType::F16, DType::Bf16, DType::F32];

impl Plan {
    /// Gathers the elements of `padded`, which are `dtype` after any flip of the sign, and writes
    /// their real values to `dense`.
    ///
    /// # Errors
    ///
    /// It fails unless `dtype` is an integer of up to 32 bits, f16, bf16 or f32, of the layout's
    /// element size, and both buffers have the layout's sizes.
    pub fn dequantize(
        &self,
        padded: &[u8],
        dtype: DType,
        quantization: Quantization,
        dense: &mut [f32],
    ) -> Result<(), Error> {
        let is_supported = INTEGERS.contains(&dtype) || FLOATS.contains(&dtype);
        require!(
            is_supported && dtype.bits() == Some(8 * self.element),
            "its elements cannot be dequantized as {dtype}"
        );
        self.check_sizes(padded.len(), dense.len() * self.element)?;

        let target = self.target;
        let mask = self.mask();
        let mut stage = [0; STAGE];
        for piece in &self.gather {
            for index in 0..piece.plane_count() {
                for_each_stage(piece.plane(index), |part| {
                    let len = part.run * part.pixels.count;
                    let pieces = [Piece { first: Plane { to: 0, ..part }, outer: Vec::new() }];
                    target.run(CopyPieces { pieces: &pieces, mask, from: padded, to: &mut stage });
                    let to = &mut dense[part.to / self.element..][..len / self.element];
                    target.run(Convert { dtype, quantization, from: &stage[..len], to, target });
                });
            }
        }
        Ok(())
    }
}

/// Cuts `plane` into parts of one row, each contiguous in the destination and no larger than the stage.
fn for_each_stage(plane: Plane, mut visit: impl FnMut(Plane)) {
    let Plane { run, pixels, rows, .. } = plane;
    let together = if pixels.to == run as isize { (STAGE / run).max(1) } else { 1 };
    let method = if plane.method == Loop::Transpose { Loop::Exact } else { plane.method };
    for row in (0..rows.count).map(|row| rows.advance((plane.from, plane.to), row)) {
        for first in (0..pixels.count).step_by(together) {
            let (from, to) = pixels.advance(row, first);
            let pixels = Axis { count: together.min(pixels.count - first), ..pixels };
            for done in (0..run).step_by(STAGE) {
                let run = STAGE.min(run - done);
                visit(Plane {
                    from: from + done,
                    to: to + done,
                    run,
                    pixels,
                    rows: SINGLE,
                    method,
                });
            }
        }
    }
}

struct Convert<'a> {
    dtype: DType,
    quantization: Quantization,
    from: &'a [u8],
    to: &'a mut [f32],
    target: Target,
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

    #[inline(always)]
    fn floats(self) {
        let codec = self.dtype.codec().expect("all of FLOATS are codecs");
        Stream::new(codec, self.from, self.to.len())
            .and_then(|stream| stream.decode(self.target, self.to))
            .expect("both slices hold as many values");
        let Quantization { zero_point, scale } = self.quantization;
        self.to.iter_mut().for_each(|x| *x = (*x - zero_point as f32) * scale);
    }
}

impl Kernel for Convert<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        match self.dtype {
            DType::UInt8 => self.integers::<u8>(),
            DType::Int8 => self.integers::<i8>(),
            DType::UInt16 => self.integers::<u16>(),
            DType::Int16 => self.integers::<i16>(),
            DType::UInt32 => self.integers::<u32>(),
            DType::Int32 => self.integers::<i32>(),
            _ => self.floats(),
        }
    }
}
