//! A page's keys in bytes, as they are or *centred*: with their mean taken out.
//!
//! Neighbouring tokens have much of their keys in common, and what is left is rounded about twice as finely. The mean's own
//! score is the same for all the page's tokens, so it is computed once for each row, in f32. That adds a tenth to a step's time.

use packmat_simd::{Extras, Kernel, Simd};

use super::rounding::{KEY_BIAS, RoundColumns, RoundedColumns};
use crate::attention::block::{BLOCK_ROWS, Block, PerRow};
use crate::attention::cache::PAGE_TOKENS;
use crate::attention::softmax::sums_of_rows;
use crate::attention::step::Step;
use crate::scratch::{Words, with_scratch};

/// The standard deviation that rounding may add to a score, as the exponent of e. Most of a model's pages stay
/// below it, and with more, large scores would err by more than ggml's tests allow a backend.
const MOST_SCORE_ERROR: f32 = 0.08;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Plain,
    Centred,
}

/// Each [`Form`] is rounded when a block first wants it.
#[derive(Default)]
pub(super) struct KeyForms([RoundedKeys; 2]);

#[derive(Default)]
pub(super) struct RoundedKeys {
    pub(super) columns: RoundedColumns<PAGE_TOKENS>,
    /// It is empty unless they are centred.
    mean: Words,
    is_of_this_page: bool,
}

impl KeyForms {
    pub(super) fn turn_page(&mut self) {
        self.0.iter_mut().for_each(|keys| keys.is_of_this_page = false);
    }

    /// The form that suits a step, if any is fine enough. The `widened` keys have a line for each channel.
    pub(super) fn choose(&mut self, step: &Step<'_>, widened: &[f32]) -> Option<&RoundedKeys> {
        let form = forms_to_try(step).iter().find(|&&form| {
            let keys = &mut self.0[form as usize];
            if !keys.is_of_this_page {
                keys.round(step, form, widened);
            }
            keys.is_fine_enough_for(step)
        })?;
        Some(&self.0[*form as usize])
    }
}

fn forms_to_try(step: &Step<'_>) -> &'static [Form] {
    let position = step.operands.position(step.block.rows[0].query);
    if step.operands.attention.soft_cap.is_some() {
        // A cap must see whole scores.
        &[Form::Plain]
    } else if step.first > 0 && position.abs_diff(step.first + PAGE_TOKENS / 2) <= PAGE_TOKENS {
        // A few of the nearest tokens have much of the weight, so their errors do not average out. The very first token often
        // has half of it, but its key is short and unlike all others, and centring would lengthen it.
        &[Form::Centred, Form::Plain]
    } else {
        &[Form::Plain, Form::Centred]
    }
}

impl RoundedKeys {
    fn round(&mut self, step: &Step<'_>, form: Form, widened: &[f32]) {
        let target = step.operands.attention.target;
        let keys = widened.as_chunks().0;
        let mean = self.mean.resize(if form == Form::Centred { keys.len() } else { 0 });
        target.run(FindMean { keys, tokens: step.operands.tokens_of_page(step.first).len(), mean });
        with_scratch(widened.len(), |scratch| {
            target.run(RoundColumns {
                numbers: widened,
                centre: mean,
                scratch,
                bias: KEY_BIAS,
                limits_pairs: false,
                out: &mut self.columns,
            });
        });
        self.is_of_this_page = true;
    }

    fn is_fine_enough_for(&self, step: &Step<'_>) -> bool {
        let most_error = MOST_SCORE_ERROR / step.operands.score_unit();
        self.columns.variance_of_products(&step.block.rounded) <= most_error.powi(2)
    }

    /// What each row's scores lack.
    #[inline(always)]
    pub(super) fn scores_of_mean<S: Simd>(&self, s: S, block: &Block) -> PerRow {
        const ROWS: usize = BLOCK_ROWS / 3;
        let mean = self.mean.get();
        let len = mean.len();
        if len == 0 {
            return [0.0; _];
        }
        let mut all_sums = [s.splat(0.0); BLOCK_ROWS];
        let all_queries = block.queries.get().chunks_exact(ROWS * len);
        for (queries, all_sums) in all_queries.zip(all_sums.as_chunks_mut::<ROWS>().0) {
            let mut sums = [s.splat(0.0); ROWS];
            for column in (0..len).step_by(S::LANES) {
                let numbers = s.load(&mean[column..]);
                for row in 0..ROWS {
                    sums[row] =
                        s.mul_add(s.load(&queries[row * len + column..]), numbers, sums[row]);
                }
            }
            *all_sums = sums;
        }
        sums_of_rows(s, block.rows.len(), &all_sums)
    }
}

struct FindMean<'a> {
    /// A line for each channel, with zeros after the last of the `tokens`.
    keys: &'a [[f32; PAGE_TOKENS]],
    tokens: usize,
    mean: &'a mut [f32],
}

impl Kernel for FindMean<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let weight = s.splat((self.tokens as f32).recip());
        for (lines, mean) in self.keys.as_chunks::<4>().0.iter().zip(self.mean.as_chunks_mut().0) {
            let mut sums = [s.splat(0.0); 4];
            for place in (0..PAGE_TOKENS).step_by(S::LANES) {
                for (sum, line) in sums.iter_mut().zip(lines) {
                    *sum = s.mul_add(s.load(&line[place..]), weight, *sum);
                }
            }
            *mean = s.sum4(sums);
        }
    }
}
