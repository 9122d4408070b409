//! A copy of a graph, in which a custom operation stands in for each node that packmat takes.
//!
//! The graph itself and its tensors stay as they are. A stand-in writes to its node's memory, so the
//! nodes that read that find their values as ever.

use std::ffi::{c_int, c_void};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{mem, ptr};

use packmat_kernels::{Engine, Error, Precision, Workspace};

use super::attention::AttentionNode;
use super::product::ProductNode;
use super::scaling::ScalingNode;
use super::tensor::{Tensor, custom_parameters};
use super::{guarded, sys};
use crate::team::Team;

/// How many nodes after a product are searched for others of the same inputs. Between those for the
/// queries, the keys and the values stand biases, norms, rotations and adapters.
const LOOK_AHEAD: usize = 24;

/// What all the steps of one computation use.
pub(super) struct Shared<'w> {
    pub(super) workspace: Mutex<&'w mut Workspace>,
    /// The first, since a custom operation cannot report any.
    pub(super) failure: OnceLock<Failure>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Engine(#[from] Error),
    #[error("it panicked")]
    Panic,
}

/// Whose device a graph was given to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Device {
    /// All that can be is taken. Only ggml's tests do this.
    Own,
    /// Only a model's work is taken. So those tests, which compare our device with this one, still compare with
    /// ggml's kernels.
    Cpu,
}

enum Work<'g> {
    Products(Vec<ProductNode<'g>>),
    Attention(AttentionNode<'g>, Precision),
    Scaling(ScalingNode<'g>),
}

/// One custom operation.
struct Step<'g, 'w> {
    team: Team,
    work: Work<'g>,
    /// Where it stands among the nodes.
    position: usize,
    shared: &'g Shared<'w>,
}

pub(super) struct Rewritten<'g, 'w> {
    /// Those of the steps are their first nodes, until the stand-ins are made.
    nodes: Vec<*mut sys::ggml_tensor>,
    steps: Vec<Step<'g, 'w>>,
}

impl<'g, 'w> Rewritten<'g, 'w> {
    pub(super) fn new(nodes: &[Tensor<'g>], device: Device, shared: &'g Shared<'w>) -> Self {
        // Others belong to a branch that the model does not follow this time.
        let is_wanted = |node: Tensor<'_>| {
            node.raw().flags.cast_unsigned() & sys::GGML_TENSOR_FLAG_COMPUTE != 0
        };
        let taken = |&node: &Tensor<'g>| {
            let takes = |product: &ProductNode<'_>| {
                device == Device::Own || product.weights.tensor.is_plain_weight()
            };
            ProductNode::of(node).filter(|product| is_wanted(node) && takes(product))
        };
        let mut products = nodes.iter().filter_map(taken).peekable();
        let is_model = products.peek().is_some();
        let is_rounded = device == Device::Own || products.any(|product| product.is_coarse());
        let precision = if is_rounded { Precision::Int8 } else { Precision::Exact };

        let mut rewritten = Self { nodes: Vec::with_capacity(nodes.len()), steps: Vec::new() };
        let mut is_done = vec![false; nodes.len()];
        for (at, node) in nodes.iter().enumerate() {
            if is_done[at] {
                continue;
            }
            let work = if let Some(first) = taken(node) {
                let mut products = vec![first];
                for later in (at + 1..nodes.len()).take(LOOK_AHEAD) {
                    if nodes[later].raw().src[1] == node.raw().src[1]
                        && let Some(product) = taken(&nodes[later])
                        && first.choices.is_none()
                        && product.choices.is_none()
                        && can_precede(&product, &nodes[at..later])
                        && !mem::replace(&mut is_done[later], true)
                    {
                        products.push(product);
                    }
                }
                Some(Work::Products(products))
            } else if is_wanted(*node) && (is_model || device == Device::Own) {
                let attention =
                    AttentionNode::of(*node).map(|node| Work::Attention(node, precision));
                attention.or_else(|| ScalingNode::of(*node).map(Work::Scaling))
            } else {
                None
            };
            if let Some(work) = work {
                let position = rewritten.nodes.len();
                rewritten.steps.push(Step { team: Team::default(), work, position, shared });
            }
            rewritten.nodes.push(ptr::from_ref(node.raw()).cast_mut());
        }
        rewritten
    }

    /// How many products it has taken, and how many nodes of attention.
    pub(super) fn counts(&self) -> [usize; 2] {
        self.steps.iter().fold([0, 0], |[products, attentions], step| match &step.work {
            Work::Products(own) => [products + own.len(), attentions],
            Work::Attention(..) => [products, attentions + 1],
            Work::Scaling(_) => [products, attentions],
        })
    }

    /// Lends the copy of `original` to `compute`.
    ///
    /// # Safety
    ///
    /// `compute` may use the copy only to have ggml's CPU backend compute it, once. All the tensors must
    /// have their memory, and the results of no product or attention may overlap its own operands.
    pub(super) unsafe fn lend<R>(
        self,
        original: &sys::ggml_cgraph,
        compute: impl FnOnce(&mut sys::ggml_cgraph) -> R,
    ) -> R {
        let Self { mut nodes, steps } = self;
        let stand_in = |step: &Step<'_, '_>| {
            let node = match &step.work {
                Work::Products(products) => products[0].results.tensor,
                Work::Attention(attention, _) => attention.results,
                Work::Scaling(scaling) => scaling.results,
            };
            custom_parameters(run_step, ptr::from_ref(step).cast_mut().cast()).stand_in_for(node)
        };
        let mut stand_ins = Vec::from_iter(steps.iter().map(stand_in));
        for (step, stand_in) in steps.iter().zip(&mut stand_ins) {
            nodes[step.position] = stand_in;
        }
        let n_nodes = c_int::try_from(nodes.len()).expect("they are no more than the original's");
        // With an identifier of zero, no backend takes it for a graph that it has seen.
        compute(&mut sys::ggml_cgraph { nodes: nodes.as_mut_ptr(), n_nodes, uid: 0, ..*original })
    }
}

