//! Matrices to multiply with: those of a model, the caller's own bytes, or newly encoded ones.

use std::ffi::{c_char, c_void};

use packmat_kernels::{Linear, Product, View};
use packmat_tensor::{
    Bytes, Codec, DType, Encoding, Entry, Ggml, PackOptions, Store, Tensor, Trellis,
};

use crate::arguments::{Accesses, array, free, given, hand_out, place, text};
use crate::model::Model;
use crate::status::{Failure, Status, invalid, report};

/// A matrix of `[rows, cols]`, which turns `cols` inputs into `rows` results, or a stack of such matrices.
pub struct Weights(Source);

enum Source {
    /// The caller keeps the bytes for as long as the handle lives.
    Borrowed(packmat_kernels::Weights<'static>, &'static [u8]),
    Shared(Linear),
}

impl Weights {
    pub(crate) fn product(&self, accesses: &mut Accesses) -> Result<Product<'_>, Failure> {
        match &self.0 {
            Source::Borrowed(weights, bytes) => {
                accesses.read("the weights", bytes).map(|()| Product::new(*weights))
            }
            Source::Shared(layer) => Ok(layer.product()),
        }
    }

    fn of(entry: &Entry, view: View) -> Result<Self, Failure> {
        Ok(Self(Source::Shared(Linear::of_view(entry, view)?)))
    }
}

fn type_named(name: &str) -> Result<DType, Failure> {
    let streams = Codec::ALL.iter().map(|&codec| DType::from(codec));
    let mut all = streams
        .chain(Trellis::ALL.iter().copied().map(DType::Trellis))
        .chain(Ggml::ALL.iter().copied().map(DType::Ggml));
    all.find(|dtype| dtype.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
        invalid(format!("{name:?} is no type of weights, as f16, i8, tcq4 and q4_k are"))
    })
}

/// Gives a model's matrix, without a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_model_weights(
    model: *const Model,
    name: *const c_char,
    weights: *mut *mut Weights,
) -> Status {
    // SAFETY: the caller vouches for the pointers.
    report(|| unsafe {
        hand_out("weights", weights, || Weights::of(Model::entry(model, name)?, View::Plain))
    })
}

/// Gives a model's tensor of `[experts, rows, cols]` as a stack, without a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_model_experts(
    model: *const Model,
    name: *const c_char,
    weights: *mut *mut Weights,
) -> Status {
    // SAFETY: the caller vouches for the pointers.
    report(|| unsafe {
        hand_out("weights", weights, || Weights::of(Model::entry(model, name)?, View::Experts))
    })
}

/// Views `size` bytes of the caller's, at any alignment, as `experts` matrices of `[rows, cols]`. For one
/// matrix, `experts` is 1. The bytes are not copied, and must stay unchanged until the weights are freed.
///
/// `type_name` is one of packmat's or ggml's, such as "f16" or "q4_K". Rows start `stride` bytes apart. With a
/// stride of 0 they follow each other, and `size` must be exactly theirs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_weights_view(
    type_name: *const c_char,
    bytes: *const c_void,
    size: usize,
    experts: usize,
    rows: usize,
    cols: usize,
    stride: usize,
    weights: *mut *mut Weights,
) -> Status {
    let view = || {
        // SAFETY: the caller vouches for the pointers, and keeps the bytes.
        let (name, bytes) =
            unsafe { (text("type_name", type_name)?, array("bytes", bytes.cast(), size)?) };
        let (dtype, shape) = (type_named(name)?, [rows.saturating_mul(experts), cols]);
        let matrix = match stride {
            0 => packmat_kernels::Weights::new(dtype, bytes, shape),
            _ => packmat_kernels::Weights::strided(dtype, bytes, shape, stride),
        };
        Ok(Weights(Source::Borrowed(matrix?.experts(experts)?, bytes)))
    };
    // SAFETY: the caller vouches for the pointer.
    report(|| unsafe { hand_out("weights", weights, view) })
}

/// Encodes `experts` matrices of `[rows, cols]` into weights that own their memory. For one matrix, `experts`
/// is 1. `codec` is one that `packmat pack` takes, such as "i8" or "q4_k".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_weights_encode(
    codec: *const c_char,
    values: *const f32,
    experts: usize,
    rows: usize,
    cols: usize,
    weights: *mut *mut Weights,
) -> Status {
    const NAME: &str = "values";
    let encode = || {
        let count = experts.saturating_mul(rows).saturating_mul(cols);
        // SAFETY: the caller vouches for the pointers.
        let (codec, values) = unsafe { (text("codec", codec)?, array(NAME, values, count)?) };
        let options = PackOptions::default().tensor(NAME, codec.parse::<Encoding>()?);
        let (shape, view) = match experts {
            1 => (vec![rows, cols], View::Plain),
            _ => (vec![experts, rows, cols], View::Experts),
        };
        let entry = Entry::new(NAME, Tensor::from_values(shape, values.to_vec())?);
        let mut file = Vec::new();
        packmat_tensor::pack(&Store::default().with_entries([entry])?, &mut file, &options, &())?;
        Weights::of(Store::from_bytes(Bytes::new(file))?.get(NAME)?, view)
    };
    // SAFETY: the caller vouches for the pointer.
    report(|| unsafe { hand_out("weights", weights, encode) })
}

/// Frees weights, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_weights_free(weights: *mut Weights) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(weights) }
}

/// Gives the shape of the matrix, or of each in a stack.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_weights_shape(
    weights: *const Weights,
    rows: *mut usize,
    cols: *mut usize,
) -> Status {
    report(|| {
        // SAFETY: the caller vouches for the pointers, and only one place is borrowed at a time.
        unsafe {
            let shape = given("weights", weights)?.product(&mut Accesses::default())?.shape();
            place("cols", cols)?;
            place("rows", rows)?.write(shape[0]);
            place("cols", cols)?.write(shape[1]);
        }
        Ok(())
    })
}

/// Decodes the `count` rows that `rows` lists into `count * cols` values, as an embedding does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_weights_decode_rows(
    weights: *const Weights,
    rows: *const u32,
    count: usize,
    values: *mut f32,
) -> Status {
    report(|| {
        let mut accesses = Accesses::default();
        // SAFETY: the caller vouches for the pointers.
        let (weights, rows) = unsafe { (given("weights", weights)?, array("rows", rows, count)?) };
        let product = weights.product(&mut accesses)?;
        accesses.read("rows", rows)?;
        // SAFETY: as above.
        let values =
            unsafe { accesses.write("values", values, count.saturating_mul(product.shape()[1])) }?;
        Ok(product.look_up_rows(rows, values)?)
    })
}
