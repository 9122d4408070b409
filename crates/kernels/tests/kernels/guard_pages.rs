//! Operands that touch an unreadable page: a stray access kills the test.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use packmat_kernels::aggregate::{RunningSum, WeightedMean};
use packmat_kernels::attention::{
    Attention, Cache, CacheType, Heads, KeysAndValues, Pairs, Rotations,
};
use packmat_kernels::reduce::{Accumulation, dot, sum, sum_of_squares};
use packmat_kernels::{
    Activation, Engine, FixedProduct, Precision, Product, Rows, RowsMut, Target, activation,
};
use packmat_relayout::{ElementSize, Layout, Quantization};
use packmat_tensor::{
    Block, BlockSparse, Bytes, Codec, DType, Entry, Fixed, Matrix, Stream, Trellis,
};

use crate::{gaussian, targets, trellis};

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

    fn copy<T: Pod>(&mut self, values: &[T], at_end: bool) -> &mut [T] {
        let bytes = self.bytes(size_of_val(values), at_end);
        bytes.copy_from_slice(cast_slice(values));
        cast_slice_mut(bytes)
    }
}

/// A fenced copy that owns its pages.
fn fenced_bytes(bytes: &[u8], at_end: bool) -> Bytes {
    let mut fenced = Fenced::new();
    fenced.copy(bytes, at_end);
    let start = GUARD + if at_end { ROOM - bytes.len() } else { 0 };
    Bytes::new(fenced.0).slice(start..start + bytes.len()).unwrap()
}

const SHAPES: [[usize; 2]; 5] = [[1, 1], [3, 67], [4, 128], [3, 192], [3, 257]];

/// Runs `test` on every target, with its buffers at the start of their pages and at the end.
fn at_both_ends(mut test: impl FnMut(Target, bool, &mut [Fenced; 3])) {
    let mut buffers = [0; 3].map(|_| Fenced::new());
    for target in targets() {
        test(target, false, &mut buffers);
        test(target, true, &mut buffers);
    }
}

#[test]
fn codecs_reductions_and_dense_products() {
    at_both_ends(|target, at_end, [first, second, third]| {
        for (&codec, [rows, cols]) in
            Codec::ALL.iter().flat_map(|codec| SHAPES.map(|shape| (codec, shape)))
        {
            let values = second.copy(&gaussian(rows * cols, 0.3, 1), at_end);
            let bytes = first.bytes(codec.stream_bytes(rows * cols), at_end);
            codec.encode(target, values, 1.0, bytes).unwrap();
            let stream = Stream::new(codec, bytes, rows * cols).unwrap();
            stream.decode(target, values).unwrap();
            for way in [Accumulation::F64, Accumulation::Compensated, Accumulation::F32] {
                assert!(dot(target, stream, &*values, way).unwrap() > 0.0);
                assert!(
                    sum_of_squares(target, stream, way) > 0.0
                        && sum(target, stream, way).is_finite()
                );
            }

            let entry =
                Entry::from_bytes("", codec.into(), [rows, cols], fenced_bytes(bytes, at_end))
                    .unwrap();
            WeightedMean::new([rows, cols]).unwrap().target(target).add(&entry, 2.0).unwrap();
            RunningSum::new(DType::F32, [rows, cols]).unwrap().add(&entry).unwrap();

            let matrix = Matrix::new(stream, rows, cols).unwrap();
            Product::new(matrix)
                .target(target)
                .look_up_rows(&[0, rows as u32 - 1], third.copy(&vec![0.0; 2 * cols], at_end))
                .unwrap();
            for (batch, &precision) in [1, 4, 16]
                .into_iter()
                .flat_map(|batch| Precision::ALL.iter().map(move |precision| (batch, precision)))
            {
                let x = second.copy(&vec![1.0; batch * cols], at_end);
                // An outlier, whose weights are read one by one.
                x[cols - 1] = 1e4;
                let y = third.copy(&vec![f32::NAN; batch * rows], at_end);
                Product::new(matrix).precision(precision).target(target).apply(x, y).unwrap();
                assert!(y.iter().all(|y| y.is_finite()));
            }
            for batch in [1, 3] {
                let x = second.copy(&vec![1.0; batch * rows], at_end);
                let y = third.copy(&vec![f32::NAN; batch * cols], at_end);
                Product::untransposed(matrix).target(target).apply(x, y).unwrap();
                assert!(y.iter().all(|y| y.is_finite()));
            }
        }
    });
}

