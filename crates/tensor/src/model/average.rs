//! The weighted mean of whole models.

use std::sync::Arc;

use crate::scratch::with_bytes;
use crate::{BlockSparse, DType, Entry, Error, Store, threads};

/// The sums of so many values fit the second-level cache, and the allocator reuses their memory.
const TASK: usize = 1 << 13;

/// The weighted mean of models with the same tensors. Nothing is computed until the result is
/// read, and then only piece by piece.
///
/// Real numbers become f32, or stay f64. Other tensors must be equal in all the models. The
/// metadata, the side files and the choice of transposed matrices are the first model's.
/// Its block-sparse layers stay such, with their bias, and are computed at once; other sparse
/// tensors become dense.
///
/// # Errors
///
/// It fails if there is no model, if the models differ in their tensors, or unless all weights and
/// their sum are positive and finite.
pub fn average(models: &[(&Store, f64)]) -> Result<Store, Error> {
    let &[(first_model, _), ..] = models else {
        return Err(Error::invalid("there are no models to average"));
    };
    let weights = models.iter().map(|&(_, weight)| weight);
    let total: f64 = weights.clone().sum();
    if let Some(weight) =
        weights.chain([total]).find(|&weight| weight <= 0.0 || !weight.is_finite())
    {
        let message = format!("weights and their sum must be positive and finite, not {weight}");
        return Err(Error::invalid(message));
    }
    let terms: Arc<[Term]> = models
        .iter()
        .map(|&(model, weight)| {
            Ok(Term { dense: dense_like(model, first_model)?, share: weight / total })
        })
        .collect::<Result<_, Error>>()?;
    for entry in terms[1..].iter().flat_map(|term| term.dense.entries()) {
        terms[0].dense.get(entry.name())?;
    }
    let means = first_model.entries().iter().map(|original| mean_in_its_layout(original, &terms));
    first_model.with_entries(means.collect::<Result<Vec<_>, _>>()?)
}

/// `model` in f32, with the same matrices transposed as in `first`.
fn dense_like(model: &Store, first: &Store) -> Result<Store, Error> {
    let dense = model.unpacked_keeping_transposes(Some(DType::F32))?;
    let like_first =
        |entry: &Entry| entry.oriented(first.get(entry.name()).is_ok_and(Entry::is_transposed));
    dense.with_entries(dense.entries().iter().map(like_first).collect::<Result<Vec<_>, _>>()?)
}

/// One model of the mean. All the tensors of the result share these.
struct Term {
    dense: Store,
    share: f64,
}

fn mean_in_its_layout(original: &Entry, terms: &Arc<[Term]>) -> Result<Entry, Error> {
    let name = original.name();
    let mut mean = dense_mean(name, terms)?;
    if let Ok(layer) = original.block_sparse() {
        let read = |start, out: &mut [f32]| mean.read_f32(start, out);
        let mut blocks =
            BlockSparse::nonzero_rows(mean.shape.clone(), &read, layer.block(), DType::F32)?;
        if layer.bias().is_some() {
            blocks = blocks.with_bias(&dense_mean(&format!("{name}.bias"), terms)?.to_f32()?)?;
        }
        mean = Entry::from_block_sparse(name, blocks);
    }
    mean.orientation = original.orientation;
    if mean.is_real() { mean.with_source_dtype(original.source_dtype()) } else { Ok(mean) }
}

fn dense_mean(name: &str, terms: &Arc<[Term]>) -> Result<Entry, Error> {
    let first = terms[0].dense.get(name)?;
    for Term { dense, .. } in terms.iter() {
        let entry = dense.get(name)?;
        // The error is to show the shapes that the models themselves have.
        entry.in_model_orientation()?.expect_shape(first.in_model_orientation()?.shape())?;
        if !(first.is_real() && entry.is_real() || first.same_bytes(entry)?) {
            let message = "it differs between the models, and only real numbers can be averaged";
            return Err(dense.locate(Error::invalid(message)).in_tensor(name));
        }
    }
    if !first.is_real() {
        return Ok(first.clone());
    }
    let terms = Arc::clone(terms);
    let owned_name = name.to_owned();
    let dtype = first.dtype();
    Entry::computed(name, dtype, first.shape().clone(), move |start, out| {
        threads::for_each_chunk(out, dtype.size_of(TASK), |offset, out| {
            mean_of_piece(&terms, &owned_name, dtype, start + offset / dtype.size_of(1), out)
        })
    })
}

/// The terms and `dtype` are f32 or f64.
fn mean_of_piece(
    terms: &[Term],
    name: &str,
    dtype: DType,
    start: usize,
    out: &mut [u8],
) -> Result<(), Error> {
    let count = out.len() / dtype.size_of(1);
    let mut sums = vec![0.0; count];
    for Term { dense, share } in terms {
        add_term(dense.get(name)?, *share, start, &mut sums)?;
    }
    if dtype == DType::F64 {
        out.copy_from_slice(bytemuck::cast_slice(&sums));
    } else {
        for (to, &sum) in out.as_chunks_mut().0.iter_mut().zip(&sums) {
            *to = (sum as f32).to_le_bytes();
        }
    }
    Ok(())
}

/// Adds `share` times the values from `start` on to `sums`.
fn add_term(entry: &Entry, share: f64, start: usize, sums: &mut [f64]) -> Result<(), Error> {
    with_bytes(entry.dtype().size_of(sums.len()), |bytes| {
        entry.read_bytes(start, bytes)?;
        if entry.dtype() == DType::F32 {
            for (sum, &value) in sums.iter_mut().zip(bytes.as_chunks().0) {
                *sum += share * f64::from(f32::from_le_bytes(value));
            }
        } else {
            for (sum, &value) in sums.iter_mut().zip(bytes.as_chunks().0) {
                *sum += share * f64::from_le_bytes(value);
            }
        }
        Ok(())
    })
}
