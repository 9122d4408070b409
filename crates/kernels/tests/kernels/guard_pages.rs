//! Operands that touch an unreadable page: a stray access kills the test.

use bytemuck::{cast_slice, cast_slice_mut};
use packmat_kernels::reduce::{Accumulation, dot};
use packmat_kernels::{Precision, Product, Target, activation};
use packmat_relayout::{ElementSize, Layout};
use packmat_tensor::{Codec, Matrix, Stream};

use crate::gaussian;

/// A multiple of every page size.
const GUARD: usize = 1 << 16;
const ROOM: usize = 2 * GUARD;

struct Fenced(memmap2::MmapMut);

impl Fenced {
    fn new() -> Self {
        let mut map = memmap2::MmapMut::map_anon(ROOM + 2 * GUARD).unwrap();
        for start in [0, GUARD + ROOM] {
            #[allow(unsafe_code)]
            // SAFETY: the pages belong to this map, and `bytes` never lends them.
            let status = unsafe {
                libc::mprotect(map.as_mut_ptr().add(start).cast(), GUARD, libc::PROT_NONE)
            };
            assert_eq!(status, 0);
        }
        Self(map)
    }

    fn bytes(&mut self, len: usize, at_end: bool) -> &mut [u8] {
        &mut self.0[GUARD + if at_end { ROOM - len } else { 0 }..][..len]
    }

    fn floats(&mut self, values: &[f32], at_end: bool) -> &mut [f32] {
        let bytes = self.bytes(4 * values.len(), at_end);
        bytes.copy_from_slice(cast_slice(values));
        cast_slice_mut(bytes)
    }
}

#[test]
fn nothing_is_touched_outside_the_operands() {
    let [mut first, mut second, mut third] = [0; 3].map(|_| Fenced::new());
    for (target, at_end) in Target::supported().flat_map(|target| [(target, false), (target, true)])
    {
        for (&codec, [rows, cols]) in Codec::ALL
            .iter()
            .flat_map(|codec| [[1, 1], [3, 67], [4, 128], [3, 257]].map(|shape| (codec, shape)))
        {
            let (values, bytes) = (
                second.floats(&gaussian(rows * cols, 0.3, 1), at_end),
                first.bytes(codec.stream_bytes(rows * cols), at_end),
            );
            codec.encode(target, values, 1.0, bytes).unwrap();
            let stream = Stream::new(codec, bytes, rows * cols).unwrap();
            stream.decode(target, values).unwrap();
            assert!(dot(target, stream, &*values, Accumulation::F64).unwrap() > 0.0);
            activation::gelu(target, values);
            activation::softmax(target, values);
            for (batch, precision) in [1, 13]
                .into_iter()
                .flat_map(|batch| [(batch, Precision::Exact), (batch, Precision::Fast)])
            {
                let (x, y) = (
                    second.floats(&vec![1.0; batch * cols], at_end),
                    third.floats(&vec![f32::NAN; batch * rows], at_end),
                );
                Product::new(Matrix::new(stream, rows, cols).unwrap())
                    .precision(precision)
                    .target(target)
                    .apply(x, y)
                    .unwrap();
                assert!(y.iter().all(|y| y.is_finite()));
            }
        }
        for (depth, pitch) in [(1, 4), (3, 4), (17, 20), (91, 92)] {
            let padded = first.bytes(69 * pitch + depth, at_end);
            let plan = Layout::strided(
                &[70, depth],
                &[pitch as isize, 1],
                0,
                ElementSize::One,
                padded.len(),
            )
            .unwrap()
            .plan()
            .target(target);
            let dense = second.bytes(70 * depth, at_end);
            plan.to_dense(padded, dense).and_then(|()| plan.to_padded(dense, padded)).unwrap();
        }
    }
}
