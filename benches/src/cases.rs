//! The kernels and codecs that are timed on every target. ggml's types and attention have races instead.

use std::hint::black_box;

use bytemuck::{cast_slice, cast_slice_mut};
use packmat_kernels::aggregate::WeightedMean;
use packmat_kernels::reduce::{Accumulation, dot, sum};
use packmat_kernels::{FixedProduct, Precision, Product, Target, activation};
use packmat_relayout::{ElementSize, Layout};
use packmat_tensor::{Codec, DType, Entry, Fixed, Tensor};

use crate::inputs::{
    COLD_BYTES, GRU_SHAPE, activations, aligned, gaussian, gru_layer, mapped_copies,
};
use crate::limits::MultiplyAdd;
use crate::{codecs, dtype, label, layouts};

/// What bounds a case.
#[derive(Clone, Copy)]
pub enum Limit {
    /// This many operations, at the target's peak for the instruction.
    Arithmetic(usize, MultiplyAdd),
    /// Moving `bytes`, at the rate at which a buffer of `footprint` is read.
    Read {
        /// What one call moves.
        bytes: usize,
        /// What it touches.
        footprint: usize,
    },
    /// A `memcpy` of this many bytes.
    Copy(usize),
}

/// One call on one target.
pub type Work = Box<dyn FnMut(Target) + Send>;

/// Something to time.
pub struct Case {
    /// Its name.
    pub name: String,
    /// What it counts.
    pub unit: &'static str,
    /// How many of those one call does.
    pub amount: usize,
    /// What bounds it.
    pub limit: Limit,
    /// Builds its operands.
    pub prepare: Box<dyn Fn() -> Work + Send>,
}

fn case<W: FnMut(Target) + Send + 'static>(
    name: String,
    (amount, unit): (usize, &'static str),
    limit: Limit,
    prepare: impl Fn() -> W + Send + 'static,
) -> Case {
    Case { name, unit, amount, limit, prepare: Box::new(move || Box::new(prepare())) }
}

fn reading(bytes: usize) -> Limit {
    Limit::Read { bytes, footprint: bytes }
}

/// All the cases.
pub fn cases() -> Vec<Case> {
    [products(), streams(), elementwise(), sparse(), relayouts()].into_iter().flatten().collect()
}

fn products() -> Vec<Case> {
    const SHAPE: [usize; 2] = [1536, 2304];
    let weights = SHAPE[0] * SHAPE[1];
    let mut cases = Vec::new();
    for (batch, codec) in
        [1, 4, 32, 256].into_iter().flat_map(|batch| codecs().map(move |codec| (batch, codec)))
    {
        let dtype = dtype(codec);
        // In a small batch, only a codec with integers of its own has a use for rounding.
        let rounds = dtype.bits().is_none() || batch > 4;
        for &precision in &Precision::ALL[..if rounds { Precision::ALL.len() } else { 1 }] {
            let bytes = dtype.size_of(weights);
            let flops = 2 * batch * weights;
            let (amount, limit, footprint) = match batch {
                1 | 4 => {
                    ((weights, "weights"), Limit::Read { bytes, footprint: COLD_BYTES }, COLD_BYTES)
                }
                _ => ((flops, "OP"), Limit::Arithmetic(flops, MultiplyAdd::of(precision)), 1),
            };
            cases.push(case(
                format!("product M={batch} {}", label(codec, precision)),
                amount,
                limit,
                move || {
                    let store = mapped_copies(codec, SHAPE, &gaussian(weights, 0.02), footprint);
                    store.verify(&()).unwrap();
                    let x = activations(batch, SHAPE[1]);
                    let mut y = vec![0.0; batch * SHAPE[0]];
                    let mut next = 0;
                    move |target| {
                        next = (next + 1) % store.entries().len();
                        Product::of(&store.entries()[next])
                            .unwrap()
                            .precision(precision)
                            .target(target)
                            .apply(&x, &mut y)
                            .unwrap();
                    }
                },
            ));
        }
    }
    cases
}

/// Short enough for the first-level cache.
const SHORT: usize = 4096;

fn streams() -> Vec<Case> {
    type Operation = fn(Target, &Tensor, &mut [f32], &mut [u8]);
    // Each has a name, the codecs to time it on, and the bytes that it touches beside each value.
    let operations: [(&str, &[Codec], usize, Operation); 6] = [
        ("decode", Codec::ALL, 4, |target, tensor, values, _| {
            tensor.stream().unwrap().decode(target, values).unwrap()
        }),
        ("encode", Codec::ALL, 4, |target, tensor, values, bytes| {
            tensor.dtype().codec().unwrap().encode(target, values, 1.0, bytes).unwrap()
        }),
        ("sum", Codec::ALL, 0, |target, tensor, _, _| {
            _ = black_box(sum(target, tensor.stream().unwrap(), Accumulation::F64))
        }),
        ("dot", Codec::ALL, 4, |target, tensor, x, _| {
            _ = black_box(dot(target, tensor.stream().unwrap(), &*x, Accumulation::F64))
        }),
        ("compensated dot", &[Codec::F32], 4, |target, tensor, x, _| {
            _ = black_box(dot(target, tensor.stream().unwrap(), &*x, Accumulation::Compensated))
        }),
        ("plain dot", &[Codec::F32], 4, |target, tensor, x, _| {
            _ = black_box(dot(target, tensor.stream().unwrap(), &*x, Accumulation::F32))
        }),
    ];
    let mut cases = Vec::new();
    for (name, codecs, other_bytes, operation) in operations {
        for &codec in codecs {
            let limit = reading(codec.stream_bytes(SHORT) + other_bytes * SHORT);
            cases.push(case(format!("{name} {codec}"), (SHORT, "values"), limit, move || {
                let values = gaussian(SHORT, 0.02);
                let tensor = Tensor::encode(codec, [SHORT], &values).unwrap();
                let mut values = aligned(&values);
                let mut bytes = aligned(tensor.bytes());
                move |target| operation(target, &tensor, cast_slice_mut(&mut values), &mut bytes)
            }));
        }
    }
    // Each value is read, and its f64 sum is read and written.
    const LONG: usize = COLD_BYTES / 12;
    cases.push(case(
        "accumulate f32".into(),
        (LONG, "values"),
        Limit::Read { bytes: 20 * LONG, footprint: COLD_BYTES },
        || {
            let entry = Entry::new("", Tensor::from_values([LONG], vec![1f32; LONG]).unwrap());
            let mut mean = WeightedMean::new([LONG]).ok();
            move |target| {
                mean = mean.take().map(|mean| mean.target(target));
                mean.as_mut().unwrap().add(&entry, 0.5).unwrap();
            }
        },
    ));
    cases
}

