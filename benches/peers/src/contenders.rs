//! packmat and the peers that are Rust or BLAS, behind one interface.

use std::time::Duration;

use candle_core::quantized::{GgmlDType, QMatMul, QStorage, QTensor};
use candle_core::{Device, Module, Tensor};
use packmat_benches::inputs::{COLD_BYTES, mapped_copies};
use packmat_benches::{best_seconds, dtype, label};
use packmat_kernels::{Precision, Product, with_ready_threads};
use packmat_tensor::{Encoding, Ggml, Store};

pub const BUDGET: Duration = Duration::from_millis(5);

/// Contenders of about the same bits race each other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Floats,
    Bytes,
    Narrower,
}

impl Width {
    pub fn of(bits: f64) -> Self {
        match bits {
            16.0.. => Self::Floats,
            8.0.. => Self::Bytes,
            _ => Self::Narrower,
        }
    }
}

/// Some products with the same input, over the first `distinct` copies of the weights in turn.
#[derive(Clone, Copy)]
pub struct Round<'a> {
    pub x: &'a [f32],
    pub batch: usize,
    pub products: usize,
    pub distinct: usize,
}

/// Gives the best seconds of a round, and leaves the last product in `y`.
pub type Run = Box<dyn Fn(Round<'_>, &mut [f32]) -> f64>;

pub struct Contender {
    pub library: &'static str,
    pub kind: String,
    pub bits: f64,
    /// The relative error above which its result counts as wrong.
    pub bound: f64,
    pub copies: usize,
    /// What its first rows of weights stand for.
    pub decoded: Vec<f32>,
    pub run: Run,
}

impl Contender {
    /// The peers promise nothing, so this only shows that they computed the product.
    pub const PEER_BOUND: f64 = 0.2;
}

/// Those of packmat's types that have `width`.
pub fn packmat(
    width: Width,
    shape: [usize; 2],
    weights: &[f32],
    precisions: &[Precision],
) -> Vec<Contender> {
    const GGML: [Ggml; 5] = [Ggml::Q8_0, Ggml::Q6_K, Ggml::Q5_K, Ggml::Q4_K, Ggml::Q4_0];
    let fitting = GGML.into_iter().filter(|codec| codec.check_cols(shape[1]).is_ok());
    let has_width = |&codec: &Encoding| Width::of(dtype(codec).size_of(256) as f64 / 32.0) == width;
    let codecs = packmat_benches::codecs().chain(fitting.map(Encoding::from)).filter(has_width);
    codecs
        .flat_map(|codec| {
            packmat_on(codec, &mapped_copies(codec, shape, weights, COLD_BYTES), precisions)
        })
        .collect()
}

/// `store` holds copies of one matrix.
pub fn packmat_on(codec: Encoding, store: &Store, precisions: &[Precision]) -> Vec<Contender> {
    let contender = |&precision: &Precision| {
        let first = &store.entries()[0];
        let store = store.clone();
        Contender {
            library: "packmat",
            kind: label(codec, precision),
            bits: 8.0 * first.stored_bytes() as f64 / first.shape().count() as f64,
            bound: match precision {
                Precision::Exact => 1e-6,
                Precision::Fast => 1e-3,
                _ => 2e-2,
            },
            copies: store.entries().len(),
            decoded: first.to_f32().unwrap(),
            run: Box::new(move |round, y| {
                let products: Vec<_> = store
                    .entries()
                    .iter()
                    .map(|entry| Product::of(entry).unwrap().precision(precision))
                    .collect();
                let mut run = || {
                    (0..round.products)
                        .for_each(|i| products[i % round.distinct].apply(round.x, y).unwrap())
                };
                with_ready_threads(|| best_seconds(BUDGET, &mut run))
            }),
        }
    };
    precisions.iter().map(contender).collect()
}

pub fn candle(dtype: GgmlDType, [rows, cols]: [usize; 2], weights: &[f32]) -> Option<Contender> {
    let first =
        QTensor::quantize(&Tensor::from_slice(weights, (rows, cols), &Device::Cpu).ok()?, dtype)
            .ok()?;
    let bytes = first.data().unwrap();
    let copy = |_| {
        let storage = QStorage::from_data(bytes.clone(), &Device::Cpu, dtype).unwrap();
        QMatMul::from_qtensor(QTensor::new(storage, (rows, cols)).unwrap()).unwrap()
    };
    let copies: Vec<QMatMul> = (0..COLD_BYTES.div_ceil(bytes.len())).map(copy).collect();
    Some(Contender {
        library: "candle",
        kind: format!("{dtype:?}"),
        bits: 8.0 * bytes.len() as f64 / weights.len() as f64,
        bound: Contender::PEER_BOUND,
        copies: copies.len(),
        decoded: first.dequantize(&Device::Cpu).unwrap().flatten_all().unwrap().to_vec1().unwrap(),
        run: Box::new(move |round, y| {
            let x = Tensor::from_slice(round.x, (round.batch, cols), &Device::Cpu).unwrap();
            y.copy_from_slice(
                &copies[0].forward(&x).unwrap().flatten_all().unwrap().to_vec1().unwrap(),
            );
            best_seconds(BUDGET, || {
                (0..round.products)
                    .for_each(|i| drop(copies[i % round.distinct].forward(&x).unwrap()))
            })
        }),
    })
}

/// `y = x·wᵀ` for `[batch, rows, cols]`.
type Sgemm = fn([usize; 3], &[f32], &[f32], &mut [f32]);

pub fn f32_libraries([rows, cols]: [usize; 2], weights: &[f32]) -> [Contender; 2] {
    let copies = std::rc::Rc::new(vec![weights.to_vec(); COLD_BYTES.div_ceil(4 * weights.len())]);
    [("OpenBLAS", openblas as Sgemm), ("gemm", gemm)].map(|(library, multiply)| {
        let copies = copies.clone();
        Contender {
            library,
            kind: "f32".into(),
            bits: 32.0,
            bound: Contender::PEER_BOUND,
            copies: copies.len(),
            decoded: weights.to_vec(),
            run: Box::new(move |round, y| {
                let sizes = [round.batch, rows, cols];
                assert!(round.x.len() == round.batch * cols && y.len() == round.batch * rows);
                let seconds = best_seconds(BUDGET, || {
                    (0..round.products)
                        .for_each(|i| multiply(sizes, round.x, &copies[i % round.distinct], y))
                });
                // OpenBLAS's threads spin on for a while, and would slow the next contender.
                std::thread::sleep(Duration::from_millis(if rayon::current_num_threads() > 1 {
                    100
                } else {
                    0
                }));
                seconds
            }),
        }
    })
}

fn openblas(sizes: [usize; 3], x: &[f32], w: &[f32], y: &mut [f32]) {
    const ROW_MAJOR: i32 = 101;
    const AS_IT_IS: i32 = 111;
    const TRANSPOSED: i32 = 112;
    #[link(name = "openblas")]
    unsafe extern "C" {
        #[rustfmt::skip]
        fn cblas_sgemm(
            order: i32,
            a_form: i32,
            b_form: i32,
            m: i32,
            n: i32,
            k: i32,
            alpha: f32,
            a: *const f32,
            a_stride: i32,
            b: *const f32,
            b_stride: i32,
            beta: f32,
            c: *mut f32,
            c_stride: i32,
        );
    }
    let [m, n, k] = sizes.map(|size| size as i32);
    // SAFETY: the caller has checked that the slices have these sizes.
    unsafe {
        cblas_sgemm(
            ROW_MAJOR,
            AS_IT_IS,
            TRANSPOSED,
            m,
            n,
            k,
            1.0,
            x.as_ptr(),
            k,
            w.as_ptr(),
            k,
            0.0,
            y.as_mut_ptr(),
            n,
        )
    }
}

fn gemm([m, n, k]: [usize; 3], x: &[f32], w: &[f32], y: &mut [f32]) {
    let threads = if rayon::current_num_threads() > 1 {
        gemm::Parallelism::Rayon(0)
    } else {
        gemm::Parallelism::None
    };
    let rows = n as isize;
    let cols = k as isize;
    // SAFETY: the caller has checked that the slices have these sizes.
    unsafe {
        gemm::gemm(
            m,
            n,
            k,
            y.as_mut_ptr(),
            1,
            rows,
            false,
            x.as_ptr(),
            1,
            cols,
            w.as_ptr(),
            cols,
            1,
            0.0,
            1.0,
            false,
            false,
            false,
            threads,
        )
    }
}
