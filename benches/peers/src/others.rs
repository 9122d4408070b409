//! The measurements that are not a dense product against a peer.

use std::hint::black_box;
use std::time::Duration;

use packmat_benches::inputs::{GRU_SHAPE, activations, gaussian, gru_layer, mapped_copies};
use packmat_benches::limits::MultiplyAdd;
use packmat_benches::{best_seconds, on_one_thread};
use packmat_kernels::{FixedProduct, Precision, Product, Target};
use packmat_relayout::{ElementSize, Layout};
use packmat_tensor::{Bytes, Codec, DType, Entry, Fixed, Store, StoreWriter, Tensor};
use serde_json::json;

fn report(name: String, value: f64) {
    println!("{}", json!({ "other": { "name": name, "value": value } }));
}

/// The best seconds of each of `count` pieces of work, which take turns.
fn in_turns(count: usize, mut work: impl FnMut(usize)) -> Vec<f64> {
    let mut best = vec![f64::MAX; count];
    for index in (0..count).cycle().take(24 * count) {
        best[index] = best[index]
            .min(best_seconds(Duration::from_millis(60) / count.max(20) as u32, || work(index)));
    }
    best
}

/// Each piece's typical share of the time that all of them take together.
///
/// This tells apart pieces that differ by a few percent. A turn is too short for the machine's speed
/// to change much, and the median ignores the turns in which it does.
fn shares_of_time(count: usize, mut work: impl FnMut(usize)) -> Vec<f64> {
    const TURNS: usize = 101;
    let mut shares = vec![Vec::new(); count];
    for _ in 0..TURNS {
        let seconds: Vec<f64> =
            (0..count).map(|index| best_seconds(Duration::ZERO, || work(index))).collect();
        let total: f64 = seconds.iter().sum();
        for (shares, seconds) in shares.iter_mut().zip(seconds) {
            shares.push(seconds / total);
        }
    }
    let median = |mut shares: Vec<f64>| *shares.select_nth_unstable_by(TURNS / 2, f64::total_cmp).1;
    shares.into_iter().map(median).collect()
}

/// The most that any batch takes longer than a larger one, as the larger's time over its own.
fn cliff(product: &Product<'_>, largest: usize) -> f64 {
    let [rows, cols] = product.shape();
    let x = activations(largest, cols);
    let mut y = vec![0.0; largest * rows];
    let times = shares_of_time(largest, |index| {
        product.apply(&x[..(index + 1) * cols], &mut y[..(index + 1) * rows]).unwrap()
    });
    (0..largest)
        .flat_map(|small| {
            times[small..].iter().map(|large| large / times[small]).collect::<Vec<_>>()
        })
        .fold(1.0, f64::min)
}

fn encode(codec: Codec, [rows, cols]: [usize; 2]) -> Tensor {
    Tensor::encode(codec, [rows, cols], &gaussian(rows * cols, 0.02)).unwrap()
}

/// The precisions against each other, on a matrix of a sentence encoder and at every short batch.
fn precisions() {
    let rows = 1536;
    let cols = 384;
    let x = activations(64, cols);
    let mut y = vec![0.0; 64 * rows];
    for &codec in Codec::ALL {
        let weights = encode(codec, [rows, cols]);
        let product = Product::new(weights.matrix().unwrap());
        let mut least_gain = f64::MAX;
        let mut query_gains = [f64::MAX; 2];
        for batch in 1..=64 {
            let times = shares_of_time(3, |index| {
                product
                    .precision(Precision::ALL[index])
                    .apply(&x[..batch * cols], &mut y[..batch * rows])
                    .unwrap()
            });
            let [exact, fast, int8] = times.try_into().unwrap();
            least_gain = least_gain.min(exact / fast).min(exact.min(fast) / int8);
            if (12..=17).contains(&batch) {
                query_gains = [query_gains[0].min(exact / fast), query_gains[1].min(exact / int8)];
            }
        }
        report(
            format!("1536×384 {codec}, M=1 to 64: a precision against the more exact, at worst"),
            least_gain,
        );
        for (precision, gain) in Precision::ALL[1..].iter().zip(query_gains) {
            report(
                format!("1536×384 {codec}, M=12 to 17: {precision} against exact, at worst"),
                gain,
            );
        }
    }
}