#[test]
fn products_with_rows_that_lie_apart() {
    at_both_ends(|target, at_end, [first, second, third]| {
        for [rows, cols] in SHAPES {
            let ones = vec![1.0; rows * cols];
            let bias = third.copy(&vec![2.0; rows], at_end);
            let product = Product::new(Matrix::new(&ones[..], rows, cols).unwrap()).bias(bias);
            // Two rows, with one value between them.
            let x = first.copy(&vec![1.0; 2 * cols + 1], at_end);
            let y = second.copy(&vec![0.0; 2 * rows + 1], at_end);
            let x = Rows::strided(x, [2, cols], cols + 1).unwrap();
            let results = RowsMut::strided(y, [2, rows], rows + 1).unwrap();
            product.target(target).add_to_rows(x, results).unwrap();
            assert_eq!([y[0], y[rows], y[2 * rows]], [cols as f32 + 2.0, 0.0, cols as f32 + 2.0]);
        }
    });
}

#[test]
fn trellis_products() {
    at_both_ends(|target, at_end, [first, second, _]| {
        for (&codec, [rows, cols]) in
            Trellis::ALL.iter().zip([[1, 3], [17, 67], [3, 257], [16, 64]])
        {
            let (geometry, bytes) = trellis::random_bytes(codec, rows, cols);
            let entry = trellis::entry_of(geometry, fenced_bytes(&bytes, at_end));
            let product = Product::of(&entry).unwrap().target(target);
            product.look_up_rows(&[rows as u32 - 1], first.copy(&vec![0.0; cols], at_end)).unwrap();
            for batch in [1, 3] {
                let x = first.copy(&vec![1.0; batch * cols], at_end);
                let y = second.copy(&vec![f32::NAN; batch * rows], at_end);
                product.apply(x, y).unwrap();
                assert!(y.iter().all(|y| y.is_finite()));
            }
        }
    });
}

#[test]
#[cfg(feature = "gguf")]
fn ggml_products() {
    for codec in crate::ggml::readable() {
        // Whole bands are read in place, and the other rows are copied first.
        for shape @ [rows, cols] in [[64, codec.block_len()], [3, codec.block_len()], [16, 768]] {
            let bytes = crate::ggml::random_bytes(codec, shape);
            at_both_ends(|target, at_end, [first, second, _]| {
                let entry = crate::ggml::entry_of(codec, shape, fenced_bytes(&bytes, at_end));
                let product =
                    Product::of(&entry).unwrap().target(target).precision(Precision::Int8);
                product
                    .look_up_rows(&[0, rows as u32 - 1], first.copy(&vec![0.0; 2 * cols], at_end))
                    .unwrap();
                for batch in [1, crate::ggml::GEMM_BATCH] {
                    let x = first.copy(&vec![1.0; batch * cols], at_end);
                    // An outlier, which gets a term of its own.
                    x[cols - 1] = 1e4;
                    let y = second.copy(&vec![f32::NAN; batch * rows], at_end);
                    product.apply(x, y).unwrap();
                    assert!(y.iter().all(|y| y.is_finite()));
                }
            });
        }
    }
}

#[test]
fn activations() {
    use activation::{exp, gelu, gelu_erf, sigmoid, silu, softmax, tanh};
    at_both_ends(|target, at_end, [first, second, third]| {
        for len in [1, 16, 67] {
            let values = first.copy(&gaussian(len, 1.0, 1), at_end);
            let others = second.copy(&gaussian(len, 1.0, 2), at_end);
            [exp, tanh, sigmoid, gelu, gelu_erf, silu, softmax]
                .iter()
                .for_each(|function| function(target, values));
            activation::rms_norm(target, values, others, 1e-6).unwrap();
            activation::layer_norm(target, values, others, others, 1e-6).unwrap();
            Activation::Silu.gate(target, values, others).unwrap();
            activation::scaled_add(target, values, 0.5, others).unwrap();
            let input = second.copy(&gaussian(3 * len, 1.0, 3), at_end);
            let recurrent = third.copy(&gaussian(3 * len, 1.0, 4), at_end);
            activation::gru_step(target, values, input, recurrent).unwrap();
            assert!(values.iter().all(|value| value.is_finite()));
        }
    });
}

