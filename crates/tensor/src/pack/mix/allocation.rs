//! Spending bytes where they save the most harm.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use crate::DType;

/// One way to store a matrix.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub(super) dtype: DType,
    pub(super) bytes: u64,
    pub(super) harm: f64,
}

pub(super) struct Allocation {
    /// One offer for each matrix.
    pub(super) taken: Vec<Offer>,
    /// The harm that one more byte would have saved.
    price: f64,
}

/// Going from a matrix's present offer to a larger one.
struct Step {
    matrix: usize,
    to: Offer,
    saved_per_byte: f64,
}

impl Allocation {
    /// Each matrix starts with the first of its `offers`, which is its smallest. Then the best step is
    /// taken again and again, as long as any fits into the `spare` bytes.
    pub(super) fn new(offers: &[&[Offer]], mut spare: u64) -> Self {
        let mut taken = Vec::from_iter(offers.iter().map(|offers| offers[0]));
        let best_step = |matrix: usize, from: Offer, most_bytes: u64| {
            let is_step = |to: &&Offer| {
                to.bytes > from.bytes && to.bytes - from.bytes <= most_bytes && to.harm <= from.harm
            };
            let step = |&to: &Offer| Step {
                matrix,
                to,
                saved_per_byte: (from.harm - to.harm) / (to.bytes - from.bytes) as f64,
            };
            offers[matrix].iter().filter(is_step).map(step).max()
        };
        let first_steps =
            (0..taken.len()).filter_map(|matrix| best_step(matrix, taken[matrix], u64::MAX));
        let mut steps = BinaryHeap::from_iter(first_steps);
        let mut price = None;
        while let Some(Step { matrix, to, saved_per_byte }) = steps.pop() {
            match spare.checked_sub(to.bytes - taken[matrix].bytes) {
                Some(left) => {
                    (spare, taken[matrix]) = (left, to);
                    steps.extend(best_step(matrix, to, u64::MAX));
                }
                None => {
                    price.get_or_insert(saved_per_byte);
                    steps.extend(best_step(matrix, taken[matrix], spare));
                }
            }
        }
        Self { taken, price: price.unwrap_or(0.0) }
    }

    /// What a matrix that is outside the budget takes, if its bytes are to be worth as much as the others'.
    pub(super) fn at_same_price(&self, offers: &[Offer]) -> Offer {
        let cost = |offer: &&Offer| offer.harm + self.price * offer.bytes as f64;
        *offers.iter().min_by(|a, b| cost(a).total_cmp(&cost(b))).expect("there is an offer")
    }
}

/// The best is the greatest. Of equally good ones, that is the first matrix's and then the smallest.
impl Ord for Step {
    fn cmp(&self, other: &Self) -> Ordering {
        let place = |step: &Self| (step.matrix, step.to.bytes);
        self.saved_per_byte.total_cmp(&other.saved_per_byte).then(place(other).cmp(&place(self)))
    }
}

impl PartialOrd for Step {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Step {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Step {}
