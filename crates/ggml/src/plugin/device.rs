//! The tables that ggml knows the plug-in by: a registration, an accelerator, and a type of buffer.
//!
//! The last two are copies of the CPU's with a few functions replaced, so they need no change when ggml
//! adds one. The buffers that they make are the CPU's own, and the device claims not to read those. So
//! llama.cpp's scheduler never cuts a graph for it.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use super::attention::AttentionNode;
use super::host::Host;
use super::product::ProductNode;
use super::tensor::Tensor;
use super::{Plugin, backend, guarded, placement, sys};

const NAME: &CStr = c"packmat";
const DESCRIPTION: &CStr = c"packmat's products";

/// They are never freed or changed.
pub(super) struct Tables {
    pub(super) registration: sys::ggml_backend_reg_t,
    pub(super) device: sys::ggml_backend_dev_t,
    buffer_type: sys::ggml_backend_buffer_type_t,
}

// SAFETY: the tables are only read.
unsafe impl Send for Tables {}
// SAFETY: as above.
unsafe impl Sync for Tables {}

impl Tables {
    pub(super) fn new(Host { ggml, cpu }: &Host) -> Self {
        // SAFETY: both are statics of ggml's, with our layouts.
        let (mut device, mut buffer_type) =
            unsafe { (**cpu, *ggml.ggml_backend_cpu_buffer_type()) };
        let registration = Box::into_raw(Box::new(sys::ggml_backend_reg {
            api_version: sys::GGML_BACKEND_API_VERSION.cast_signed(),
            iface: sys::ggml_backend_reg_i {
                get_name: Some(name),
                get_device_count: Some(device_count),
                get_device: Some(only_device),
                get_proc_address: Some(function_of_cpu),
            },
            context: ptr::null_mut(),
        }));
        device.reg = registration;
        device.iface = sys::ggml_backend_device_i {
            get_name: Some(name),
            get_description: Some(description),
            get_type: Some(device_type),
            get_props: Some(properties),
            init_backend: Some(own_backend),
            get_buffer_type: Some(own_buffer_type),
            supports_op: Some(supports_operation),
            supports_buft: Some(is_own_buffer_type),
            ..device.iface
        };
        let device = Box::into_raw(Box::new(device));
        buffer_type.device = device;
        buffer_type.iface.get_name = Some(name);
        buffer_type.iface.alloc_buffer = Some(cpu_buffer);
        Self { registration, device, buffer_type: Box::into_raw(Box::new(buffer_type)) }
    }
}

extern "C" fn name<T>(_: *mut T) -> *const c_char {
    NAME.as_ptr()
}

extern "C" fn device_count(_: sys::ggml_backend_reg_t) -> usize {
    1
}

extern "C" fn only_device(_: sys::ggml_backend_reg_t, _: usize) -> sys::ggml_backend_dev_t {
    Plugin::get().tables.device
}

/// The device's backends are the CPU's, so they take their threads and their signal to stop in its way.
unsafe extern "C" fn function_of_cpu(
    _: sys::ggml_backend_reg_t,
    name: *const c_char,
) -> *mut c_void {
    let Host { ggml, cpu } = &Plugin::get().host;
    // SAFETY: ggml passes a string, and the CPU's registration lives as long as its device.
    unsafe {
        if [c"ggml_backend_set_n_threads", c"ggml_backend_set_abort_callback"]
            .contains(&CStr::from_ptr(name))
        {
            ggml.ggml_backend_reg_get_proc_address((**cpu).reg, name)
        } else {
            ptr::null_mut()
        }
    }
}

extern "C" fn description(_: sys::ggml_backend_dev_t) -> *const c_char {
    DESCRIPTION.as_ptr()
}

extern "C" fn device_type(_: sys::ggml_backend_dev_t) -> sys::ggml_backend_dev_type {
    sys::GGML_BACKEND_DEVICE_TYPE_ACCEL
}

/// With the CPU's capabilities, llama.cpp maps the weights that it gives this device.
unsafe extern "C" fn properties(
    device: sys::ggml_backend_dev_t,
    properties: *mut sys::ggml_backend_dev_props,
) {
    let cpu = Plugin::get().host.cpu;
    // SAFETY: ggml passes properties to fill in, as the CPU's function expects.
    unsafe {
        if let Some(get_props) = (*cpu).iface.get_props {
            get_props(cpu, properties);
        }
        (*properties).name = name(device);
        (*properties).description = description(device);
        (*properties).type_ = device_type(device);
        // llama.cpp pipelines several GPUs only if every device but the CPU claims these. This one is never
        // scheduled, and ggml makes do without the events of a device that gives none.
        (*properties).caps.async_ = true;
        (*properties).caps.events = true;
    }
}

unsafe extern "C" fn own_backend(
    device: sys::ggml_backend_dev_t,
    parameters: *const c_char,
) -> sys::ggml_backend_t {
    // SAFETY: it gets what ggml passed, and gives a backend that nobody else has yet, or null.
    unsafe {
        let backend = backend::init_backend(device, parameters);
        if let Some(backend) = backend.as_mut() {
            backend.device = device;
            backend.iface.get_name = Some(name);
        }
        backend
    }
}

extern "C" fn own_buffer_type(_: sys::ggml_backend_dev_t) -> sys::ggml_backend_buffer_type_t {
    Plugin::get().tables.buffer_type
}

extern "C" fn is_own_buffer_type(
    device: sys::ggml_backend_dev_t,
    buffer_type: sys::ggml_backend_buffer_type_t,
) -> bool {
    buffer_type == own_buffer_type(device)
}

extern "C" fn cpu_buffer(
    _: sys::ggml_backend_buffer_type_t,
    size: usize,
) -> sys::ggml_backend_buffer_t {
    let ggml = &Plugin::get().host.ggml;
    // SAFETY: it allocates any size, or gives null.
    unsafe { ggml.ggml_backend_buft_alloc_buffer(ggml.ggml_backend_cpu_buffer_type(), size) }
}

unsafe extern "C" fn supports_operation(
    device: sys::ggml_backend_dev_t,
    node: *const sys::ggml_tensor,
) -> bool {
    guarded(false, || {
        // SAFETY: ggml passes a tensor that it does not change meanwhile.
        let Some(node) = (unsafe { Tensor::new(node) }) else { return false };
        let Some(product) = ProductNode::of(node) else {
            return node.computes_nothing() || AttentionNode::of(node).is_some();
        };
        match product
            .weights
            .tensor
            .buffer()
            .filter(|buffer| is_own_buffer_type(device, buffer.buft))
        {
            None => true,
            // Only a trial run without memory, which must be scheduled as the real one is, has these.
            Some(buffer) if buffer.usage == sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS => false,
            // llama.cpp asks where to put a weight by giving it an empty buffer of each type in turn.
            Some(_) => placement::claims_weights_of(&product),
        }
    })
}
