//! Getting between llama.cpp and the CPU's backend, to compute the products and the attention of its graphs.

use std::cell::Cell;
use std::ffi::{CString, c_char};
use std::sync::{Mutex, Once, OnceLock};
use std::{ptr, slice};

use packmat_kernels::Workspace;

use super::graph::{Device, Rewritten, Shared};
use super::host::{self, Host};
use super::tensor::Tensor;
use super::{Plugin, guarded, sys};

type InitBackend =
    unsafe extern "C" fn(sys::ggml_backend_dev_t, *const c_char) -> sys::ggml_backend_t;
type GraphCompute =
    unsafe extern "C" fn(sys::ggml_backend_t, *mut sys::ggml_cgraph) -> sys::ggml_status;

thread_local! {
    /// It belongs to the thread that asks for graphs, since ggml's workers may last for only one.
    static WORKSPACE: Cell<Workspace> = Cell::default();
}

/// ggml's own functions, which those here call in the end.
pub(super) struct CpuFunctions {
    init_backend: InitBackend,
    graph_compute: GraphCompute,
}

impl CpuFunctions {
    pub(super) fn of(Host { ggml, cpu }: &Host) -> Result<Self, host::Error> {
        // SAFETY: the host has our layouts, and has made such a backend before. It is freed once.
        let functions = unsafe {
            let backend = ggml.ggml_backend_dev_init(*cpu, ptr::null());
            let graph_compute = backend.as_ref().and_then(|backend| backend.iface.graph_compute);
            ggml.ggml_backend_free(backend);
            (**cpu).iface.init_backend.zip(graph_compute)
        };
        let (init_backend, graph_compute) = functions.ok_or(host::Error::Layouts)?;
        Ok(Self { init_backend, graph_compute })
    }
}

/// From now on, the CPU's device makes its backends with [`init_backend`].
pub(super) fn intercept_cpu(host: &Host) {
    // SAFETY: the device is a mutable static of ggml's. Backends are loaded before other threads use ggml,
    // whose registry has no lock either.
    unsafe { (*host.cpu).iface.init_backend = Some(init_backend) };
}

/// Makes a CPU backend that computes with [`graph_compute`].
pub(super) unsafe extern "C" fn init_backend(
    _: sys::ggml_backend_dev_t,
    parameters: *const c_char,
) -> sys::ggml_backend_t {
    let Plugin { host, cpu, .. } = Plugin::get();
    // SAFETY: it gets what ggml passed, and gives a backend that nobody else has yet, or null.
    unsafe {
        let backend = (cpu.init_backend)(host.cpu, parameters);
        if let Some(backend) = backend.as_mut() {
            backend.iface.graph_compute = Some(graph_compute);
        }
        backend
    }
}

unsafe extern "C" fn graph_compute(
    backend: sys::ggml_backend_t,
    graph: *mut sys::ggml_cgraph,
) -> sys::ggml_status {
    guarded(sys::GGML_STATUS_FAILED, || {
        let mut workspace = WORKSPACE.take();
        // SAFETY: ggml passes a backend of `init_backend`, and a graph whose tensors have their memory.
        let status = unsafe { compute(backend, &*graph, &mut workspace) };
        WORKSPACE.set(workspace);
        status
    })
}

/// # Safety
///
/// The backend and the graph must be fit for the CPU's `graph_compute`.
unsafe fn compute(
    backend: sys::ggml_backend_t,
    graph: &sys::ggml_cgraph,
    workspace: &mut Workspace,
) -> sys::ggml_status {
    static FIRST_PRODUCTS: Once = Once::new();

    let plugin = Plugin::get();
    // SAFETY: the backend is valid, and the graph has so many nodes, which nobody changes meanwhile.
    let (is_ours, nodes) = unsafe {
        let nodes = match usize::try_from(graph.n_nodes) {
            Ok(count @ 1..) => slice::from_raw_parts(graph.nodes, count),
            _ => &[],
        };
        let nodes = Vec::from_iter(nodes.iter().filter_map(|&node| Tensor::new(node)));
        ((*backend).device == plugin.tables.device, nodes)
    };
    let shared = Shared { workspace: Mutex::new(workspace), failure: OnceLock::new() };
    let rewritten =
        Rewritten::new(&nodes, if is_ours { Device::Own } else { Device::Cpu }, &shared);
    let [products, attentions] = rewritten.counts();
    if products > 0 {
        let message = || {
            format!(
                "it computes {products} products of this graph, and the attention of {attentions} layers"
            )
        };
        FIRST_PRODUCTS.call_once(|| log(sys::GGML_LOG_LEVEL_INFO, message()));
    }
    // SAFETY: the copy is computed once. ggml never lets a product or attention work in place.
    let status = unsafe { rewritten.lend(graph, |copy| (plugin.cpu.graph_compute)(backend, copy)) };
    let Some(failure) = shared.failure.get() else { return status };
    log(sys::GGML_LOG_LEVEL_ERROR, format!("an operation failed: {failure}"));
    sys::GGML_STATUS_FAILED
}

fn log(level: sys::ggml_log_level, message: String) {
    let message = CString::new(message).unwrap_or_default();
    // SAFETY: the format takes one string, and both end in a zero.
    unsafe {
        (Plugin::get().host.ggml.ggml_log_internal)(
            level,
            c"packmat: %s\n".as_ptr(),
            message.as_ptr(),
        )
    };
}