/// A cache owns its memory, so it is what goes in and what comes out that is fenced.
#[test]
fn rotations_and_attention() {
    at_both_ends(|target, at_end, [first, second, _]| {
        for [tokens, len] in SHAPES {
            let x = first.copy(&gaussian(tokens * len, 1.0, 1), at_end);
            let out = second.copy(&vec![f32::NAN; tokens * len], at_end);
            for pairs in [Pairs::Halves, Pairs::Neighbours] {
                let rotations =
                    Rotations::new(pairs, &Rotations::frequencies(100.0, len), 0..tokens).unwrap();
                rotations.apply(target, RowsMut::new(x, len).unwrap(), len).unwrap();
            }
            for kind in [CacheType::F32, CacheType::F16, CacheType::I8] {
                let x = Rows::new(x, len).unwrap();
                let mut cache = Cache::new(kind, 1, len).unwrap();
                cache.push(x, x).unwrap();
                let attention = Attention::causal().target(target);
                attention.apply(x, &cache, RowsMut::new(out, len).unwrap()).unwrap();
                assert!(out.iter().all(|value| value.is_finite()));
            }
            let heads = Heads::side_by_side(Rows::new(x, len).unwrap(), len).unwrap();
            let mask = Rows::strided(&x[x.len() - tokens * tokens..], [tokens; 2], tokens).unwrap();
            let borrowed = KeysAndValues::new(heads, heads).unwrap();
            let job = Attention::full().mask(mask).target(target).job(
                heads,
                borrowed,
                RowsMut::new(out, len).unwrap(),
            );
            Engine::new().attend(&mut [job.unwrap()]);
            assert!(out.iter().all(|value| value.is_finite()));
        }
    });
}

#[test]
fn sparse_products() {
    let format = Fixed::new(3).unwrap();
    let kinds = [DType::F32, DType::Bf16, DType::Fixed16(format)];
    at_both_ends(|target, at_end, [first, second, _]| {
        for ([rows, cols], dtype) in
            SHAPES.into_iter().flat_map(|shape| kinds.map(|dtype| (shape, dtype)))
        {
            let ones = vec![1.0; rows * cols];
            for (block, batch) in
                [(Block::FourByFour, 1), (Block::FourByFour, 6), (Block::OneByOne, 1)]
            {
                let layer = BlockSparse::from_nonzeros(
                    Matrix::new(&ones[..], rows, cols).unwrap(),
                    block,
                    dtype,
                )
                .and_then(|layer| layer.with_bias(&vec![0.0; rows]))
                .unwrap()
                .copied_by(|bytes| fenced_bytes(bytes, at_end));
                let x = first.copy(&vec![1.0; batch * cols], at_end);
                let y = second.copy(&vec![0.0; batch * rows], at_end);
                Product::sparse(&layer).target(target).apply(x, y).unwrap();
                assert!(y.iter().all(|&y| y == cols as f32));
                if dtype.is_compressed() {
                    let x = first.copy(&vec![1; batch * cols], at_end);
                    let y = second.copy(&vec![0; batch * rows], at_end);
                    FixedProduct::new(&layer, format, format)
                        .unwrap()
                        .target(target)
                        .apply(x, y)
                        .unwrap();
                    assert!(y.iter().all(|&y| y == cols as i16));
                }
            }
        }
    });
}

#[test]
fn relayout_plans() {
    at_both_ends(|target, at_end, [first, second, _]| {
        let pixels = [(1, 4), (3, 4), (17, 20), (91, 92)].map(|(depth, pitch)| {
            Layout::strided(
                &[70, depth],
                &[pitch as isize, 1],
                0,
                ElementSize::One,
                69 * pitch + depth,
            )
        });
        let transposes = [1, 2, 4, 8].into_iter().flat_map(|size| {
            [3, 37]
                .map(|cols| Layout::permuted(&[70, cols], &[1, 0], ElementSize::new(size).unwrap()))
        });
        for layout in pixels.into_iter().chain(transposes).map(Result::unwrap) {
            let plan = layout.plan().target(target);
            let count = layout.shape().count();
            let padded = first.bytes(layout.padded_bytes(), at_end);
            let dense = second.bytes(layout.dense_bytes(), at_end);
            plan.to_dense(padded, dense).and_then(|()| plan.to_padded(dense, padded)).unwrap();
            if layout.dense_bytes() == count {
                let unit = Quantization { zero_point: 0, scale: 1.0 };
                let reals = second.copy(&vec![0.0; count], at_end);
                plan.flip_sign(true).dequantize(padded, DType::Int8, unit, reals).unwrap();
            }
        }
    });
}
