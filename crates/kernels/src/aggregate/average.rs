//! The weighted mean of whole models.

use std::sync::Arc;

use packmat_simd::Target;
use packmat_tensor::{BlockSparse, DType, Entry, Store};
use rayon::prelude::*;

use super::{check_weight, floats};
use crate::Error;
use crate::scratch::with_spare;

const TASK: usize = 1 << 14;

/// The weighted mean of models with the same tensors. Nothing is computed until the result is
/// read, and then only piece by piece.
///
/// Real numbers become f32, or stay f64. Other tensors must be equal in all the models. The
/// metadata and the side files are the first model's. Its block-sparse layers stay such, with
/// their bias, and are computed at once; other sparse tensors become dense.
pub fn average(models: &[(&Store, f64)]) -> Result<Store, Error> {
    models.iter().try_for_each(|&(_, weight)| check_weight(weight))?;
    let total: f64 = models.iter().map(|&(_, weight)| weight).sum();
    check_weight(total)?;
    let terms: Arc<[Term]> = models
        .iter()
        .map(|&(model, weight)| {
            Ok(Term { dense: model.unpacked(Some(DType::F32))?, share: weight / total })
        })
        .collect::<Result<_, Error>>()?;
    for entry in terms[1..].iter().flat_map(|term| term.dense.entries()) {
        terms[0].dense.get(entry.name())?;
    }
    let first_model = models[0].0;
    let means = first_model.entries().iter().map(|original| mean_in_its_layout(original, &terms));
    Ok(first_model.with_entries(means.collect::<Result<Vec<_>, _>>()?)?)
}

/// One model of the mean. All the tensors of the result share these.
struct Term {
    dense: Store,
    share: f64,
}

fn mean_in_its_layout(
    original: &Entry,
    terms: &Arc<[Term]>,
) -> Result<Entry, packmat_tensor::Error> {
    let name = original.name();
    let mut mean = dense_mean(name, terms)?;
    if let Ok(layer) = original.block_sparse() {
        let mut blocks = BlockSparse::from_nonzeros(mean.matrix()?, layer.block(), DType::F32)?;
        if layer.bias().is_some() {
            blocks = blocks.with_bias(&dense_mean(&format!("{name}.bias"), terms)?.to_f32()?)?;
        }
        mean = Entry::from_block_sparse(name, blocks);
    }
    if mean.is_real() { mean.with_source_dtype(original.source_dtype()) } else { Ok(mean) }
}

fn dense_mean(name: &str, terms: &Arc<[Term]>) -> Result<Entry, packmat_tensor::Error> {
    let first = terms[0].dense.get(name)?;
    for Term { dense, .. } in terms.iter() {
        let entry = dense.get(name)?.expect_shape(first.shape())?;
        if !(first.is_real() && entry.is_real() || first.same_bytes(entry)?) {
            let message = "it differs between the models, and only real numbers can be averaged";
            return Err(dense.locate(packmat_tensor::Error::invalid(message)).in_tensor(name));
        }
    }
    if !first.is_real() {
        return Ok(first.clone());
    }
    let (terms, owned_name, dtype) = (Arc::clone(terms), name.to_owned(), first.dtype());
    Entry::computed(name, dtype, first.shape().clone(), move |start, out| {
        let tasks = out.par_chunks_mut(dtype.size_of(TASK)).enumerate();
        tasks.try_for_each(|(task, out)| {
            mean_of_piece(&terms, &owned_name, dtype, start + task * TASK, out)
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
) -> Result<(), packmat_tensor::Error> {
    let count = out.len() / dtype.size_of(1);
    with_spare(|buffer: &mut Vec<f64>| {
        buffer.resize(buffer.len().max(2 * count), 0.0);
        let (sums, values) = buffer[..2 * count].split_at_mut(count);
        sums.fill(0.0);
        add_terms(terms, name, start, values, sums)?;
        if dtype == DType::F64 {
            out.copy_from_slice(bytemuck::cast_slice(sums));
        } else {
            for (to, &sum) in out.as_chunks_mut().0.iter_mut().zip(&*sums) {
                *to = (sum as f32).to_le_bytes();
            }
        }
        Ok(())
    })
}

/// Adds each term's values from `start` on to `sums`. `values` is room for as many.
fn add_terms(
    terms: &[Term],
    name: &str,
    start: usize,
    values: &mut [f64],
    sums: &mut [f64],
) -> Result<(), packmat_tensor::Error> {
    for Term { dense, share } in terms {
        let entry = dense.get(name)?;
        let bytes = &mut bytemuck::cast_slice_mut(values)[..entry.dtype().size_of(sums.len())];
        entry.read_bytes(start, bytes)?;
        if entry.dtype() == DType::F32 {
            floats::add_stream(
                Target::default(),
                sums,
                bytemuck::cast_slice::<_, f32>(bytes).into(),
                *share,
            )?;
        } else {
            sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += share * value);
        }
    }
    Ok(())
}