/// Whether the product may be computed before `earlier` nodes instead of after them. ggml gives a tensor's
/// memory to another once its last reader is done, so that takes more than not depending on them.
fn can_precede(product: &ProductNode<'_>, earlier: &[Tensor<'_>]) -> bool {
    let [weights, inputs, results] =
        [product.weights, product.inputs, product.results].map(|operand| operand.tensor);
    earlier.iter().filter(|node| !node.computes_nothing()).all(|&node| {
        let writes_ours = [weights, inputs, results].iter().any(|ours| ours.overlaps(node));
        !writes_ours && !node.sources().any(|source| source.overlaps(results))
    })
}

/// # Safety
///
/// `step` must be a [`Step`] within [`Rewritten::lend`]. Each of `threads` threads must call this once,
/// with its own number, and no other node may be computed meanwhile.
unsafe extern "C" fn run_step(
    _: *mut sys::ggml_tensor,
    thread: c_int,
    threads: c_int,
    step: *mut c_void,
) {
    // SAFETY: the steps outlive the computation.
    let Step { team, work, shared, .. } = unsafe { &*step.cast::<Step<'_, '_>>() };
    if let Work::Scaling(scaling) = work {
        // SAFETY: each thread has its own number, and no other node is being computed.
        return unsafe { scaling.compute(thread as usize, threads as usize) };
    }
    let lead = |threads: &dyn packmat_kernels::Threads| {
        let mut workspace = shared.workspace.lock().unwrap_or_else(PoisonError::into_inner);
        let mut engine = Engine::new().threads(threads).workspace(&mut workspace);
        // SAFETY: no other node is being computed, and `can_precede` kept overlapping products apart.
        let outcome = unsafe {
            match work {
                Work::Products(products) => ProductNode::compute(products, &mut engine),
                Work::Attention(attention, precision) => attention.compute(*precision, &mut engine),
                Work::Scaling(_) => unreachable!("it needs no engine"),
            }
        };
        outcome.map_err(Failure::from)
    };
    // SAFETY: the team is this step's own, and the step is computed once.
    let join = || unsafe { team.join(thread as usize, threads as usize, lead) };
    if let Some(Err(failure)) = guarded(Some(Err(Failure::Panic)), join) {
        shared.failure.get_or_init(|| failure);
    }
}
