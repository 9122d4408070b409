//! Opening a file, and listing and reading its tensors.

use std::ffi::{CString, c_char};

use packmat_tensor::{Entry, Store};

use crate::arguments::{self, array_mut, free, given, hand_out, place, text};
use crate::status::{Failure, Status, c_string, invalid, report};

/// The named tensors of a file or a folder.
pub struct Model {
    store: Store,
    /// Each tensor's name, and that of its type.
    names: Vec<[CString; 2]>,
}

/// A tensor's description. Its pointers last as long as the model is open.
#[repr(C)]
pub struct TensorInfo {
    /// Its name.
    pub name: *const c_char,
    /// Its type, such as "bf16", "tcq4" or "q4_k".
    pub type_name: *const c_char,
    /// The number of its dimensions.
    pub rank: usize,
    /// Its dimensions, with the outermost first.
    pub shape: *const usize,
    /// The size of its values in the file.
    pub stored_bytes: usize,
}

impl Model {
    /// # Safety
    ///
    /// Both pointers must be null or valid for `'a`.
    pub(crate) unsafe fn entry<'a>(
        model: *const Self,
        name: *const c_char,
    ) -> Result<&'a Entry, Failure> {
        // SAFETY: the caller vouches for them.
        Ok(unsafe { given("model", model)?.store.get(text("name", name)?) }?)
    }
}

/// Opens an .sbs, GGUF, safetensors or .npy file, a model's folder, or anything else that the command reads.
/// Files are mapped, so nothing may write to them while the model or any of its weights are in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_model_open(path: *const c_char, model: *mut *mut Model) -> Status {
    let open = || {
        // SAFETY: the caller vouches for the pointer.
        let store =
            packmat_formats::open(unsafe { arguments::path("path", path) }?, &Default::default())?;
        let names = |entry: &Entry| [entry.name(), &entry.dtype().to_string()].map(c_string);
        Ok(Model { names: store.entries().iter().map(names).collect(), store })
    };
    // SAFETY: the caller vouches for the pointer.
    report(|| unsafe { hand_out("model", model, open) })
}

/// Closes a model, which may be null. Weights that came from it stay usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_model_close(model: *mut Model) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(model) }
}

/// Gives the number of the model's tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_model_tensor_count(
    model: *const Model,
    count: *mut usize,
) -> Status {
    report(|| {
        // SAFETY: the caller vouches for the pointers.
        let (model, count) = unsafe { (given("model", model)?, place("count", count)?) };
        count.write(model.names.len());
        Ok(())
    })
}

/// Describes the tensor at `index`, which is below their number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_model_tensor(
    model: *const Model,
    index: usize,
    info: *mut TensorInfo,
) -> Status {
    report(|| {
        // SAFETY: the caller vouches for the pointers.
        let (Model { store, names }, info) =
            unsafe { (given("model", model)?, place("info", info)?) };
        let (entry, [name, type_name]) =
            store.entries().get(index).zip(names.get(index)).ok_or_else(|| {
                invalid(format!("tensor {index} is not among the model's {}", names.len()))
            })?;
        info.write(TensorInfo {
            name: name.as_ptr(),
            type_name: type_name.as_ptr(),
            rank: entry.shape().len(),
            shape: entry.shape().as_ptr(),
            stored_bytes: entry.stored_bytes(),
        });
        Ok(())
    })
}

/// Decodes a whole tensor, such as a bias or a norm, into its `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_model_read(
    model: *const Model,
    name: *const c_char,
    values: *mut f32,
    count: usize,
) -> Status {
    report(|| {
        // SAFETY: the caller vouches for the pointers.
        let (entry, values) =
            unsafe { (Model::entry(model, name)?, array_mut("values", values, count)?) };
        if count != entry.shape().count() {
            let (name, shape) = (entry.name(), entry.shape());
            return Err(invalid(format!(
                "{name} has the shape {shape}, but there is room for {count} values"
            )));
        }
        Ok(entry.read_f32(0, values)?)
    })
}
