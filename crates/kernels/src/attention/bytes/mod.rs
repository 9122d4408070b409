//! A step in bytes, which the CPU multiplies up to four times as fast as f32.
//!
//! - **Queries and keys** are turned by a Hadamard transform. That leaves their products as they are, and spreads a
//!   large channel over all, so that it does not set the step alone. Each is then rounded with a step of its own.
//! - **Values** have a step for each token. Its logarithm is added to the token's scores, so that the shares
//!   take that step with them.
//! - **Shares** are rounded to unsigned bytes, with a step for each row and page. So a long run of tiny ones
//!   is rounded as finely as a large one. Their total is that of the unrounded shares. Beside a share that
//!   outweighs all others, such as a sink's, the page's small ones would still drown; that row gets a second byte for each.
//!
//! The error of a score grows with the lengths of its query and key, whatever the score itself is. Where those have
//! large biases, the step is [taken in f32](RoundedPage::is_fine_enough_for) instead.

mod microkernel;
mod rounding;
mod shares;
mod transform;

use microkernel::{Gather, Score};
pub(super) use rounding::{RoundedPage, RoundedQueries};
use shares::Share;
pub(super) use shares::Shares;

use super::block::Scores;
use super::task::Step;

/// The bytes that one lane multiplies and adds up, as a *word*.
const WORD_BYTES: usize = 4;

impl Step<'_> {
    pub(super) fn in_bytes(
        &mut self,
        page: &RoundedPage,
        scores: &mut Scores,
        shares: &mut Shares,
    ) {
        let target = self.operands.attention.target;
        // A soft cap applies to the scores alone.
        let is_capped = self.operands.attention.soft_cap.is_some();
        let addends = if is_capped { &[0.0; _] } else { &page.log_steps };
        target.run(Score { step: self, page, addends, scores });
        self.adjust(scores, is_capped.then_some(&page.log_steps));
        target.run(Share { block: self.block, page, scores, shares });
        target.run(Gather { step: self, page, shares });
    }
}
