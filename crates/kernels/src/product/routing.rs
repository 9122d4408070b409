//! Mixtures of experts: each input meets the few matrices of a stack that it chose.

use packmat_simd::RowOrder;
use packmat_tensor::counted;

use super::driver::{Batch, Driver};
use super::inputs::Source;
use super::output::Output;
use crate::Error;
use crate::rows::AnyRows;
use crate::scratch::with_spare;

/// The experts that each token chose, for [`Engine::multiply_routed`](crate::Engine::multiply_routed).
#[derive(Clone, Copy, Debug)]
pub struct Routing<'a> {
    choices: &'a [u32],
    per_token: usize,
    skipped: Option<u32>,
}

impl<'a> Routing<'a> {
    /// `choices` is `[tokens, per_token]`, and holds the numbers of experts. A token may choose one twice.
    ///
    /// # Errors
    ///
    /// It fails unless each token has so many, and at least one.
    pub fn new(choices: &'a [u32], per_token: usize) -> Result<Self, Error> {
        if per_token == 0 || !choices.len().is_multiple_of(per_token) {
            let choices = counted(choices.len(), "choice");
            return Err(Error::Invalid(format!(
                "{choices} of experts cannot be {per_token} for each token"
            )));
        }
        packmat_tensor::Error::check_limit(
            "choices of experts",
            choices.len() as u64,
            u32::MAX as usize,
        )?;
        Ok(Self { choices, per_token, skipped: None })
    }

    /// Lets a choice of `u32::MAX`, or -1, stand for no expert. Its row of the output stays as it is.
    #[must_use]
    pub fn with_gaps(self) -> Self {
        Self { skipped: Some(u32::MAX), ..self }
    }

    fn check_experts(self, experts: usize) -> Result<(), Error> {
        let is_lacking = |&expert: &u32| expert as usize >= experts && Some(expert) != self.skipped;
        let Some(at) = self.choices.iter().position(is_lacking) else { return Ok(()) };
        let (token, expert) = (at / self.per_token, self.choices[at]);
        Err(Error::Invalid(format!(
            "token {token} chose expert {expert}, but the stack has {experts}"
        )))
    }

    pub(super) fn multiply(
        self,
        driver: &mut Driver<'_>,
        x: AnyRows<'_>,
        output: Output<'_>,
    ) -> Result<(), Error> {
        let Output { factors, destination } = output;
        let [rows, cols] = factors.product.shape();
        let experts = factors.product.weights.expert_count();
        let count = self.choices.len();
        let choices_per_row = if x.shape()[0] == count { 1 } else { self.per_token };
        factors.check()?;
        Error::check_shape("the input", [count / choices_per_row, cols], x.shape())?;
        Error::check_shape("the output", [count, rows], destination.shape())?;
        self.check_experts(experts)?;
        if count == 0 || rows == 0 {
            return Ok(());
        }

        with_spare(|order: &mut RowOrder| {
            order.sort(self.choices, experts);
            let chosen =
                order.runs().take(experts).enumerate().filter(|(_, inputs)| !inputs.is_empty());
            let costs = chosen
                .clone()
                .map(|(expert, inputs)| factors.expert(expert).cost(inputs.len(), 0..rows));
            let cost = costs.fold(0, usize::saturating_add);
            let batches =
                chosen.scan(Some(destination.in_order(order)), |rest, (expert, inputs)| {
                    let (destination, others) = rest.take()?.split_at_input(inputs.len());
                    *rest = Some(others);
                    Some(Batch { inputs, factors: factors.expert(expert), destination })
                });
            let source = Source::Gathered { rows: x, choices: order.rows(), choices_per_row };
            driver.run_batches(&source, batches, cost);
        });
        Ok(())
    }
}
