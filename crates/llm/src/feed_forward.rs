//! The gated feed-forward network of a layer, which may be a mixture of experts.

use packmat_formats::transformer::{Experts, Module, Stack};
use packmat_kernels::{Activation, Engine, Linear, Output, Routing, Rows, Target};
use packmat_tensor::Entry;

use crate::Result;
use crate::layer::{Observer, Stage};
use crate::parts::{Loader, Matrix, output};
use crate::router::{Choices, Router};

pub(crate) struct FeedForward {
    /// With a router, each is a stack.
    pub(crate) gate: Matrix,
    pub(crate) up: Matrix,
    pub(crate) down: Matrix,
    pub(crate) router: Option<Router>,
    pub(crate) activation: Activation,
}

/// Memory that all layers use in turn. With experts, its rows are those of each token's choices.
#[derive(Default)]
pub(crate) struct Workspace {
    pub(crate) choices: Choices,
    /// In the end it holds the gated values.
    pub(crate) gate: Vec<f32>,
    up: Vec<f32>,
    of_experts: Vec<f32>,
}

impl FeedForward {
    pub(crate) fn new(loader: &Loader<'_>, layer: usize) -> Result<Self> {
        let config = loader.config;
        let activation =
            if config.architecture.is_gemma { Activation::GeluTanh } else { Activation::Silu };
        let Some(mixture) = config.mixture else {
            let [gate, up, down] =
                [Module::Gate, Module::Up, Module::Down].map(|module| loader.linear(layer, module));
            return Ok(Self { gate: gate?, up: up?, down: down?, router: None, activation });
        };
        let Experts { router, stacks } = Experts::find(loader.store, config, layer)?;
        let [gate, up, down] = stacks.map(|stack: Stack| loader.stack(stack));
        let router = Some(Router::new(Linear::new(&router)?, mixture));
        Ok(Self { gate: gate?, up: up?, down: down?, router, activation })
    }

    /// Makes `y` its results for the tokens of `x`.
    pub(crate) fn apply(
        &self,
        x: &[f32],
        y: &mut Vec<f32>,
        work: &mut Workspace,
        observer: Observer<'_>,
    ) -> Result<()> {
        let Workspace { choices, gate, up, of_experts } = work;
        let routing = self.router.as_ref().map(|router| router.choose(x, choices)).transpose()?;
        let routing = routing.map(Choices::routing).transpose()?;
        let [hidden, width] = self.gate.product().shape();
        let x = Rows::new(x, width)?;
        let rows = x.shape()[0] * self.router.as_ref().map_or(1, Router::per_token);

        if let Some(observe) = observer {
            multiply(x, routing, output(self.gate.product(), rows, gate))?;
            multiply(x, routing, output(self.up.product(), rows, up))?;
            observe(Stage::Gate, gate);
            observe(Stage::Up, up);
            self.activation.gate(Target::default(), gate, up)?;
            observe(Stage::Gated, gate);
        } else {
            let gating = self.gate.product().activation(self.activation);
            multiply(x, routing, output(self.up.product(), rows, gate).gated_by(gating))?;
        }

        let gated = Rows::new(gate, hidden)?;
        if routing.is_none() {
            return multiply(gated, None, output(self.down.product(), rows, y));
        }
        multiply(gated, routing, output(self.down.product(), rows, of_experts))?;
        observer.inspect(|observe| observe(Stage::OfExperts, of_experts));
        choices.mix(of_experts, width, y)
    }

    /// All its tensors.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Entry> {
        [&self.gate, &self.up, &self.down].into_iter().flat_map(|matrix| &matrix.tensors)
    }
}

fn multiply(x: Rows<'_>, routing: Option<Routing<'_>>, output: Output<'_>) -> Result<()> {
    match routing {
        Some(routing) => Engine::new().multiply_routed(x, routing, output),
        None => Engine::new().multiply(x, &mut [output]),
    }
}
