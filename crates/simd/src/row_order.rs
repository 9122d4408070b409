//! An order of rows that is sure to name each once, which [`Columns`](crate::Columns) relies on.

use std::ops::Range;

/// The numbers from 0 up, sorted by a key. Those with the same key stay in rising order.
#[derive(Debug, Default)]
pub struct RowOrder {
    rows: Vec<u32>,
    /// For each key, where its rows end.
    ends: Vec<u32>,
}

impl RowOrder {
    /// Sorts the rows `0..keys.len()`. It panics, and changes nothing, if a key is not below
    /// `key_count` or if the rows are too many for a `u32`.
    pub fn sort(&mut self, keys: &[u32], key_count: usize) {
        assert!(u32::try_from(keys.len()).is_ok());
        assert!(keys.iter().all(|&key| (key as usize) < key_count));
        self.rows.clear();
        self.ends.clear();
        self.ends.resize(key_count, 0);
        keys.iter().for_each(|&key| self.ends[key as usize] += 1);
        // Each end starts as its key's beginning, and moves on with every row that is placed.
        let mut placed = 0;
        for end in &mut self.ends {
            placed += std::mem::replace(end, placed);
        }
        self.rows.resize(keys.len(), 0);
        for (row, &key) in (0..).zip(keys) {
            let end = &mut self.ends[key as usize];
            self.rows[*end as usize] = row;
            *end += 1;
        }
    }

    /// The rows in their order.
    pub fn rows(&self) -> &[u32] {
        &self.rows
    }

    /// For each key in turn, where its rows stand among [`rows`](Self::rows).
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        let starts = [&0].into_iter().chain(&self.ends);
        starts.zip(&self.ends).map(|(&start, &end)| start as usize..end as usize)
    }
}
