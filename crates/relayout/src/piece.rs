//! One region, compiled: its axes merged and ordered, and a copy loop chosen.

/// `count` steps of `from` bytes in the source and `to` in the destination.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis {
    pub(crate) count: usize,
    pub(crate) from: isize,
    pub(crate) to: isize,
}

pub(crate) const SINGLE: Axis = Axis { count: 1, from: 0, to: 0 };

/// How a row of pixels is copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loop {
    /// Each pixel on its own.
    Exact,
    /// One move per pixel, wider than it; the next pixel overwrites the surplus.
    Overlapping,
    /// One byte of every 2, 3 or 4.
    EveryNthByte,
    /// Three bytes of every four.
    ThreeOfFour,
    /// Pixels are neighbours in the destination and rows in the source, so it goes by squares.
    Transpose,
}

/// Pixels of `run` contiguous bytes, in rows, in planes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plane {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) run: usize,
    pub(crate) pixels: Axis,
    pub(crate) rows: Axis,
    pub(crate) method: Loop,
}

#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) first: Plane,
    pub(crate) outer: Vec<Axis>,
}

/// [`Loop::Overlapping`] serves pixels that are closer together than this.
pub(crate) const MAX_PITCH: usize = 1 << 16;
/// An axis shorter than this makes a poor inner loop.
const SHORT: usize = 8;

impl Piece {
    pub(crate) fn new(from: usize, to: usize, element: usize, mut axes: Vec<Axis>) -> Self {
        // Innermost first, in the destination's order. The bytes of an element are one more axis.
        axes.retain(|axis| axis.count > 1);
        axes.sort_by_key(|axis| axis.to.unsigned_abs());
        let mut merged = vec![Axis { count: element, from: 1, to: 1 }];
        for axis in axes {
            let continues = |step: isize, inner: isize, count: usize| {
                inner.checked_mul(count as isize) == Some(step)
            };
            match merged.last_mut() {
                Some(inner)
                    if continues(axis.from, inner.from, inner.count)
                        && continues(axis.to, inner.to, inner.count) =>
                {
                    inner.count *= axis.count;
                }
                _ => merged.push(axis),
            }
        }
        let run = merged.remove(0).count;
        if merged.len() > 1 && merged[0].count < SHORT / 2 && merged[1].count > SHORT {
            merged.swap(0, 1);
        }
        let mut take =
            |index: usize| if index < merged.len() { merged.remove(index) } else { SINGLE };
        let pixels = take(0);
        let step = run as isize;
        let packed = pixels.to == run as isize;
        let across = merged.iter().position(|axis| axis.from == step && axis.count >= SHORT);
        let method = match (run, pixels.from) {
            _ if !packed => Loop::Exact,
            (1, 2..=4) => Loop::EveryNthByte,
            (3, 4) => Loop::ThreeOfFour,
            (1 | 2 | 4 | 8, _) if across.is_some() && pixels.count >= SHORT => Loop::Transpose,
            (..64, from)
                if (step..MAX_PITCH as isize).contains(&from) && !run.is_power_of_two() =>
            {
                Loop::Overlapping
            }
            _ => Loop::Exact,
        };
        let rows = across.filter(|_| method == Loop::Transpose).unwrap_or(0);
        let rows = if rows < merged.len() { merged.remove(rows) } else { SINGLE };
        Self { first: Plane { from, to, run, pixels, rows, method }, outer: merged }
    }

    #[inline(always)]
    pub(crate) fn plane_count(&self) -> usize {
        self.outer.iter().map(|axis| axis.count).product()
    }

    #[inline(always)]
    pub(crate) fn plane(&self, mut index: usize) -> Plane {
        let mut plane = self.first;
        for axis in &self.outer {
            (plane.from, plane.to) = axis.advance((plane.from, plane.to), index % axis.count);
            index /= axis.count;
        }
        plane
    }
}

impl Axis {
    #[inline(always)]
    pub(crate) fn advance(self, (from, to): (usize, usize), steps: usize) -> (usize, usize) {
        (
            from.wrapping_add_signed(self.from * steps as isize),
            to.wrapping_add_signed(self.to * steps as isize),
        )
    }
}
