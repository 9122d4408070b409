//! Convolutions, against their definition in f64.

use packmat_kernels::{Activation, Channels, Convolution, Engine, Product, Rows, RowsMut};
use packmat_tensor::{Matrix, bf16};

use crate::dense::MODES;
use crate::{each_dense_family, gaussian, relative_rms, targets};

#[derive(Clone, Copy, Debug)]
struct Case {
    images: usize,
    channels: usize,
    size: [usize; 2],
    kernel: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
}

const PLAIN: Case = Case {
    images: 2,
    channels: 32,
    size: [5, 6],
    kernel: [1, 1],
    stride: [1, 1],
    padding: [0, 0],
    dilation: [1, 1],
};

impl Case {
    fn convolution(self) -> Convolution<2> {
        Convolution::new(self.size, self.kernel)
            .stride(self.stride)
            .padding(self.padding)
            .dilation(self.dilation)
    }

    fn cols(self) -> usize {
        self.channels * self.kernel[0] * self.kernel[1]
    }

    fn pixels(self) -> usize {
        self.size[0] * self.size[1]
    }

    /// Both have their channels first.
    fn by_definition(self, x: &[f32], filters: &[f32]) -> Vec<f64> {
        let Self { size, kernel, stride, padding, dilation, .. } = self;
        let places = |d: usize| {
            let last = size[d] + 2 * padding[d] - dilation[d] * (kernel[d] - 1);
            (0..last).step_by(stride[d])
        };
        let mut y = Vec::new();
        for image in x.chunks(self.channels * self.pixels()) {
            for filter in filters.chunks(self.cols()) {
                for corner in places(0).flat_map(|top| places(1).map(move |left| [top, left])) {
                    let term = |(at, &weight): (usize, &f32)| {
                        let tap = [at / kernel[1] % kernel[0], at % kernel[1]];
                        let [row, col] = [0, 1]
                            .map(|d| (corner[d] + tap[d] * dilation[d]).wrapping_sub(padding[d]));
                        let channel = at / kernel[1] / kernel[0];
                        let is_inside = row < size[0] && col < size[1];
                        is_inside.then(|| {
                            f64::from(weight)
                                * f64::from(image[(channel * size[0] + row) * size[1] + col])
                        })
                    };
                    y.push(filter.iter().enumerate().filter_map(term).sum());
                }
            }
        }
        y
    }

    /// The same, computed with the channels as given.
    fn run(
        self,
        engine: &mut Engine<'_>,
        product: Product<'_>,
        x: &[f32],
        channels: Channels,
    ) -> Vec<f32> {
        let convolution = self.convolution().channels(channels);
        let [filters, _] = product.shape();
        let outputs = convolution.output_size().unwrap().iter().product();
        let mut y = vec![f32::NAN; self.images * filters * outputs];
        let mut convolve = |x: &[f32], x_width, y_width| {
            let output = product.to(RowsMut::new(&mut y, y_width).unwrap());
            engine.convolve(Rows::new(x, x_width).unwrap(), &convolution, output).unwrap();
        };
        if channels == Channels::First {
            convolve(x, self.pixels(), outputs);
            return y;
        }
        convolve(&each_transposed(x, [self.channels, self.pixels()]), self.channels, filters);
        each_transposed(&y, [outputs, filters])
    }
}

fn each_transposed(matrices: &[f32], [rows, cols]: [usize; 2]) -> Vec<f32> {
    let each = matrices.chunks(rows * cols);
    each.flat_map(|matrix| (0..rows * cols).map(move |at| matrix[at % rows * cols + at / rows]))
        .collect()
}

