//! Reading the description of one of ggml's tensors safely.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr;

use packmat_kernels::tensor::{DType, Ggml};

use super::{Plugin, sys};

/// A tensor whose description stays as it is for `'g`, as do those of its sources and their buffers. Its
/// values may change, and may not exist yet.
#[derive(Clone, Copy)]
pub(super) struct Tensor<'g>(&'g sys::ggml_tensor);

// SAFETY: the description is only read, and the values are reached only by `unsafe` code.
unsafe impl Sync for Tensor<'_> {}

impl<'g> Tensor<'g> {
    /// # Safety
    ///
    /// Unless it is null, `tensor` must be all that the type says.
    pub(super) unsafe fn new(tensor: *const sys::ggml_tensor) -> Option<Self> {
        // SAFETY: the caller vouches for it.
        unsafe { tensor.as_ref() }.map(Self)
    }

    pub(super) fn raw(self) -> &'g sys::ggml_tensor {
        self.0
    }

    /// Whether it is only data, or a view of another tensor's.
    pub(super) fn computes_nothing(self) -> bool {
        use sys::{
            GGML_OP_NONE, GGML_OP_PERMUTE, GGML_OP_RESHAPE, GGML_OP_TRANSPOSE, GGML_OP_VIEW,
        };
        [GGML_OP_NONE, GGML_OP_VIEW, GGML_OP_RESHAPE, GGML_OP_PERMUTE, GGML_OP_TRANSPOSE]
            .contains(&self.0.op)
    }

    pub(super) fn source_slots(self) -> [Option<Self>; sys::GGML_MAX_SRC as usize] {
        // SAFETY: what holds for a tensor holds for its sources.
        self.0.src.map(|source| unsafe { Self::new(source) })
    }

    pub(super) fn sources(self) -> impl Iterator<Item = Self> {
        self.source_slots().into_iter().flatten()
    }

    /// That of the tensor which it is a view of, if it is one.
    pub(super) fn buffer(self) -> Option<&'g sys::ggml_backend_buffer> {
        // SAFETY: a view's origin is among its sources, or theirs.
        unsafe { self.0.view_src.as_ref().unwrap_or(self.0).buffer.as_ref() }
    }

    /// Whether it is among a model's weights, as the file has them. A buffer of repacked ones does not count as the host's.
    pub(super) fn is_plain_weight(self) -> bool {
        self.buffer().is_some_and(|buffer| {
            buffer.usage == sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS
                // SAFETY: it only asks the buffer's type.
                && unsafe { Plugin::get().host.ggml.ggml_backend_buffer_is_host(ptr::from_ref(buffer).cast_mut()) }
        })
    }

    /// There is none for a type that packmat cannot multiply.
    pub(super) fn dtype(self) -> Option<DType> {
        match self.0.type_ {
            sys::GGML_TYPE_F32 => Some(DType::F32),
            sys::GGML_TYPE_F16 => Some(DType::F16),
            sys::GGML_TYPE_BF16 => Some(DType::Bf16),
            id => Ggml::from_id(id).filter(|codec| codec.check_readable().is_ok()).map(DType::Ggml),
        }
    }

    /// From the innermost dimension out, as ggml has it.
    pub(super) fn shape(self) -> [usize; 4] {
        self.0.ne.map(|len| usize::try_from(len).unwrap_or(0))
    }

    /// All its rows as one matrix, if they are dense and evenly spaced.
    pub(super) fn rows(self) -> Option<RowLayout> {
        let [cols, outer @ ..] = self.shape();
        let [item_stride, strides @ ..] = self.0.nb;
        let dtype = self.dtype()?;
        let row_bytes = dtype.size_of(cols);
        // A dimension of one index may have any stride.
        let dimensions = outer.into_iter().zip(strides).filter(|&(len, _)| len != 1);
        let stride = dimensions.clone().next().map_or(row_bytes, |(_, stride)| stride);
        let mut rows = 1;
        for (len, own_stride) in dimensions {
            if own_stride != rows * stride {
                return None;
            }
            rows *= len;
        }
        let is_dense = item_stride == dtype.size_of(1) && stride >= row_bytes;
        let is_aligned = matches!(dtype, DType::Ggml(_))
            || (stride | self.0.data.addr()).is_multiple_of(item_stride);
        (rows * cols > 0 && is_dense && is_aligned).then(|| RowLayout {
            shape: [rows, cols],
            stride,
            bytes: (rows - 1) * stride + row_bytes,
        })
    }

    /// The addresses from its first value to its last.
    pub(super) fn memory(self) -> Range<usize> {
        let start = self.0.data.addr();
        // SAFETY: it only reads the description.
        start..start + unsafe { Plugin::get().host.ggml.ggml_nbytes(self.0) }
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        let [own, other] = [self, other].map(Self::memory);
        own.start < other.end && other.start < own.end
    }
}

#[derive(Clone, Copy)]
pub(super) struct RowLayout {
    pub(super) shape: [usize; 2],
    /// In bytes.
    pub(super) stride: usize,
    /// From the first value to the last.
    pub(super) bytes: usize,
}

type CustomFunction = unsafe extern "C" fn(*mut sys::ggml_tensor, c_int, c_int, *mut c_void);

/// What ggml's custom operation calls, on all threads.
pub(super) struct CustomParameters(sys::ggml_custom_op_params);

pub(super) fn custom_parameters(
    function: CustomFunction,
    argument: *mut c_void,
) -> CustomParameters {
    const { assert!(size_of::<CustomParameters>() <= size_of::<[i32; 16]>()) };
    CustomParameters(sys::ggml_custom_op_params {
        fun: Some(function),
        n_tasks: sys::GGML_N_TASKS_MAX,
        userdata: argument,
    })
}

impl CustomParameters {
    /// A copy of `node` that is a custom operation with these.
    pub(super) fn stand_in_for(self, node: Tensor<'_>) -> sys::ggml_tensor {
        let mut stand_in = sys::ggml_tensor { op: sys::GGML_OP_CUSTOM, ..*node.0 };
        let room: &mut [i32; 16] = &mut stand_in.op_params;
        // SAFETY: they fit, and ggml copies them out again in the same way.
        unsafe { room.as_mut_ptr().cast::<sys::ggml_custom_op_params>().write_unaligned(self.0) };
        stand_in
    }

    pub(super) fn is_in(&self, node: &sys::ggml_tensor) -> bool {
        // SAFETY: they fit, and any bits are valid for them.
        let own = unsafe {
            node.op_params.as_ptr().cast::<sys::ggml_custom_op_params>().read_unaligned()
        };
        own.fun.is_some() && (own.n_tasks, own.userdata) == (self.0.n_tasks, self.0.userdata)
    }
}
