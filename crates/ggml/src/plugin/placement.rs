//! Which weights the plug-in claims while llama.cpp loads a model.
//!
//! It can multiply any weights that lie in the host's memory as the file has them. So it claims only those
//! that llama.cpp would otherwise repack, and all others go where they would go without it.

use std::ffi::{CStr, c_void};
use std::{mem, ptr};

use super::host::Host;
use super::product::ProductNode;
use super::{Plugin, sys};

/// The buffers of ggml's plain vector kernels. Others are for matrix units such as AMX, and keep their weights.
const REPACKING: &CStr = c"CPU_REPACK";

pub(super) fn claims_weights_of(product: &ProductNode<'_>) -> bool {
    let host = &Plugin::get().host;
    !has_other_devices(host) && would_be_repacked(host, product)
}

/// Beside a GPU, llama.cpp puts the CPU's weights where the GPU fetches them fastest. And a library such as
/// BLAS would take weights that are not repacked before packmat could, and be slower with them.
fn has_other_devices(Host { ggml, .. }: &Host) -> bool {
    // SAFETY: it only counts. The CPU's device and the plug-in's are two of them.
    unsafe { ggml.ggml_backend_dev_count() > 2 }
}

/// Asks the CPU what llama.cpp would ask it next, about a copy of the product.
fn would_be_repacked(host @ Host { ggml, cpu }: &Host, product: &ProductNode<'_>) -> bool {
    let suits_weights = |&buffer_type: &sys::ggml_backend_buffer_type_t| {
        // SAFETY: the buffer is empty, and freed once. The copies outlive the question, which only reads.
        unsafe {
            let buffer = ggml.ggml_backend_buft_alloc_buffer(buffer_type, 0);
            let mut weights = sys::ggml_tensor { buffer, ..*product.weights.tensor.raw() };
            let mut node = *product.results.tensor.raw();
            node.src[0] = &raw mut weights;
            let is_suited = ggml.ggml_backend_dev_supports_op(*cpu, &raw const node);
            ggml.ggml_backend_buffer_free(buffer);
            is_suited
        }
    };
    extra_buffer_types(host).into_iter().find(suits_weights).is_some_and(|buffer_type| {
        // SAFETY: a buffer type's name is a constant string.
        unsafe { CStr::from_ptr(ggml.ggml_backend_buft_name(buffer_type)) == REPACKING }
    })
}

/// In the order in which llama.cpp tries them.
fn extra_buffer_types(Host { ggml, cpu }: &Host) -> Vec<sys::ggml_backend_buffer_type_t> {
    let name = c"ggml_backend_dev_get_extra_bufts";
    // SAFETY: the function of that name has that type, or is null. Its list is null, or ends in null.
    unsafe {
        let function = ggml.ggml_backend_reg_get_proc_address((**cpu).reg, name.as_ptr());
        let list = mem::transmute::<*mut c_void, sys::ggml_backend_dev_get_extra_bufts_t>(function)
            .map_or(ptr::null_mut(), |function| function(*cpu));
        if list.is_null() {
            return Vec::new();
        }
        (0..).map(|at| *list.add(at)).take_while(|buffer_type| !buffer_type.is_null()).collect()
    }
}
