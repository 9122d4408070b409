//! Layouts given as boxes of a tensor, each stored somewhere.

use std::ops::RangeInclusive;

use packmat_tensor::{MAX_RANK, Shape};

use crate::error::require;
use crate::layout::Region;
use crate::{ElementSize, Error, Layout, MAX_REGIONS};

/// A box of a tensor, stored in row-major order with padding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    /// Its coordinates on each axis.
    pub bounds: Vec<RangeInclusive<i32>>,
    /// For each axis, the elements from one coordinate to the next.
    pub strides: Vec<usize>,
    /// The byte at which its first element starts.
    pub offset: usize,
}

impl Slice {
    /// The smallest box that holds all `slices`, if there are any and they agree in rank.
    pub fn bounding_box(slices: &[Self]) -> Option<Vec<RangeInclusive<i32>>> {
        slices.iter().try_fold(slices.first()?.bounds.clone(), |all, slice| {
            let widened = all
                .iter()
                .zip(&slice.bounds)
                .map(|(a, b)| *a.start().min(b.start())..=*a.end().max(b.end()));
            (all.len() == slice.bounds.len()).then(|| widened.collect())
        })
    }
}

fn lengths(bounds: &[RangeInclusive<i32>]) -> Result<Vec<usize>, Error> {
    require!((1..=MAX_RANK).contains(&bounds.len()), "a box has {} axes", bounds.len());
    require!(
        !bounds.iter().any(RangeInclusive::is_empty),
        "the box {bounds:?} ends before it starts"
    );
    Ok(bounds
        .iter()
        .map(|axis| (axis.end().abs_diff(*axis.start()) as usize).saturating_add(1))
        .collect())
}

impl Layout {
    /// A buffer of `padded_bytes` whose `slices` cover the box `bounds` exactly.
    ///
    /// # Errors
    ///
    /// It fails if the slices overlap, leave a gap, reach outside the box or the buffer, or are
    /// more than [`MAX_REGIONS`].
    pub fn sliced(
        bounds: &[RangeInclusive<i32>],
        slices: &[Slice],
        element: ElementSize,
        padded_bytes: usize,
    ) -> Result<Self, Error> {
        let shape = Shape::new(lengths(bounds)?)?;
        require!(slices.len() <= MAX_REGIONS, "it has more than {MAX_REGIONS} slices");
        let mut regions = Vec::new();
        let mut covered = 0;
        for (index, slice) in slices.iter().enumerate() {
            let len = lengths(&slice.bounds)?;
            let strides = &slice.strides;
            require!(
                len.len() == shape.len() && strides.len() == shape.len(),
                "slice {index} has another rank"
            );
            let pairs = || slice.bounds.iter().zip(bounds);
            require!(
                pairs().all(|(part, all)| all.contains(part.start()) && all.contains(part.end())),
                "slice {index} lies outside the shape"
            );
            let inner_extent = |axis: usize| {
                strides.get(axis + 1).map_or(1, |stride| stride.saturating_mul(len[axis + 1]))
            };
            require!(
                (0..len.len()).all(|axis| strides[axis] >= inner_extent(axis)),
                "the strides {strides:?} of slice {index} are too small"
            );
            require!(
                slice.offset.is_multiple_of(element as usize),
                "slice {index} starts inside an element"
            );
            for (earlier, other) in slices[..index].iter().enumerate() {
                let apart = slice
                    .bounds
                    .iter()
                    .zip(&other.bounds)
                    .any(|(a, b)| a.end() < b.start() || b.end() < a.start());
                require!(apart, "slices {earlier} and {index} overlap");
            }
            covered += len.iter().product::<usize>();
            regions.push(Region {
                start: pairs()
                    .map(|(part, all)| part.start().abs_diff(*all.start()) as usize)
                    .collect(),
                len,
                strides: strides.iter().map(|&stride| stride as i128).collect(),
                offset: (slice.offset / element as usize) as i128,
            });
        }
        require!(
            covered == shape.count(),
            "its slices cover {covered} of {} elements",
            shape.count()
        );
        Self::from_regions(shape, element, padded_bytes, regions)
    }
}
