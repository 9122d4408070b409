//! Finding the ggml that is running, and checking that it is the one of the headers.
//!
//! ggml changes its layouts and renumbers its operations without a new version. So the commit is compared
//! too, where both sides know it. Then ggml builds a tiny graph, which must look as the headers say.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use libloading::os::unix::Library;

use super::sys::{self, Functions};
use super::tensor::custom_parameters;

const VERSION: &str = env!("GGML_VERSION");
/// It is empty if git does not track the headers.
const COMMIT: &str = env!("GGML_COMMIT");

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("this program does not share a ggml of version {VERSION} with its libraries ({0})")]
    Missing(#[from] libloading::Error),
    #[error(
        "it was built for ggml {expected}, and this program has {found}; build it again for this llama.cpp"
    )]
    Another { expected: String, found: String },
    #[error(
        "this program's ggml differs from the headers that it was built with; build it again for this llama.cpp"
    )]
    Layouts,
    #[error("ggml has no CPU backend yet; load the plug-in after that")]
    NoCpu,
}

/// A ggml whose layouts are those of [`sys`].
pub(super) struct Host {
    pub(super) ggml: Functions,
    pub(super) cpu: sys::ggml_backend_dev_t,
}

// SAFETY: the device lives as long as the process, and ggml uses it from any thread.
unsafe impl Send for Host {}
// SAFETY: as above.
unsafe impl Sync for Host {}

/// Has ggml load its own backends if it has none. llama.cpp does that only while no backend at all is
/// registered, and the plug-in is about to be. It is false if the program has no ggml.
#[cfg(target_os = "linux")]
pub(super) fn load_backends() -> bool {
    let program = Library::this();
    // SAFETY: these two have had the same signatures in every ggml, and take no layouts.
    unsafe {
        let count = program.get::<unsafe extern "C" fn() -> usize>(b"ggml_backend_reg_count");
        let load = program.get::<unsafe extern "C" fn()>(b"ggml_backend_load_all");
        let (Ok(count), Ok(load)) = (count, load) else { return false };
        if count() == 0 {
            load();
        }
    }
    true
}

impl Host {
    pub(super) fn find() -> Result<Self, Error> {
        // SAFETY: this only looks the functions up. `check_source` then calls two that never change.
        let ggml = unsafe { Functions::from_library(Library::this()) }?;
        check_source(&ggml)?;
        // SAFETY: it takes a number, and gives a device or null.
        let cpu = unsafe { ggml.ggml_backend_dev_by_type(sys::GGML_BACKEND_DEVICE_TYPE_CPU) };
        if cpu.is_null() {
            return Err(Error::NoCpu);
        }
        let host = Self { ggml, cpu };
        if host.has_our_tables() && host.has_our_graphs() { Ok(host) } else { Err(Error::Layouts) }
    }

    /// A table of functions that has gained or lost one moves the field after it.
    fn has_our_tables(&self) -> bool {
        let Self { ggml, cpu } = self;
        // SAFETY: the objects are ggml's own, and the fields are only compared. Each struct goes on after
        // the one that is read, and the backend is freed once.
        unsafe {
            let registration = ggml.ggml_backend_dev_backend_reg(*cpu);
            let buffer_type = ggml.ggml_backend_cpu_buffer_type();
            let backend = ggml.ggml_backend_dev_init(*cpu, ptr::null());
            let buffer = ggml.ggml_backend_buft_alloc_buffer(buffer_type, 0);
            let is_same = (*registration).api_version.cast_unsigned()
                == sys::GGML_BACKEND_API_VERSION
                && (**cpu).reg == registration
                && backend.as_ref().is_some_and(|backend| backend.device == *cpu)
                && buffer.as_ref().is_some_and(|buffer| buffer.buft == buffer_type)
                && (*buffer_type).iface.is_host.is_some()
                && (*buffer_type).context.is_null();
            ggml.ggml_backend_buffer_free(buffer);
            ggml.ggml_backend_free(backend);
            is_same
        }
    }

    fn has_our_graphs(&self) -> bool {
        extern "C" fn never_called(_: *mut sys::ggml_tensor, _: c_int, _: c_int, _: *mut c_void) {}

        let ggml = &self.ggml;
        let memory = sys::ggml_init_params {
            mem_size: 1 << 16,
            mem_buffer: ptr::null_mut(),
            no_alloc: true,
        };
        // SAFETY: the shapes fit their operations, and the context has room for all that is read here, even
        // by wrong layouts. The one pointer that is followed is first seen to lie in the context.
        unsafe {
            let context = ggml.ggml_init(memory);
            let weights = ggml.ggml_new_tensor_2d(context, sys::GGML_TYPE_Q8_0, 64, 3);
            let x = ggml.ggml_new_tensor_3d(context, sys::GGML_TYPE_F32, 64, 1, 1);
            let choices = ggml.ggml_new_tensor_2d(context, sys::GGML_TYPE_I32, 1, 1);
            let dense = ggml.ggml_mul_mat(context, weights, x);
            let routed = ggml.ggml_mul_mat_id(context, weights, x, choices);
            let graph = ggml.ggml_new_graph_custom(context, 8, false);
            ggml.ggml_build_forward_expand(graph, dense);
            let custom = ggml.ggml_custom_4d(
                context,
                sys::GGML_TYPE_F32,
                1,
                1,
                1,
                1,
                ptr::null_mut(),
                0,
                Some(never_called),
                sys::GGML_N_TASKS_MAX,
                context.cast(),
            );
            let ours = custom_parameters(never_called, context.cast());
            let is_same = [(*dense).op, (*routed).op, (*custom).op]
                == [sys::GGML_OP_MUL_MAT, sys::GGML_OP_MUL_MAT_ID, sys::GGML_OP_CUSTOM]
                && ((*weights).ne, (*weights).nb) == ([64, 3, 1, 1], [34, 68, 204, 204])
                && { (*routed).src }.starts_with(&[weights, x, choices])
                && (*dense).flags.cast_unsigned() == sys::GGML_TENSOR_FLAG_COMPUTE
                && ours.is_in(&*custom)
                && x.addr() - weights.addr() >= size_of::<sys::ggml_tensor>()
                && (*graph).n_nodes == 1
                && (graph.addr()..custom.addr()).contains(&(*graph).nodes.addr())
                && *(*graph).nodes == dense;
            ggml.ggml_free(context);
            is_same
        }
    }
}

fn check_source(ggml: &Functions) -> Result<(), Error> {
    // SAFETY: both give constant strings.
    let [version, commit] =
        unsafe { [ggml.ggml_version(), ggml.ggml_commit()].map(|text| CStr::from_ptr(text)) }
            .map(CStr::to_string_lossy);
    if version != VERSION {
        return Err(Error::Another { expected: VERSION.into(), found: version.into() });
    }
    let commit = commit.trim_end_matches("-dirty");
    if COMMIT.is_empty() || commit == "unknown" || COMMIT.starts_with(commit) {
        return Ok(());
    }
    let at = |commit: &str| format!("{VERSION} at commit {commit:.9}");
    Err(Error::Another { expected: at(COMMIT), found: at(commit) })
}
