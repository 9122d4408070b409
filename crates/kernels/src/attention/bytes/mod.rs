//! A step in bytes, which the CPU multiplies up to four times as fast as f32.
//!
//! - **Queries and keys** are turned by a Hadamard transform. That leaves their products as they are, and spreads a
//!   large channel over all, so that it does not set the step alone. Each is then rounded with a step of its own. Some pages'
//!   keys are [centred](keys) first.
//! - **Values** have a step for each token. Its logarithm is added to the token's scores, so that the shares
//!   take that step with them.
//! - **Shares** are rounded to unsigned bytes, with a step for each row and page. So a long run of tiny ones
//!   is rounded as finely as a large one. Their total is that of the unrounded shares. Beside a share that
//!   outweighs all others, such as a sink's, the page's small ones would still drown; that row gets a second byte for each.
//!
//! The error of a score grows with the lengths of its query and key, whatever the score itself is. Where those have
//! large biases, the step is [taken in f32](KeyForms::choose) instead.

mod keys;
mod microkernel;
mod rounding;
mod shares;
mod transform;

use bytemuck::cast_slice;
use keys::KeyForms;
use microkernel::{Gather, Score};
use packmat_simd::Target;
pub(super) use rounding::RoundedQueries;
use rounding::RoundedValues;
use shares::{Share, Shares};

use super::block::Scores;
use super::page::Page;
use super::step::Step;

/// The bytes that one lane multiplies and adds up, as a *word*.
const WORD_BYTES: usize = 4;

#[derive(Default)]
pub(super) struct RoundedPage {
    keys: KeyForms,
    values: RoundedValues,
    shares: Shares,
}

impl RoundedPage {
    /// Turns to a widened page. It gives false if its values cannot be rounded.
    pub(super) fn start(&mut self, target: Target, page: &Page<'_>) -> bool {
        self.keys.turn_page();
        self.values.round(target, cast_slice(page.values.lines.bytes.values))
    }

    /// Takes a step on that page. It gives false, and does nothing, if the scores would err too much.
    pub(super) fn try_step(
        &mut self,
        step: &mut Step<'_>,
        page: &Page<'_>,
        scores: &mut Scores,
    ) -> bool {
        let Self { keys, values, shares } = self;
        let Some(keys) = keys.choose(step, cast_slice(page.keys.lines.bytes.values)) else {
            return false;
        };
        let target = step.operands.attention.target;
        // A soft cap applies to the scores alone.
        let is_capped = step.operands.attention.soft_cap.is_some();
        let addends = if is_capped { &[0.0; _] } else { &values.log_steps };
        target.run(Score { step, keys: &keys.columns, addends, scores });
        step.adjust(scores, is_capped.then_some(&values.log_steps));
        target.run(Share { block: step.block, keys, values, scores, shares });
        target.run(Gather { step, values, shares });
        true
    }
}