fn dense() {
    for &precision in Precision::ALL {
        let worst = |codec| {
            cliff(
                &Product::new(encode(codec, [1536, 576]).matrix().unwrap()).precision(precision),
                64,
            )
        };
        report(
            format!("M=1 to 64, {precision}: a batch's time over a smaller one's, at worst"),
            Codec::ALL.iter().copied().map(worst).fold(1.0, f64::min),
        );
    }
    let lengths = [(576, 512), (2305, 2304)];
    for (&precision, (straddling, aligned)) in
        Precision::ALL.iter().flat_map(|precision| lengths.map(|pair| (precision, pair)))
    {
        let mut worst = f64::MAX;
        let cases = [Codec::I8, Codec::Nuq]
            .into_iter()
            .flat_map(|codec| [1, 4, 32].map(|batch| (codec, batch)));
        for (codec, batch) in cases {
            let stores = [straddling, aligned]
                .map(|cols| mapped_copies(codec, [9216, cols], &gaussian(9216 * cols, 0.02), 1));
            let x = activations(batch, straddling);
            let mut y = vec![0.0; batch * 9216];
            let seconds = in_turns(2, |index| {
                let product =
                    Product::of(&stores[index].entries()[0]).unwrap().precision(precision);
                product.apply(&x[..batch * product.shape()[1]], &mut y).unwrap();
            });
            worst = worst.min(straddling as f64 / seconds[0] / (aligned as f64 / seconds[1]));
        }
        report(
            format!(
                "Rows of {straddling}, which straddle groups, against {aligned}: {precision}, at worst"
            ),
            worst,
        );
    }
}

/// gemma.cpp's values per second on a machine with this FMA peak.
const GEMMA_CPP_PEAK: f64 = 91e9;
const GEMMA_CPP_ENCODERS: [(Codec, f64); 3] =
    [(Codec::Sfp, 2.4e9), (Codec::I8, 3.0e9), (Codec::Nuq, 1.5e6)];

fn encoders_and_opening(peak: f64) {
    let values = gaussian(4096, 0.02);
    for (codec, theirs) in GEMMA_CPP_ENCODERS {
        let mut bytes = vec![0; codec.stream_bytes(values.len())];
        let seconds =
            in_turns(1, |_| codec.encode(Target::default(), &values, 1.0, &mut bytes).unwrap())[0];
        report(
            format!("Encode {codec}, against gemma.cpp scaled"),
            4096.0 / seconds / (theirs * peak / GEMMA_CPP_PEAK),
        );
    }
    let folder = tempfile::tempdir().unwrap();
    let entry = Entry::new("", Tensor::from_values([512, 512], vec![1f32; 1 << 18]).unwrap());
    let path = folder.path().join("model.sbs");
    let mut writer = StoreWriter::create(&path).unwrap();
    (0..300).for_each(|i| {
        writer
            .add(&entry.clone().renamed(format!("model.layers.{i}.mlp.down_proj.weight")))
            .unwrap()
    });
    writer.commit().unwrap();
    let seconds = in_turns(2, |index| {
        if index == 0 {
            drop(Store::open(&path).unwrap())
        } else {
            drop(Bytes::map(&path).unwrap())
        }
    });
    report(
        "Opening 300 tensors, milliseconds beyond mapping".into(),
        1e3 * (seconds[0] - seconds[1]),
    );
}

