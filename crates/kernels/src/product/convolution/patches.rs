//! Copying a few patches out of some images. No more than one panel of them exists at a time.
//!
//! Which pixel each tap of each patch reads is the same in all channels. So that is worked out once, as a
//! list of moves, and the list is then run for each channel.

use std::ops::Range;

use half::{bf16, f16};

use super::{Channels, Convolution};
use crate::float::FloatType;
use crate::rows::AnyRows;
use crate::scratch::with_spare;
use crate::{Error, Float};

/// All patches of all images, in the order of the output's pixels. Each is `[channels, taps]`.
pub(in crate::product) struct Patches<'a> {
    convolution: Convolution<2>,
    images: AnyRows<'a>,
    image_count: usize,
    channels: usize,
    taps: usize,
    output_size: [usize; 2],
}

/// The places of one value in the first channel.
#[derive(Clone, Copy)]
struct Move {
    from: usize,
    to: usize,
}

impl<'a> Patches<'a> {
    /// It fails unless the patches have `width` values.
    pub(super) fn new(
        convolution: Convolution<2>,
        images: AnyRows<'a>,
        width: usize,
    ) -> Result<Self, Error> {
        let output_size = convolution.output_size()?;
        let [vertical, horizontal] = convolution.axes;
        let taps = vertical.kernel.saturating_mul(horizontal.kernel);
        let pixels = vertical.input.saturating_mul(horizontal.input);
        if width == 0 || !width.is_multiple_of(taps) {
            let message = format!(
                "filters of {width} weights are not whole channels of a kernel with {taps} taps"
            );
            return Err(Error::Invalid(message));
        }
        let channels = width / taps;
        let [lines, line_len] = match convolution.channels {
            Channels::First => [channels, pixels],
            Channels::Last => [pixels, channels],
        };
        let [found_lines, found_len] = images.shape();
        if found_len != line_len || !found_lines.is_multiple_of(lines) {
            return Err(Error::Invalid(format!(
                "the shape of the input is [{found_lines}, {found_len}], but each image must be [{lines}, {line_len}]"
            )));
        }
        let image_count = found_lines.checked_div(lines).unwrap_or(0);
        Ok(Self { convolution, images, image_count, channels, taps, output_size })
    }

    /// The images, and the patches of each.
    pub(super) fn counts(&self) -> [usize; 2] {
        [self.image_count, self.output_size[0].saturating_mul(self.output_size[1])]
    }

    pub(in crate::product) fn width(&self) -> usize {
        self.channels * self.taps
    }

    /// Writes some patches to rows that start `stride` apart.
    pub(in crate::product) fn copy(&self, patches: Range<usize>, out: &mut [f32], stride: usize) {
        match self.images.float {
            FloatType::F32 => self.copy_from::<f32>(patches, out, stride),
            FloatType::F16 => self.copy_from::<f16>(patches, out, stride),
            FloatType::Bf16 => self.copy_from::<bf16>(patches, out, stride),
        }
    }

    fn copy_from<T: Float>(&self, patches: Range<usize>, out: &mut [f32], stride: usize) {
        let images = self.images.typed::<T>();
        let (values, line) = (images.values(), images.stride());
        with_spare(|moves: &mut Vec<Move>| {
            self.list_moves(patches.clone(), line, stride, moves);
            if moves.len() < patches.len() * self.taps {
                out.fill(0.0);
            }
            // The inner loop runs along the image's lines.
            match self.convolution.channels {
                Channels::First => {
                    for channel in (0..self.channels).filter(|_| !moves.is_empty()) {
                        let (from, to) =
                            (&values[channel * line..], &mut out[channel * self.taps..]);
                        moves.iter().for_each(|place| to[place.to] = from[place.from].to_f32());
                    }
                }
                Channels::Last => {
                    for &Move { from, to } in moves.iter() {
                        let from = &values[from..][..self.channels];
                        for (to, value) in out[to..].chunks_mut(self.taps).zip(from) {
                            to[0] = value.to_f32();
                        }
                    }
                }
            }
        });
    }

    /// `line` is the distance between two lines of the images. Taps in the padding get no move.
    fn list_moves(&self, patches: Range<usize>, line: usize, stride: usize, moves: &mut Vec<Move>) {
        let [vertical, horizontal] = self.convolution.axes;
        let [height, width] = self.output_size;
        let [image_stride, pixel_stride] = match self.convolution.channels {
            Channels::First => [self.channels * line, 1],
            Channels::Last => [vertical.input * horizontal.input * line, line],
        };
        moves.clear();
        for (index, patch) in patches.enumerate() {
            let [image, row, col] = [patch / width / height, patch / width % height, patch % width];
            for tap_row in 0..vertical.kernel {
                let Some(y) = vertical.source(row, tap_row) else { continue };
                for tap_col in 0..horizontal.kernel {
                    moves.extend(horizontal.source(col, tap_col).map(|x| Move {
                        from: image * image_stride + (y * horizontal.input + x) * pixel_stride,
                        to: index * stride + tap_row * horizontal.kernel + tap_col,
                    }));
                }
            }
        }
    }
}
