//! A compiled layout.

use packmat_simd::Target;

use crate::copy::{CopyPieces, Mask};
use crate::piece::{Axis, Loop, Piece};
use crate::{Error, Layout};

/// The copy loops for a [`Layout`], in both directions.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) gather: Vec<Piece>,
    scatter: Vec<Piece>,
    pub(crate) element: usize,
    padded_bytes: usize,
    dense_bytes: usize,
    flips_sign: bool,
    pub(crate) target: Target,
}

impl Layout {
    /// Compiles the layout.
    pub fn plan(&self) -> Plan {
        let element = self.element as usize;
        let dense_stride = |axis: usize| self.shape[axis + 1..].iter().product::<usize>() * element;
        let mut gather = Vec::new();
        let mut scatter = Vec::new();
        for region in &self.regions {
            // A stride is only known to fit where it is used.
            let moving = (0..self.shape.len()).filter(|&axis| region.len[axis] > 1);
            let axis = |axis: usize| Axis {
                count: region.len[axis],
                from: region.strides[axis] as isize * element as isize,
                to: dense_stride(axis) as isize,
            };
            let mut axes: Vec<Axis> = moving.map(axis).collect();
            axes.push(Axis {
                count: self.executions,
                from: self.bytes_per_execution as isize,
                to: (self.shape.count() * element) as isize,
            });
            let padded = region.offset as usize * element;
            let dense = region
                .start
                .iter()
                .enumerate()
                .map(|(axis, start)| start * dense_stride(axis))
                .sum();
            let reversed =
                axes.iter().map(|axis| Axis { from: axis.to, to: axis.from, ..*axis }).collect();
            scatter.push(Piece::new(dense, padded, element, reversed));
            gather.push(Piece::new(padded, dense, element, axes));
        }
        let padded_bytes = self.padded_bytes();
        let dense_bytes = self.dense_bytes();
        Plan {
            gather,
            scatter,
            element,
            padded_bytes,
            dense_bytes,
            flips_sign: false,
            target: Target::default(),
        }
    }
}

impl Plan {
    /// Whether to invert the top bit of each element, which turns biased integers into signed
    /// ones and back.
    #[must_use]
    pub fn flip_sign(self, flips_sign: bool) -> Self {
        Self { flips_sign, ..self }
    }

    /// Uses another target than the default.
    #[must_use]
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// Whether the padded buffer already starts with the dense form, so that no copy is needed.
    pub fn is_dense(&self) -> bool {
        let in_place = |piece: &Piece| {
            let mut axes = piece.outer.iter().chain([&piece.first.pixels, &piece.first.rows]);
            piece.first.from == piece.first.to && axes.all(|axis| axis.from == axis.to)
        };
        !self.flips_sign && self.gather.iter().all(in_place)
    }

    /// Gathers the elements of `padded` into `dense`.
    ///
    /// # Errors
    ///
    /// It fails unless both buffers have the layout's sizes.
    pub fn to_dense(&self, padded: &[u8], dense: &mut [u8]) -> Result<(), Error> {
        self.check_sizes(padded.len(), dense.len())?;
        self.target_for(&self.gather).run(CopyPieces {
            pieces: &self.gather,
            mask: self.mask(),
            from: padded,
            to: dense,
        });
        Ok(())
    }

    /// Scatters the elements of `dense` into `padded`, and zeroes the padding.
    ///
    /// # Errors
    ///
    /// It fails unless both buffers have the layout's sizes.
    pub fn to_padded(&self, dense: &[u8], padded: &mut [u8]) -> Result<(), Error> {
        self.check_sizes(padded.len(), dense.len())?;
        padded.fill(0);
        self.target_for(&self.scatter).run(CopyPieces {
            pieces: &self.scatter,
            mask: self.mask(),
            from: dense,
            to: padded,
        });
        Ok(())
    }

    /// Only the loops that shuffle gain from 512 bits. The others lose up to a third by them.
    fn target_for(&self, pieces: &[Piece]) -> Target {
        let shuffles =
            |piece: &Piece| matches!(piece.first.method, Loop::ThreeOfFour | Loop::Transpose);
        if pieces.first().is_some_and(shuffles) {
            self.target
        } else {
            self.target.at_most_256_bits()
        }
    }

    pub(crate) fn mask(&self) -> Mask {
        let mut mask = [0; 64];
        if self.flips_sign {
            mask.iter_mut()
                .skip(self.element - 1)
                .step_by(self.element)
                .for_each(|byte| *byte = 0x80);
        }
        mask
    }

    pub(crate) fn check_sizes(&self, padded: usize, dense: usize) -> Result<(), Error> {
        for (buffer, expected, found) in
            [("padded", self.padded_bytes, padded), ("dense", self.dense_bytes, dense)]
        {
            if expected != found {
                return Err(Error::Size { buffer, expected, found });
            }
        }
        Ok(())
    }
}
