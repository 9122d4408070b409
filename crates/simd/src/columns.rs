//! Lends threads disjoint rectangles of one row-major buffer, which safe slices cannot express.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use crate::RowOrder;

/// Exclusive access to a range of columns in some rows of a row-major buffer.
#[derive(Debug)]
pub struct Columns<'a, T> {
    first: NonNull<T>,
    rows: usize,
    width: usize,
    stride: usize,
    /// If there is one, row `i` lies `order[i]` strides after `first`. Those places are distinct, and
    /// there is one for each row.
    order: Option<&'a [u32]>,
    buffer: PhantomData<&'a mut [T]>,
}

// SAFETY: a `Columns` is a set of `&mut [T]` that nothing else can reach.
unsafe impl<T: Send> Send for Columns<'_, T> {}

impl<'a, T> Columns<'a, T> {
    /// All the whole rows of `width` values in `buffer`.
    pub fn new(buffer: &'a mut [T], width: usize) -> Self {
        let rows = buffer.len().checked_div(width).unwrap_or(0);
        Self::strided(buffer, rows, width, width)
    }

    /// Rows that start `stride` values apart. It panics if they overlap, or leave the buffer.
    pub fn strided(buffer: &'a mut [T], rows: usize, width: usize, stride: usize) -> Self {
        let end = |last: usize| last.checked_mul(stride)?.checked_add(width);
        let len = rows.checked_sub(1).map_or(Some(0), end);
        assert!(width <= stride && len.is_some_and(|len| len <= buffer.len()));
        let first = NonNull::from(buffer).cast();
        Self { first, rows, width, stride, order: None, buffer: PhantomData }
    }

    /// The same rows in another order. It panics unless that is an order of as many rows, and the first.
    pub fn in_order(self, order: &'a RowOrder) -> Self {
        assert!(self.order.is_none() && order.rows().len() == self.rows);
        Self { order: Some(order.rows()), ..self }
    }

    /// Lends all the columns.
    pub fn whole(&mut self) -> Columns<'_, T> {
        Columns { buffer: PhantomData, ..*self }
    }

    /// Lends those of `columns` that there are.
    pub fn part(&mut self, columns: Range<usize>) -> Columns<'_, T> {
        self.whole().split_at(columns.end).0.split_at(columns.start).1
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The first `column` columns, or all if there are fewer, and the rest.
    pub fn split_at(self, column: usize) -> (Self, Self) {
        let column = column.min(self.width);
        let offset = if self.rows == 0 { 0 } else { column };
        // SAFETY: the row at `first` has `width` values, so this is inside it or just past it.
        let first = unsafe { self.first.add(offset) };
        (Self { width: column, ..self }, Self { first, width: self.width - column, ..self })
    }

    /// The first `row` rows, or all if there are fewer, and the rest.
    pub fn split_at_row(self, row: usize) -> (Self, Self) {
        let row = row.min(self.rows);
        let mut above = Self { rows: row, ..self };
        let mut below = Self { rows: self.rows - row, ..self };
        if let Some(order) = self.order {
            (above.order, below.order) = Some(order.split_at(row)).unzip();
        } else if row < self.rows {
            // SAFETY: that row exists.
            below.first = unsafe { self.first.add(row * self.stride) };
        }
        (above, below)
    }

    /// These columns of one row. Like indexing, it panics if there is no such row.
    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        let [row] = self.rows_from(row);
        row
    }

    /// The same for `N` rows that follow each other.
    #[inline(always)]
    pub fn rows_from<const N: usize>(&mut self, first: usize) -> [&mut [T]; N] {
        assert!(first < self.rows && N <= self.rows - first);
        std::array::from_fn(|index| {
            let place = self.order.map_or(first + index, |order| order[first + index] as usize);
            // SAFETY: the range lies in the borrowed buffer, rows do not overlap, an order names each
            // once, splitting gives each value to one owner only, and the result borrows that owner.
            unsafe {
                let start = self.first.add(place * self.stride);
                NonNull::slice_from_raw_parts(start, self.width).as_mut()
            }
        })
    }
}