fn elementwise() -> Vec<Case> {
    type Operation = fn(Target, &mut [f32], &[f32]);
    let operations: [(&str, Operation); 8] = [
        ("exp", |target, values, _| activation::exp(target, values)),
        ("tanh", |target, values, _| activation::tanh(target, values)),
        ("sigmoid", |target, values, _| activation::sigmoid(target, values)),
        ("gelu", |target, values, _| activation::gelu(target, values)),
        ("silu", |target, values, _| activation::silu(target, values)),
        ("softmax", |target, values, _| activation::softmax(target, values)),
        ("rms norm", |target, values, other| {
            activation::rms_norm(target, values, other, 1e-6).unwrap()
        }),
        ("scaled add", |target, values, other| {
            activation::scaled_add(target, values, 0.5, other).unwrap()
        }),
    ];
    let prepare = |operation: Operation| {
        let [source, mut values] = [0; 2].map(|_| aligned(&gaussian(SHORT / 2, 2.0)));
        move |target| {
            values.copy_from_slice(&source);
            operation(target, cast_slice_mut(&mut values), cast_slice(&source));
        }
    };
    operations
        .map(|(name, operation)| {
            case(name.into(), (SHORT / 2, "values"), reading(4 * SHORT), move || prepare(operation))
        })
        .into()
}

fn sparse() -> Vec<Case> {
    let [rows, cols] = GRU_SHAPE;
    let mut cases = Vec::new();
    for batch in [1, 5, 32] {
        let flops = 2 * batch * rows * cols / 16;
        for dtype in [DType::F32, DType::Bf16] {
            cases.push(case(
                format!("sparse M={batch} {dtype}"),
                (flops, "FLOP"),
                Limit::Arithmetic(flops, MultiplyAdd::Floats),
                move || {
                    let layer = gru_layer(dtype, 1.0 / 16.0);
                    let x = gaussian(batch * cols, 1.0);
                    let mut y = vec![0.0; batch * rows];
                    move |target| Product::sparse(&layer).target(target).apply(&x, &mut y).unwrap()
                },
            ));
        }
        cases.push(case(
            format!("sparse M={batch} fixed16"),
            (flops, "FLOP"),
            Limit::Arithmetic(flops, MultiplyAdd::Floats),
            move || {
                let layer = Box::leak(Box::new(gru_layer(
                    DType::Fixed16(Fixed::new(4).unwrap()),
                    1.0 / 16.0,
                )));
                let mut product = FixedProduct::new(
                    layer,
                    Fixed::new(1).unwrap(),
                    Fixed::<i32>::new(13).unwrap(),
                )
                .ok();
                let x = vec![1000; batch * cols];
                let mut y = vec![0; batch * rows];
                move |target| {
                    product = product.take().map(|product| product.target(target));
                    product.as_ref().unwrap().apply(&x, &mut y).unwrap();
                }
            },
        ));
    }
    cases
}

fn relayouts() -> Vec<Case> {
    let all = [
        ("300x300x1", layouts::tiled([300, 300, 1], [12, 4]), false),
        ("300x300x1 signed", layouts::tiled([300, 300, 1], [12, 4]), true),
        ("256x256x3", layouts::tiled([256, 256, 3], [2, 2]), false),
        ("49x65x17", layouts::tiled([49, 65, 17], [4, 4]), false),
        ("1x1917x91", layouts::tiled([1, 1917, 91], [1, 4]), false),
        ("49x65x64", layouts::tiled([49, 65, 64], [4, 4]), false),
        ("49x65x64 signed", layouts::tiled([49, 65, 64], [4, 4]), true),
        ("2x64x64x17 slices", layouts::sliced(), false),
        (
            "4096x4096 f32 transposed",
            Layout::permuted(&[4096, 4096], &[1, 0], ElementSize::Four).unwrap(),
            false,
        ),
        (
            "224x224x3 to planes",
            Layout::permuted(&[1, 224, 224, 3], &[0, 3, 1, 2], ElementSize::One).unwrap(),
            false,
        ),
    ];
    let to_case = |(name, layout, signed): (&str, Layout, bool)| {
        let bytes = layout.dense_bytes();
        case(format!("relayout {name}"), (bytes, "bytes"), Limit::Copy(bytes), move || {
            let padded = aligned(&vec![1u8; layout.padded_bytes()]);
            let mut dense = aligned(&vec![0u8; bytes]);
            let mut plan = Some(layout.plan().flip_sign(signed));
            move |target| {
                plan = plan.take().map(|plan| plan.target(target));
                plan.as_ref().unwrap().to_dense(&padded, &mut dense).unwrap();
            }
        })
    };
    all.map(to_case).into()
}