#[test]
fn strides_paddings_and_dilations_in_every_family() {
    for case in [
        PLAIN,
        Case { kernel: [3, 3], padding: [1, 1], ..PLAIN },
        Case {
            channels: 16,
            kernel: [2, 3],
            stride: [2, 1],
            padding: [0, 4],
            dilation: [3, 2],
            ..PLAIN
        },
        // Some patches lie wholly in the padding, and there are more than one part has.
        Case { images: 1, size: [33, 12], stride: [2, 1], padding: [2, 2], ..PLAIN },
    ] {
        let x = gaussian(case.images * case.channels * case.pixels(), 1.0, 1);
        for filters in each_dense_family([19, case.cols()]) {
            let expected = case.by_definition(&x, &filters.to_f32().unwrap());
            for (target, (precision, bound)) in targets().zip(MODES.into_iter().cycle()) {
                let product = Product::of(&filters).unwrap().target(target).precision(precision);
                for channels in [Channels::First, Channels::Last] {
                    let y = case.run(&mut Engine::new(), product, &x, channels);
                    assert!(
                        relative_rms(&y, &expected) < bound,
                        "{case:?}, {channels:?}, {product:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_signal_in_bf16_is_added_with_a_bias_and_an_activation() {
    let case = Case {
        channels: 3,
        size: [1, 50],
        kernel: [1, 5],
        stride: [1, 2],
        padding: [0, 2],
        ..PLAIN
    };
    let x = Vec::from_iter(gaussian(2 * 3 * 50, 1.0, 1).into_iter().map(bf16::from_f32));
    let [filters, bias] = [20 * 15, 20].map(|len| gaussian(len, 1.0, 2));
    let product = Product::new(Matrix::new(&filters, 20, 15).unwrap())
        .bias(&bias)
        .activation(Activation::Relu);
    let mut y = vec![bf16::ONE; 2 * 20 * 25];
    let convolution = Convolution::new([50], [5]).stride([2]).padding([2]);
    let output = product.added_to(RowsMut::new(&mut y, 25).unwrap());
    Engine::new().convolve(Rows::new(&x, 50).unwrap(), &convolution, output).unwrap();

    let widen = |values: &[bf16]| Vec::from_iter(values.iter().map(|value| value.to_f32()));
    let sums = case.by_definition(&widen(&x), &filters).into_iter().enumerate();
    let expected = sums.map(|(at, sum)| 1.0 + (sum + f64::from(bias[at / 25 % 20])).max(0.0));
    assert!(relative_rms(&widen(&y), &Vec::from_iter(expected)) < 3e-3);
}

#[test]
#[cfg(not(target_arch = "wasm32"))]
fn few_patches_and_many_are_shared() {
    for (images, filters) in [(1, 600), (13, 100)] {
        let case = Case { images, size: [7, 7], ..PLAIN };
        let x = gaussian(images * case.channels * case.pixels(), 1.0, 1);
        let values = gaussian(filters * case.cols(), 1.0, 2);
        let product = Product::new(Matrix::new(&values, filters, case.cols()).unwrap());
        for channels in [Channels::First, Channels::Last] {
            let (y, _) = crate::sharing::check_sharing(|mut engine| {
                case.run(&mut engine, product, &x, channels)
            });
            assert!(relative_rms(&y, &case.by_definition(&x, &values)) < 1e-6);
        }
    }
}

#[test]
fn settings_that_do_not_fit_are_refused() {
    let ones = [1.0f32; 12];
    let product = Product::new(Matrix::new(&ones[..6], 1, 6).unwrap());
    let fitting = Convolution::new([6], [3]);
    for (convolution, cause) in [
        (fitting.stride([0]), "at least 1"),
        (fitting.dilation([3]), "does not fit"),
        (fitting.dilation([usize::MAX]), "does not fit"),
        (fitting.padding([usize::MAX]), "does not fit"),
        (fitting.padding([1]), "the output"),
        (fitting.channels(Channels::Last), "each image must be [6, 2]"),
        (Convolution::new([6], [4]), "4 taps"),
        (Convolution::new([6], [2]), "each image must be [3, 6]"),
    ] {
        let mut y = [0.0; 4];
        let output = product.to(RowsMut::new(&mut y, 4).unwrap());
        let message = Engine::new()
            .convolve(Rows::new(&ones, 6).unwrap(), &convolution, output)
            .unwrap_err()
            .to_string();
        assert!(message.contains(cause) && y == [0.0; 4], "{message}");
    }
}
