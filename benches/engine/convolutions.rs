//! Convolutions, against a product whose patches lie ready in memory.

use packmat_benches::inputs::gaussian;
use packmat_kernels::{Channels, Convolution, Engine, Precision, Product, Rows, RowsMut};
use packmat_tensor::Codec;

use crate::turns::{best_of, copies, on_threads};

/// Layers of ResNet-50: the channels in and out, the side of the image, and that of the kernel.
const LAYERS: [[usize; 4]; 4] =
    [[64, 64, 56, 3], [256, 64, 56, 1], [256, 256, 14, 3], [512, 512, 7, 3]];

pub(crate) fn run() {
    println!(
        "| Convolution in i8, one thread | GOP/s on ready patches | Channels first | Channels last |"
    );
    println!("| --- | --- | --- | --- |");
    for [inputs, outputs, side, kernel] in LAYERS {
        let [pixels, cols] = [side * side, inputs * kernel * kernel];
        let store = copies(Codec::I8.into(), [outputs, cols], 1);
        let product = Product::of(&store.entries()[0]).unwrap().precision(Precision::Int8);
        let convolution = Convolution::new([side; 2], [kernel; 2]).padding([kernel / 2; 2]);
        let patches = gaussian(pixels * cols, 1.0);
        let mut y = vec![0.0; pixels * outputs];
        let seconds: [f64; 3] = on_threads(1, || {
            best_of(50, |contender, _| {
                let (channels, x_width, y_width) = match contender {
                    0 => return product.apply(&patches, &mut y).unwrap(),
                    1 => (Channels::First, pixels, pixels),
                    _ => (Channels::Last, inputs, outputs),
                };
                let image = Rows::new(&patches[..pixels * inputs], x_width).unwrap();
                let output = product.to(RowsMut::new(&mut y, y_width).unwrap());
                Engine::new().convolve(image, &convolution.channels(channels), output).unwrap();
            })
        });
        let [ready, first, last] =
            seconds.map(|seconds| (2 * pixels * cols * outputs) as f64 / seconds / 1e9);
        println!(
            "| {kernel}×{kernel}, {inputs} to {outputs}, on {side}×{side} | {ready:.0} | {first:.0} | {last:.0} |"
        );
    }
}
