//! Convolutions, as products whose inputs are the patches of an image.

mod patches;

pub(super) use patches::Patches;

use super::driver::{Batch, Driver};
use super::inputs::Source;
use super::output::Output;
use crate::Error;
use crate::rows::AnyRows;

/// How a kernel slides over a signal (`D` = 1) or an image (`D` = 2), for
/// [`Engine::convolve`](crate::Engine::convolve). The settings mean what they do in PyTorch.
///
/// ```
/// use packmat_kernels::Convolution;
///
/// let convolution = Convolution::new([224, 224], [7, 7]).stride([2, 2]).padding([3, 3]);
/// assert_eq!(convolution.output_size()?, [112, 112]);
/// # Ok::<(), packmat_kernels::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Convolution<const D: usize> {
    axes: [Axis; D],
    channels: Channels,
}

/// Where an image keeps its channels. The input and the output have them alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Channels {
    /// `[images, channels, height, width]`, as PyTorch has it: a row for each channel of each image.
    #[default]
    First,
    /// `[images, height, width, channels]`: a row for each pixel of each image.
    Last,
}

/// The settings along one dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Axis {
    input: usize,
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

impl Axis {
    /// The height of a signal.
    const FLAT: Self = Self { input: 1, kernel: 1, stride: 1, padding: 0, dilation: 1 };

    fn output(self) -> Result<usize, Error> {
        let Self { input, kernel, stride, padding, dilation } = self;
        if [kernel, stride, dilation].contains(&0) {
            let message =
                "the kernel, the stride and the dilation of a convolution must be at least 1";
            return Err(Error::Invalid(message.into()));
        }
        let padded = padding.checked_mul(2).and_then(|both| both.checked_add(input));
        let covered = (kernel - 1).checked_mul(dilation).and_then(|last| last.checked_add(1));
        let room = padded.zip(covered).and_then(|(padded, covered)| padded.checked_sub(covered));
        room.map(|room| room / stride + 1).ok_or_else(|| {
            Error::Invalid(format!(
                "a kernel of {kernel} with a dilation of {dilation} does not fit a size of {input} with a padding of {padding}"
            ))
        })
    }

    /// Where in the input a tap of the kernel lies for one output, unless that is in the padding.
    #[inline(always)]
    fn source(self, output: usize, tap: usize) -> Option<usize> {
        let padded = output * self.stride + tap * self.dilation;
        padded.checked_sub(self.padding).filter(|&place| place < self.input)
    }
}

impl<const D: usize> Convolution<D> {
    /// For inputs of one size, with a stride and a dilation of 1, no padding, and the channels first.
    pub fn new(input_size: [usize; D], kernel_size: [usize; D]) -> Self {
        const { assert!(D == 1 || D == 2, "a convolution has one dimension or two") };
        let axis = |d: usize| Axis { input: input_size[d], kernel: kernel_size[d], ..Axis::FLAT };
        Self { axes: std::array::from_fn(axis), channels: Channels::First }
    }

    /// The distance between two places of the kernel.
    #[must_use]
    pub fn stride(self, stride: [usize; D]) -> Self {
        Self { axes: std::array::from_fn(|d| Axis { stride: stride[d], ..self.axes[d] }), ..self }
    }

    /// The zeros that stand on either side of the input.
    #[must_use]
    pub fn padding(self, padding: [usize; D]) -> Self {
        Self { axes: std::array::from_fn(|d| Axis { padding: padding[d], ..self.axes[d] }), ..self }
    }

    /// The distance between two taps of the kernel.
    #[must_use]
    pub fn dilation(self, dilation: [usize; D]) -> Self {
        Self {
            axes: std::array::from_fn(|d| Axis { dilation: dilation[d], ..self.axes[d] }),
            ..self
        }
    }

    /// Where the images keep their channels.
    #[must_use]
    pub fn channels(self, channels: Channels) -> Self {
        Self { channels, ..self }
    }

    /// The size of each output.
    ///
    /// # Errors
    ///
    /// It fails if the kernel is larger than the padded input, or if it, the stride or the dilation is 0.
    pub fn output_size(&self) -> Result<[usize; D], Error> {
        let mut size = [0; D];
        for (size, axis) in size.iter_mut().zip(self.axes) {
            *size = axis.output()?;
        }
        Ok(size)
    }

    pub(super) fn in_two_dimensions(&self) -> Convolution<2> {
        let height = if D == 2 { self.axes[0] } else { Axis::FLAT };
        Convolution { axes: [height, self.axes[D - 1]], channels: self.channels }
    }
}

impl Convolution<2> {
    pub(super) fn multiply(
        self,
        driver: &mut Driver<'_>,
        x: AnyRows<'_>,
        output: Output<'_>,
    ) -> Result<(), Error> {
        let Output { factors, destination } = output;
        let [rows, cols] = factors.product.shape();
        factors.check()?;
        factors.iter().try_for_each(|product| product.weights.expect_single())?;
        let patches = Patches::new(self, x, cols)?;
        let [images, pixels] = patches.counts();
        // A batch's results must be one rectangle of the output.
        let (shape, batch_count, batch_len) = match self.channels {
            Channels::First => ([images.saturating_mul(rows), pixels], images, pixels),
            Channels::Last => {
                ([images.saturating_mul(pixels), rows], 1, images.saturating_mul(pixels))
            }
        };
        Error::check_shape("the output", shape, destination.shape())?;
        if shape.contains(&0) {
            return Ok(());
        }

        let source = Source::Patches(patches);
        let batches = (0..batch_count).scan(Some(destination), |rest, batch| {
            let (own, others) = rest.take()?.split_at_line(shape[0] / batch_count);
            *rest = Some(others);
            let destination = if self.channels == Channels::First { own.transposed() } else { own };
            Some(Batch { inputs: batch * batch_len..(batch + 1) * batch_len, factors, destination })
        });
        let cost = factors.cost(batch_len, 0..rows).saturating_mul(batch_count);
        let parts = batch_count * batch_len.div_ceil(factors.part_len(batch_len));
        // A thread that packs a part for itself finds it in its own cache, but each needs several.
        if parts >= 4 * driver.workers.executor.threads_for(cost) {
            driver.run_batches(&source, batches, cost);
        } else {
            for Batch { inputs, factors, destination } in batches {
                driver.run_one_batch(&source, inputs, &mut [Output { factors, destination }]);
            }
        }
        Ok(())
    }
}
