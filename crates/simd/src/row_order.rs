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
    /// Sorts the rows `0..keys.len()`. Those whose key is not below `key_count` come last, in one more
    /// run. It panics, and changes nothing, if the rows are too many for a `u32`.
    pub fn sort(&mut self, keys: &[u32], key_count: usize) {
        assert!(u32::try_from(keys.len()).is_ok());
        let runs = keys.iter().map(|&key| key_count.min(key as usize));
        self.rows.clear();
        self.ends.clear();
        self.ends.resize(key_count + 1, 0);
        runs.clone().for_each(|run| self.ends[run] += 1);
        // Each end starts as its key's beginning, and moves on with every row that is placed.
        let mut placed = 0;
        for end in &mut self.ends {
            placed += std::mem::replace(end, placed);
        }
        self.rows.resize(keys.len(), 0);
        for (row, run) in (0..).zip(runs) {
            let end = &mut self.ends[run];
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
