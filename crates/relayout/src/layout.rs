//! Where each element of a tensor lies in a buffer.

use packmat_tensor::Shape;

use crate::Error;
use crate::error::require;

/// The bytes of one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ElementSize {
    One = 1,
    Two = 2,
    Four = 4,
    Eight = 8,
}

impl ElementSize {
    /// The size with this many bytes.
    ///
    /// # Errors
    ///
    /// It fails unless that is 1, 2, 4 or 8.
    pub fn new(bytes: usize) -> Result<Self, Error> {
        let size = [Self::One, Self::Two, Self::Four, Self::Eight]
            .into_iter()
            .find(|&size| size as usize == bytes);
        size.ok_or_else(|| Error::Layout(format!("elements have 1, 2, 4 or 8 bytes, not {bytes}")))
    }
}

/// A box of the tensor whose elements are evenly spaced in the buffer.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    pub(crate) start: Vec<usize>,
    pub(crate) len: Vec<usize>,
    /// In elements, like `offset`. Wide, so that checking them cannot overflow.
    pub(crate) strides: Vec<i128>,
    pub(crate) offset: i128,
}

/// A checked description of a buffer. Its *dense* form is the row-major tensor of its shape.
#[derive(Clone, Debug)]
pub struct Layout {
    pub(crate) shape: Shape,
    pub(crate) element: ElementSize,
    pub(crate) bytes_per_execution: usize,
    pub(crate) executions: usize,
    /// They cover the shape exactly.
    pub(crate) regions: Vec<Region>,
}

impl Layout {
    /// A view of a buffer of `padded_bytes`. The first element is element `offset` of the buffer,
    /// and `strides` count elements too; they may be negative or zero.
    ///
    /// # Errors
    ///
    /// It fails unless there is a stride for each dimension, and all elements lie inside the
    /// buffer.
    pub fn strided(
        shape: &[usize],
        strides: &[isize],
        offset: usize,
        element: ElementSize,
        padded_bytes: usize,
    ) -> Result<Self, Error> {
        require!(
            shape.len() == strides.len(),
            "{} strides do not fit {} dimensions",
            strides.len(),
            shape.len()
        );
        let strides = strides.iter().map(|&stride| stride as i128).collect();
        let region = Region {
            start: vec![0; shape.len()],
            len: shape.to_vec(),
            strides,
            offset: offset as i128,
        };
        Self::from_regions(Shape::new(shape)?, element, padded_bytes, vec![region])
    }

    /// A row-major buffer of `shape`, seen with its axes in another order: dense axis `i` is the
    /// buffer's axis `axes[i]`. `[1, 0]` transposes, and `[0, 3, 1, 2]` turns NHWC into NCHW.
    ///
    /// # Errors
    ///
    /// It fails unless `axes` has each axis once, and if the shape is past the limits.
    pub fn permuted(shape: &[usize], axes: &[usize], element: ElementSize) -> Result<Self, Error> {
        let shape = Shape::new(shape)?;
        let is_permutation =
            axes.len() == shape.len() && (0..shape.len()).all(|axis| axes.contains(&axis));
        require!(is_permutation, "{axes:?} is not an order of {} axes", shape.len());
        let strides: Vec<isize> =
            axes.iter().map(|&axis| shape[axis + 1..].iter().product::<usize>() as isize).collect();
        let permuted: Vec<usize> = axes.iter().map(|&axis| shape[axis]).collect();
        Self::strided(&permuted, &strides, 0, element, shape.count() * element as usize)
    }

    /// The same layout `executions` times, back to back in both the padded and the dense buffer.
    ///
    /// # Errors
    ///
    /// It fails for 0, and if no buffer could be that large.
    pub fn repeated(self, executions: usize) -> Result<Self, Error> {
        let largest = self
            .padded_bytes()
            .max(self.dense_bytes())
            .max(self.executions)
            .checked_mul(executions);
        require!(
            executions > 0 && largest.is_some_and(|bytes| isize::try_from(bytes).is_ok()),
            "it cannot have {executions} executions"
        );
        Ok(Self { executions: self.executions * executions, ..self })
    }

    pub(crate) fn from_regions(
        shape: Shape,
        element: ElementSize,
        padded_bytes: usize,
        mut regions: Vec<Region>,
    ) -> Result<Self, Error> {
        require!(isize::try_from(padded_bytes).is_ok(), "no buffer has {padded_bytes} bytes");
        regions.retain(|region| !region.len.contains(&0));
        let capacity = (padded_bytes / element as usize) as i128;
        for region in &regions {
            let reaches = region
                .len
                .iter()
                .zip(&region.strides)
                .map(|(&len, stride)| (len as i128 - 1) * stride);
            let first = reaches.clone().fold(region.offset, |sum, reach| sum + reach.min(0));
            let last = reaches.fold(region.offset, |sum, reach| sum + reach.max(0));
            require!(
                first >= 0 && last < capacity,
                "it reaches elements {first} to {last} of a buffer that holds {capacity}"
            );
        }
        Ok(Self { shape, element, bytes_per_execution: padded_bytes, executions: 1, regions })
    }

    /// The dense shape of one execution.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// How many times the layout is repeated.
    pub fn executions(&self) -> usize {
        self.executions
    }

    /// The size of the buffer that this describes, over all executions.
    pub fn padded_bytes(&self) -> usize {
        self.bytes_per_execution * self.executions
    }

    /// The size of the dense form, over all executions.
    pub fn dense_bytes(&self) -> usize {
        self.shape.count() * self.element as usize * self.executions
    }

    /// The byte of the padded buffer at which an element starts, if `index` is inside the shape.
    pub fn position(&self, execution: usize, index: &[usize]) -> Option<usize> {
        if execution >= self.executions || index.len() != self.shape.len() {
            return None;
        }
        let element = self.regions.iter().find_map(|region| {
            (0..index.len()).try_fold(region.offset, |sum, axis| {
                let steps = index[axis]
                    .checked_sub(region.start[axis])
                    .filter(|&steps| steps < region.len[axis])?;
                Some(sum + steps as i128 * region.strides[axis])
            })
        })?;
        Some(execution * self.bytes_per_execution + element as usize * self.element as usize)
    }
}