fn sparse() {
    // Lyra's own code runs on AVX2.
    let target: Target = "avx2".parse().unwrap_or_default();
    let [rows, cols] = GRU_SHAPE;
    let [floats, halves, fixed] = [DType::F32, DType::Bf16, DType::Fixed16(Fixed::new(4).unwrap())]
        .map(|dtype| gru_layer(dtype, 1.0 / 16.0));
    let integers =
        FixedProduct::new(&fixed, Fixed::new(1).unwrap(), Fixed::<i32>::new(13).unwrap())
            .unwrap()
            .target(target);
    let values = Entry::from_block_sparse("", floats.clone()).to_f32().unwrap();
    let csr = sprs::CsMat::csr_from_dense(
        ndarray::ArrayView2::from_shape((rows, cols), &values).unwrap(),
        0.0,
    );
    for batch in [1, 5] {
        let x = gaussian(batch * cols, 1.0);
        let mut y = vec![0.0; batch * rows];
        let raw = vec![1000; batch * cols];
        let mut raw_y = vec![0; batch * rows];
        let seconds = in_turns(5, |index| match index {
            0 => Product::sparse(&floats).target(target).apply(&x, &mut y).unwrap(),
            1 => Product::sparse(&halves).target(target).apply(&x, &mut y).unwrap(),
            2 => integers.apply(&raw, &mut raw_y).unwrap(),
            3 => MultiplyAdd::Floats.run(target),
            _ => x
                .chunks(cols)
                .zip(y.chunks_mut(rows))
                .for_each(|(x, y)| sprs::prod::mul_acc_mat_vec_csr(csr.view(), x, y)),
        });
        let peak = MultiplyAdd::Floats.operations(target) as f64 / seconds[3];
        for (name, seconds) in ["f32", "bf16", "fixed16"].iter().zip(&seconds) {
            report(
                format!("Sparse {name}, batch {batch}, of the FMA peak on {target}"),
                (2 * batch * rows * cols / 16) as f64 / seconds / peak,
            );
        }
        report(format!("Sparse f32, batch {batch}, against sprs"), seconds[4] / seconds[0]);

        let half_full = gru_layer(DType::Bf16, 0.5);
        let dense = Tensor::encode(Codec::Bf16, GRU_SHAPE, &values).unwrap();
        let products = [Product::new(dense.matrix().unwrap()), Product::sparse(&half_full)];
        let seconds = in_turns(2, |index| products[index].apply(&x, &mut y).unwrap());
        report(
            format!("The density at which sparse bf16 equals dense, batch {batch}"),
            0.5 * seconds[0] / seconds[1],
        );
    }
    report(
        "M=1 to 32, sparse: a batch's time over a smaller one's, at worst".into(),
        cliff(&Product::sparse(&floats), 32).min(cliff(&Product::sparse(&halves), 32)),
    );
}

fn permutation<T: bytemuck::Pod + Default, D: ndarray::Dimension>(
    name: &str,
    array: ndarray::Array<T, D>,
    axes: D,
) {
    let plan =
        Layout::permuted(array.shape(), axes.slice(), ElementSize::new(size_of::<T>()).unwrap())
            .unwrap()
            .plan();
    let view = array.view().permuted_axes(axes);
    let [mut ours, mut theirs] = [0; 2].map(|_| ndarray::Array::<T, D>::default(view.raw_dim()));
    let seconds = in_turns(2, |index| match index {
        0 => plan
            .to_dense(
                bytemuck::cast_slice(array.as_slice().unwrap()),
                bytemuck::cast_slice_mut(ours.as_slice_mut().unwrap()),
            )
            .unwrap(),
        _ => black_box(&mut theirs).assign(&view),
    });
    assert!(
        bytemuck::cast_slice::<_, u8>(ours.as_slice().unwrap())
            == bytemuck::cast_slice::<_, u8>(theirs.as_slice().unwrap())
    );
    report(format!("{name}, against ndarray"), seconds[1] / seconds[0]);
}

pub fn race() {
    on_one_thread(|| {
        let peak = MultiplyAdd::Floats.peak(Target::default());
        precisions();
        dense();
        encoders_and_opening(peak);
        sparse();
        permutation(
            "Transpose 4096×4096 f32",
            ndarray::Array2::from_shape_fn([4096; 2], |(i, j)| (3 * i + j) as f32),
            ndarray::Ix2(1, 0),
        );
        let image = ndarray::Array4::from_shape_fn([1, 224, 224, 3], |(_, y, x, channel)| {
            (y + 3 * x + 7 * channel) as u8
        });
        permutation("Permute 1×224×224×3 u8", image, ndarray::Ix4(0, 3, 1, 2));
    });
}
